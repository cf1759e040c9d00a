"""Whether any word is lost when far more callers speak at once than the KV cache holds.

    antiphon serve --engine voxtral --transcribe-only --model fixtures/voxtral-digits \\
      --max-sessions 48 --vllm-args '{"block_size": 32, "num_gpu_blocks_override": 38}'
    python -m benchmarks.full_cache RECORDINGS --callers 48 --seconds 60

RECORDINGS is that folder of the Free Spoken Digit Dataset. Each caller reads digits in one turn.
The baseline says the same strings in groups that the cache has room for.
"""

import argparse
import asyncio
import json
import time
import urllib.request
from pathlib import Path

from tests.support.digit_callers import long_strings, mistakes, say_at_once, say_in_groups
from tests.support.spoken_digits import read_recordings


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
