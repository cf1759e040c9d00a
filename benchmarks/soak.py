"""Many sessions and hours of audio on the simulator: is any turn lost, or anything leaked?

    python -m benchmarks.soak [--sessions 100] [--hours 10]

Prints a JSON report, and exits with 1 if it lists a fault. The server runs in this process, where
its tasks can be counted, and the callers in another, so that the memory is the server's alone.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import psutil

from antiphon_engine.audio.pcm import join
from tests.support.server import COMPLETED, FAILED, Caller, Server
from tests.support.sim_server import RATE_HZ, reply_text, simulating
from tests.support.sim_speech import WORD_S, silence, speech, words

MAX_GROWTH = 0.05
WARM_UP_SHARE = 0.25
# 16.6 s, so that the longer turns roll over.
MAX_MODEL_LEN = 256
TURN_WORDS = (8, 12, 16, 20, 24, 30, 30, 60)
TRAILING_SILENCE_S = 1.0
SETTLE_DEADLINE_S = 30


async def take_turn(caller: Caller, number: int, rng: random.Random, counts: Counter[str]) -> None:
    """Say a turn and check its transcript, then hear the reply out or cancel it."""
    said = words(TURN_WORDS[number % len(TURN_WORDS)], start=rng.randrange(64))
    uses_vad = number // len(TURN_WORDS) % 2
    detection = {"type": "server_vad", "create_response": False} if uses_vad else None
    caller.events.clear()
    await caller.update(audio={"input": {"turn_detection": detection}})
    audio = join([speech(said, RATE_HZ), silence(TRAILING_SILENCE_S, RATE_HZ)])
    await caller.say(audio, chunk_bytes=9600)
    if not uses_vad:
        await caller.send("input_audio_buffer.commit")
    await caller.sync()
    # Turn detection may hear more than one turn in it.
    turns = len(caller.all("input_audio_buffer.committed"))
    while len(caller.all(COMPLETED) + caller.all(FAILED)) < turns:
        await caller.until(COMPLETED, FAILED)
    transcripts = [event["transcript"] for event in caller.all(COMPLETED)]
    counts["turns"] += 1
    counts["lost_turns"] += " ".join(transcripts).split() != said.split()

    await caller.send("response.create", response={"max_output_tokens": 12})
    if rng.random() < 0.2:
        await caller.send("response.cancel")
    response = (await caller.until("response.done"))["response"]
    counts[f"{response['status']}_replies"] += 1
    counts["wrong_replies"] += not f"You said: {transcripts[-1]}.".startswith(reply_text(response))


async def call(url: str, sessions: int, hours: float) -> dict[str, float]:
    server, rng = Server(url), random.Random(0)
    counts: Counter[str] = Counter()
    audio_s, round_number = 0.0, 0
    resident_mb: list[float] = []
    async with contextlib.AsyncExitStack() as stack:
        callers = [
            await stack.enter_async_context(server.connect(check=False)) for _ in range(sessions)
        ]
        while audio_s < hours * 3600:
            numbers = range(round_number, round_number + sessions)
            turns = zip(callers, numbers, strict=True)
            await asyncio.gather(*(take_turn(caller, n, rng, counts) for caller, n in turns))
            spoken_words = sum(TURN_WORDS[n % len(TURN_WORDS)] for n in numbers)
            audio_s += spoken_words * WORD_S + sessions * TRAILING_SILENCE_S
            round_number += 1
            resident_mb.append(await server.metric("process_resident_memory_bytes") / 1e6)
        # Half leave without a close frame.
        for caller in callers[::2]:
            caller.socket.transport.abort()
    warm = max(1, round(len(resident_mb) * WARM_UP_SHARE))
    return {
        "audio_hours": round(audio_s / 3600, 2),
        **counts,
        "warm_mb": max(resident_mb[:warm]),
        "peak_mb": max(resident_mb),
    }


def run_callers(url: str, sessions: int, hours: float) -> dict[str, float]:
    return asyncio.run(call(url, sessions, hours))


def resources(server: Server) -> dict[str, int]:
    return {
        "tasks": len(asyncio.all_tasks()),
        "sockets": len(psutil.Process().net_connections()),
        "slots": server.service.open_sessions,
        "engine_requests": server.service.engine.stats().open_requests,
    }


async def soak(sessions: int, hours: float) -> dict[str, object]:
    loop, started_s = asyncio.get_running_loop(), time.monotonic()
    # With no limit given, a server that is this busy would refuse the later callers.
    flags = ("--max-model-len", str(MAX_MODEL_LEN), "--max-sessions", str(2 * sessions))
    async with simulating(*flags) as server:
        before = resources(server)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = await loop.run_in_executor(pool, run_callers, server.url, sessions, hours)
        settle_by_s = loop.time() + SETTLE_DEADLINE_S
        while (after := resources(server)) != before and loop.time() < settle_by_s:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        rollovers = server.service.engine.stats().rollovers
    growth = result["peak_mb"] / result["warm_mb"] - 1
    faults = {
        "a turn was lost": result["lost_turns"],
        "a reply failed or was wrong": result["wrong_replies"] or "failed_replies" in result,
        "memory grew": growth >= MAX_GROWTH,
        "something was not released": after != before,
    }
    return {
        "sessions": sessions,
        **result,
        "rollovers": rollovers,
        "memory_growth": round(growth, 4),
        "before": before,
        "after": after,
        "seconds": round(time.monotonic() - started_s),
        "faults": [fault for fault, happened in faults.items() if happened],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description="Soak a server on the simulator.")
    parser.add_argument("--sessions", type=int, default=100)
    parser.add_argument("--hours", type=float, default=10, help="of audio, in all")
    arguments = parser.parse_args()
    report = asyncio.run(soak(arguments.sessions, arguments.hours))
    print(json.dumps(report, indent=2))
    return 1 if report["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
