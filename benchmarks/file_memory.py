"""Peak memory for a ten-minute file and for a two-hour one, as a command and as an upload.

    python -m benchmarks.file_memory [--minutes 10 120] [--only command|upload] [--call]

It runs on the simulator, so that no model's memory hides the file's. The command's figure includes
its private server. It fails if the long file peaks more than 50 MB above the short one.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import httpx
import numpy as np
import soundfile

from antiphon_engine.audio.pcm import join
from tests.support.command import ANTIPHON, FAST_SIM
from tests.support.server import server_process
from tests.support.sim_speech import silence, speech, words

ALLOWED_MB = 50
WORDS_A_MINUTE = 40
MINUTE = join([speech(words(20)), silence(22)] * 2)
CALL_MINUTE = np.stack([MINUTE, np.roll(MINUTE, len(MINUTE) // 4)], axis=1)


def command_peak_mb(path: Path) -> tuple[float, list[object]]:
    command = [*ANTIPHON, "transcribe", path, "-f", "json", *FAST_SIM, "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        timed = json.load(process.stdout)["words"]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The command failed.")
    return usage.ru_maxrss * 1024 / 1e6, timed


def upload_peak_mb(path: Path) -> tuple[float, list[object]]:
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    with server_process(*FAST_SIM) as server, path.open("rb") as file:
        url = f"{server.url}/v1/audio/transcriptions"
        answer = httpx.post(url, files={"file": file}, data=fields, timeout=900, trust_env=False)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return peak_kib * 1024 / 1e6, answer.raise_for_status().json()["words"]


WAYS = {"command": command_peak_mb, "upload": upload_peak_mb}


def main(lengths_min: list[int], ways: list[str], channels: int) -> None:
    peaks_mb: dict[str, list[float]] = {name: [] for name in ways}
    for minutes in lengths_min:
        with tempfile.NamedTemporaryFile(suffix=".flac") as file:
            with soundfile.SoundFile(file.name, "w", 16_000, channels) as sound:
                for _ in range(minutes):
                    sound.write(MINUTE if channels == 1 else CALL_MINUTE)
            for name in ways:
                peak_mb, timed = WAYS[name](Path(file.name))
                peaks_mb[name].append(peak_mb)
                heard = f"{len(timed)} of {minutes * channels * WORDS_A_MINUTE} words"
                print(f"{name:<8}{minutes:>4} min{peak_mb:>6.0f} MB, {heard}", flush=True)
    if any(long - short > ALLOWED_MB for short, long in peaks_mb.values()):
        raise SystemExit(f"The long file took over {ALLOWED_MB} MB more.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, nargs=2, default=[10, 120])
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument(
        "--call", action="store_true", help="with a speaker on each of two channels"
    )
    args = parser.parse_args()
    main(args.minutes, [args.only] if args.only else list(WAYS), 2 if args.call else 1)
