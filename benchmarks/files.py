"""An upload to the local engine beside faster-whisper: the same weights, cores and recording.

    python -m benchmarks.files LibriSpeech/test-other --python OTHER_ENV/bin/python

faster-whisper needs an older `tokenizers`, and so an environment of its own. Neither side is told
the language, and neither side's time includes loading its model. The order of the speakers alone
moves an error rate by points, so several recordings are made from the same clips.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import soundfile

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join, to_wav
from antiphon_engine.onnx_kit.store import converted
from antiphon_engine.whisper.recogniser import DEFAULT_MODEL
from antiphon_server.tools.word_errors import word_error_rate
from benchmarks.faster_whisper_weights import convert_for_faster_whisper
from tests.support.librispeech import TRANSCRIBER, read_librispeech
from tests.support.server import Server, server_process

OURS = "Antiphon"
MODES = ("default", "greedy", "batched")
ROUNDS = 3
CLIPS_PER_SPEAKER = 4
GAP_S = (0.1, 0.4)


@dataclass(frozen=True)
class Result:
    text: str
    wall_s: float
    cpu_s: float


def write_meeting(utterances: list[tuple[Path, str]], path: Path, seed: int) -> str:
    """Each round gives every speaker the floor once, in a new order. Returns what is said."""
    rng, parts, said = np.random.default_rng(seed), [], []
    speakers = np.arange(len(utterances)).reshape(-1, CLIPS_PER_SPEAKER)
    for index in np.concatenate([rng.permutation(speakers) for _ in range(ROUNDS)]).ravel():
        clip, text = utterances[index]
        parts += [read_audio(clip), np.zeros(int(rng.uniform(*GAP_S) * LISTEN_RATE_HZ), np.int16)]
        said.append(text)
    soundfile.write(path, join(parts), LISTEN_RATE_HZ)
    return " ".join(said)


def upload(server: Server, samples: np.ndarray, **fields: str) -> dict:
    """The `verbose_json` answer."""
    return (
        httpx.post(
            f"{server.url}/v1/audio/transcriptions",
            data={"response_format": "verbose_json", **fields},
            files={"file": ("speech.wav", to_wav(samples, LISTEN_RATE_HZ))},
            timeout=3600,
        )
        .raise_for_status()
        .json()
    )


def run_antiphon(path: Path) -> Result:
    samples = read_audio(path)
    with server_process(*TRANSCRIBER) as server:
        process = psutil.Process(server.process.pid)
        began_s, began_cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
        text = upload(server, samples)["text"]
        cpu_s = sum(process.cpu_times()[:2]) - began_cpu_s
        return Result(text, time.perf_counter() - began_s, cpu_s)


def run_faster_whisper(python: Path, path: Path, mode: str) -> Result:
    script = Path(__file__).with_name("faster_whisper_run.py")
    weights = converted(DEFAULT_MODEL, "faster-whisper", convert_for_faster_whisper)
    command = [str(python), "-I", str(script), str(weights), str(path), mode]
    return Result(**json.loads(subprocess.check_output(command, timeout=3600)))


def show(said: list[str], results: dict[str, list[Result]]) -> None:
    print("| | Word errors | In each recording | Mean time | Mean CPU |\n|---|---|---|---|---|")
    for name, runs in results.items():
        heard = [run.text for run in runs]
        each = (word_error_rate([a], [b]) for a, b in zip(said, heard, strict=True))
        errors = f"{word_error_rate(said, heard):.1%} | {', '.join(map('{:.1%}'.format, each))}"
        wall_s, cpu_s = np.mean([(run.wall_s, run.cpu_s) for run in runs], axis=0)
        print(f"| {name} | {errors} | {wall_s:.0f} s | {cpu_s:.0f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", type=Path, required=True, help="one that has faster-whisper")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="faster-whisper's")
    parser.add_argument("--recordings", type=int, default=4, help="each of ten minutes")
    options = parser.parse_args()
    said: list[str] = []
    results: dict[str, list[Result]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "meeting.wav"
        for seed in range(options.recordings):
            said.append(write_meeting(read_librispeech(options.folder), path, seed))
            results[OURS].append(run_antiphon(path))
            for mode in options.modes:
                theirs = run_faster_whisper(options.python, path, mode)
                results[f"faster-whisper, {mode}"].append(theirs)
    show(said, results)


if __name__ == "__main__":
    main()
