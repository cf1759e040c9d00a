"""One transcription by faster-whisper, as JSON. `benchmarks.files` runs it in its environment."""

import json
import os
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel

folder, audio, mode = sys.argv[1:]
model = WhisperModel(folder, compute_type="int8", cpu_threads=len(os.sched_getaffinity(0)))
transcriber = BatchedInferencePipeline(model) if mode == "batched" else model
began_s, began_cpu_s = time.perf_counter(), time.process_time()
segments, _ = transcriber.transcribe(audio, beam_size=1 if mode == "greedy" else 5)
text = "".join(segment.text for segment in segments)
wall_s, cpu_s = time.perf_counter() - began_s, time.process_time() - began_cpu_s
print(json.dumps({"text": text, "wall_s": wall_s, "cpu_s": cpu_s}))
