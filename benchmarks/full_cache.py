"""Whether any word is lost when far more callers speak at once than the KV cache holds.

    antiphon serve --engine voxtral --transcribe-only --model fixtures/voxtral-digits \\
      --max-sessions 48 --vllm-args '{"block_size": 32, "num_gpu_blocks_override": 38}'
    python -m benchmarks.full_cache RECORDINGS --callers 48 --seconds 60

RECORDINGS is that folder of the Free Spoken Digit Dataset. Each caller reads digits in one turn.
The baseline says the same strings in groups that the cache has room for.
"""

import argparse
import asyncio
import itertools
import json
import time
import urllib.request
from collections import Counter
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from benchmarks.digit_callers import say_at_once, say_in_groups
from benchmarks.spoken_digits import DigitString, Recording, digit_strings, read_recordings


def long_strings(recordings: list[Recording], callers: int, seconds: float) -> list[DigitString]:
    """For each caller, one speaker's digits in an order of its own, for at least that long."""
    speakers = itertools.cycle(sorted({recording.speaker for recording in recordings}))
    seeds, strings = itertools.count(), []
    for speaker in itertools.islice(speakers, callers):
        own, parts = [r for r in recordings if r.speaker == speaker], []
        digits = (digit for seed in seeds for digit in digit_strings(own, 1, seed))
        while sum(len(part.samples) for part in parts) < seconds * LISTEN_RATE_HZ:
            parts.append(next(digits))
        text, samples = " ".join(p.text for p in parts), join([p.samples for p in parts])
        strings.append(DigitString(text, samples))
    return strings


def mistakes(strings: list[DigitString], heard: list[str]) -> dict[str, int]:
    edits = Counter(
        edit.tag
        for string, text in zip(strings, heard, strict=True)
        for edit in Levenshtein.editops(string.text.split(), text.split())
    )
    return {"lost": edits["delete"], "added": edits["insert"], "changed": edits["replace"]}


def _get(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as got:
        return got.read().decode()


def _rollovers(url: str) -> int:
    lines = _get(f"{url}/metrics").splitlines()
    return sum(int(float(s.split()[-1])) for s in lines if s.startswith("antiphon_rollovers_total"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--callers", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    strings = long_strings(read_recordings(args.recordings), args.callers, args.seconds)
    model = json.loads(_get(f"{args.url}/v1/models"))["data"][0]
    room = model["kv_capacity_tokens"] // model["max_model_len"]
    for callers, say in (
        (args.callers, lambda: say_at_once(args.url, strings, realtime=True)),
        (room, lambda: say_in_groups(args.url, strings, room)),
    ):
        began_s, rollovers = time.monotonic(), _rollovers(args.url)
        heard = asyncio.run(say())
        row = {"at_once": callers, "cache_holds": room, "took_s": round(time.monotonic() - began_s)}
        row["digits"] = sum(len(string.text.split()) for string in strings)
        row["rollovers"] = _rollovers(args.url) - rollovers
        print(json.dumps(row | mistakes(strings, heard)), flush=True)


if __name__ == "__main__":
    main()
