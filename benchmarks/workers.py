"""Where the socket side's CPU goes, with one process and with workers.

    python -m benchmarks.workers [--streams 128] [--seconds 30]

The server is the Voxtral engine, with a stand-in for vLLM that sleeps 8 ms a step.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.gpu_rig import begin_bench, cpu_seconds
from tests.support.paced_voxtral import paced_voxtral
from tests.support.paths import FIXTURES

SPEECH = FIXTURES / "capital.wav"


def measure(workers: int, server_vad: bool, streams: int, seconds: float) -> str:
    flags = ("--workers", str(workers), "--max-sessions", str(streams))
    with paced_voxtral(*flags, step_ms=8) as server, tempfile.TemporaryDirectory() as folder:
        front, report = psutil.Process(server.process.pid), Path(folder, "report.json")
        with begin_bench(server.url, SPEECH, streams, seconds, report, server_vad=server_vad):
            time.sleep(seconds * 0.3)
            before = cpu_seconds(front)
            time.sleep(window_s := seconds * 0.6)
            cores = [(b - a) / window_s for a, b in zip(before, cpu_seconds(front), strict=True)]
        [level] = json.loads(report.read_text())["levels"]
    return (
        f"--workers {workers}, {'server_vad' if server_vad else 'manual'}: "
        f"{cores[0]:.2f} cores in the port's process, {cores[1]:.2f} in workers; "
        f"p95 {level['transcript_ms']['p95']:.0f} ms, {level['failed_streams']} streams failed"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    for server_vad in (False, True):
        for workers in (1, 2):
            print(measure(workers, server_vad, args.streams, args.seconds), flush=True)
