"""Whether a crowd's words are as right as one caller's, on a server with fixtures/voxtral-digits.

    python -m benchmarks.digit_callers RECORDINGS --url http://127.0.0.1:8000 --callers 256

RECORDINGS is that folder of the Free Spoken Digit Dataset. Each caller has a string of its own
from the test split. They are said one after another, and then all at once in real time.
"""

import argparse
import asyncio
import itertools
import json
import time
from pathlib import Path

from tests.support.digit_callers import error_rate, say_at_once, say_in_groups
from tests.support.spoken_digits import DigitString, digit_strings, read_recordings

DIGITS_A_STRING = 5


async def compare(url: str, strings: list[DigitString], server_vad: bool) -> dict[str, object]:
    alone = await say_in_groups(url, strings, 1, server_vad=server_vad)
    began_s = time.monotonic()
    together = await say_at_once(url, strings, server_vad=server_vad, realtime=True)
    return {
        "turns": "server_vad" if server_vad else "manual",
        "callers": len(strings),
        "digits": sum(len(string.text.split()) for string in strings),
        "wrong_alone_percent": round(100 * error_rate(strings, alone), 2),
        "wrong_together_percent": round(100 * error_rate(strings, together), 2),
        "transcripts_that_differ": sum(a != b for a, b in zip(alone, together, strict=True)),
        "together_s": round(time.monotonic() - began_s, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--callers", type=int, default=256)
    args = parser.parse_args()
    recordings, by_text = read_recordings(args.recordings), {}
    for seed in itertools.count():
        if len(by_text) >= args.callers:
            break
        by_text |= {s.text: s for s in digit_strings(recordings, DIGITS_A_STRING, seed)}
    for server_vad in (False, True):
        row = asyncio.run(compare(args.url, list(by_text.values())[: args.callers], server_vad))
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
