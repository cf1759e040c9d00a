"""Whether a crowd's words are as right as one caller's, on a server with fixtures/voxtral-digits.

    python -m benchmarks.digit_callers RECORDINGS --url http://127.0.0.1:8000 --callers 256

RECORDINGS is that folder of the Free Spoken Digit Dataset. Each caller has a string of its own
from the test split. They are said one after another, and then all at once in real time.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import time
from pathlib import Path

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_server.client import connect
from antiphon_server.tools.word_errors import word_error_rate
from benchmarks.spoken_digits import DigitString, digit_strings, read_recordings

DIGITS_A_STRING = 5
DEADLINE_S = 500
_CLOSING_SILENCE = bytes(2 * LISTEN_RATE_HZ)


def _open_session(url: str, server_vad: bool):
    audio = {
        "format": {"type": "audio/pcm", "rate": LISTEN_RATE_HZ},
        "turn_detection": {"type": "server_vad"} if server_vad else None,
    }
    return connect(url, settings={"type": "transcription", "audio": {"input": audio}})


async def _say(session, string: DigitString, *, server_vad: bool, realtime: bool) -> str:
    await session.stream(
        string.samples.tobytes() + _CLOSING_SILENCE * server_vad, realtime=realtime
    )
    if not server_vad:
        await session.commit()
    await session.send({"type": "session.heartbeat"})
    turns, texts, all_taken = 0, [], False
    while not all_taken or len(texts) < turns:
        event = await anext(session)
        kind = event["type"].rpartition(".")[2]
        if kind in ("failed", "error"):
            raise RuntimeError(event)
        turns += kind == "committed"
        all_taken |= kind == "heartbeat_ack"
        if kind == "completed":
            texts.append(event["transcript"])
    return " ".join(texts)


async def say_at_once(
    url: str, strings: list[DigitString], *, server_vad: bool = False, realtime: bool = False
) -> list[str]:
    """What is heard of each string. Every caller is connected before the first speaks."""
    async with asyncio.timeout(DEADLINE_S), contextlib.AsyncExitStack() as stack:
        sessions = [
            await stack.enter_async_context(_open_session(url, server_vad)) for _ in strings
        ]
        how = {"server_vad": server_vad, "realtime": realtime}
        return await asyncio.gather(
            *(_say(*pair, **how) for pair in zip(sessions, strings, strict=True))
        )


async def say_in_groups(url: str, strings: list[DigitString], size: int, **how: bool) -> list[str]:
    groups = (strings[start : start + size] for start in range(0, len(strings), size))
    return [text for group in groups for text in await say_at_once(url, group, **how)]


def error_rate(strings: list[DigitString], heard: list[str]) -> float:
    return word_error_rate([string.text for string in strings], heard)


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
