"""What admitted callers wait when more arrive than the server has places for.

    python -m benchmarks.overload

The server is the Voxtral engine, with a stand-in for vLLM whose steps slow as the batch grows.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.gpu_rig import begin_bench
from benchmarks.workers import SPEECH
from tests.support.paced_voxtral import paced_voxtral

SECONDS = 30


def measure(places: int, callers: int) -> str:
    flags = ("--workers", "2", "--max-sessions", str(places))
    with (
        paced_voxtral(*flags, step_ms=8, step_ms_per_stream=0.2) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        report = Path(folder, "report.json")
        begin_bench(server.url, SPEECH, callers, SECONDS, report).wait()
        [level] = json.loads(report.read_text())["levels"]
    wait_ms = level["transcript_ms"]
    return (
        f"{places} places, {callers} callers: p50 {wait_ms['p50']:.0f} ms, "
        f"p95 {wait_ms['p95']:.0f} ms; {level['failed_streams']} failed ({level['first_failure']})"
    )


if __name__ == "__main__":
    for places, callers in ((128, 128), (128, 192), (192, 192)):
        print(measure(places, callers), flush=True)
