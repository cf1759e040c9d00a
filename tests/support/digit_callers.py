"""Callers who read digits to a server, many at once, and how much of it was heard."""

import asyncio
import contextlib
import itertools
from collections import Counter

from rapidfuzz.distance import Levenshtein

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_server.client import connect
from antiphon_server.tools.word_errors import word_error_rate
from tests.support.spoken_digits import DigitString, Recording, digit_strings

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
