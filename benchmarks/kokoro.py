"""Kokoro's speed, and whether Whisper understands it as well as it does onnxruntime's.

    python -m benchmarks.kokoro speak gpu.npz
    python -m benchmarks.kokoro score gpu.npz

`speak` says 50 model-written sentences in torch, on a GPU if there is one. `score` needs neither,
and fails if Whisper's error rate is more than one point above that on onnxruntime's speech.
For a machine with no eSpeak, `phonemes FILE` writes what `speak --phonemes FILE` reads.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

import numpy as np

from antiphon_engine.kokoro import DEFAULT_MODEL, RATE_HZ
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.phrase import Phrase, finished

SENTENCES = Path(__file__).with_suffix(".txt").read_text().splitlines()
# The sentences take these in turn.
VOICES = ("af_heart", "am_michael", "af_bella", "am_fenrir", "af_sarah")
PASSES = 3


def phonemes_of(files):
    from antiphon_engine.kokoro.phonemes import Phonemiser

    phonemiser = Phonemiser(files.vocabulary)
    return [ids for sentence in SENTENCES for ids in phonemiser.phrases(sentence, "en-US", 200)]


def phrases_of(files, phonemes_file=None):
    listed = json.loads(phonemes_file.read_text()) if phonemes_file else phonemes_of(files)
    assert len(listed) == len(SENTENCES)
    styles = [files.styles[voice] for voice in VOICES]
    return [Phrase.of(ids, styles[index % len(styles)], 1.0) for index, ids in enumerate(listed)]


def timed(lanes, phrases):
    """The clips, how long each took, and how long all took with these lanes kept busy."""
    clips, took_s, busy, queue = {}, [], {}, list(enumerate(phrases))
    began_s = time.perf_counter()
    while queue or busy:
        for lane in lanes:
            if lane not in busy and queue:
                index, phrase = queue.pop(0)
                busy[lane] = index, time.perf_counter()
                lane.start(phrase)
            if lane in busy and (wave := lane.wave()) is not None:
                index, started_s = busy.pop(lane)
                clips[index] = finished(wave, 1.0)
                took_s.append(time.perf_counter() - started_s)
    return [clips[index] for index in sorted(clips)], took_s, time.perf_counter() - began_s


def report(label, clips, took_s, all_s):
    audio_s = sum(map(len, clips)) / RATE_HZ
    p50, p95, most = 1000 * np.percentile(took_s, [50, 95, 100])
    print(
        f"{label}: {1000 * all_s / len(clips):.1f} ms for a clause of "
        f"{audio_s / len(clips):.1f} s, {audio_s / all_s:.1f} times real time; "
        f"each takes {p50:.1f} / {p95:.1f} / {most:.1f} ms (p50 / p95 / max)",
        flush=True,
    )


def speak(args, files):
    phrases = phrases_of(files, args.phonemes)[: args.sentences]
    began_s = time.perf_counter()
    import torch

    from antiphon_engine.kokoro.network.runner import TorchRunner

    imported_s = time.perf_counter()
    runner = TorchRunner.for_this_machine(files.network)
    print(
        f"{runner.name}: {imported_s - began_s:.1f} s to "
        f"import torch {torch.__version__}, and {time.perf_counter() - imported_s:.1f} s to load",
        flush=True,
    )
    clips, *times = timed(runner.lanes[:1], phrases)
    np.savez_compressed(args.file, *clips)
    report("First pass", clips, *times)
    if torch.cuda.is_available():
        for at_once in (1, len(runner.lanes)):
            report(f"{at_once} at once", *timed(runner.lanes[:at_once], phrases * PASSES))
        free, total = torch.cuda.mem_get_info()
        print(
            f"GPU memory: {torch.cuda.memory_reserved() >> 20} MiB held by torch, and "
            f"{(total - free) >> 20} MiB in use on the whole card"
        )


def score(args, files):
    if not args.reference.exists():
        from antiphon_engine.kokoro.onnx_runner import OnnxRunner

        clips, *times = timed(OnnxRunner(files.network).lanes, phrases_of(files))
        np.savez_compressed(args.reference, *clips)
        report(OnnxRunner.name, clips, *times)
    saved = list(np.load(args.file).values())
    reference = list(np.load(args.reference).values())[: len(saved)]
    rates = [asyncio.run(error_rate(clips)) for clips in (saved, reference)]
    print(f"Word errors in {len(saved)} sentences: {rates[0]:.2%}; onnxruntime's: {rates[1]:.2%}")
    raise SystemExit(int(rates[0] - rates[1] > 0.01))


async def error_rate(clips):
    from antiphon_server.tools.word_errors import count_errors, word_error_rate
    from tests.support.server import serving

    async with (
        serving("--engine", "local", "--transcribe-only") as server,
        server.connect(turn_detection=None) as caller,
    ):
        await caller.update(audio={"input": {"transcription": {"language": "en"}}})
        heard = [await caller.transcribe(clip) for clip in clips]
    for said, text in zip(SENTENCES, heard, strict=False):
        if count_errors(said, text):
            print(f"  {said!r} was heard as {text!r}", flush=True)
    return word_error_rate(SENTENCES[: len(clips)], heard)


def write_phonemes(args, files):
    args.file.write_text(json.dumps(phonemes_of(files)))


if __name__ == "__main__":
    modes = {"speak": speak, "score": score, "phonemes": write_phonemes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a Hugging Face name")
    parser.add_argument("--phonemes", type=Path)
    parser.add_argument("--sentences", type=int, help="say only the first few")
    parser.add_argument(
        "--reference", type=Path, default="onnxruntime.npz", help="made if it is not there"
    )
    arguments = parser.parse_args()
    modes[arguments.mode](arguments, Files.fetch(arguments.model))
