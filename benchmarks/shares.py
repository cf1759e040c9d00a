"""One team's p95 wait, alone and while another key makes a nuisance of itself.

    python -m benchmarks.shares [--rounds 4] [--turns 10] [text] [speech] [replies]

A caller's wait runs from the commit of a turn to the first audio of its reply, so no silence hides
any of it. A speech request's runs to its first audio. Each round measures alone, and then beside
each nuisance. It fails if a caller's p95 rises by more than a fifth. Use a quiet machine.

    text     The simulator and the real reader, with a scripted server at --tts-url. The other key
             keeps asking for a German text that is made to be slow to read.
    speech   Whisper, SmolLM2 and Piper. The other key abandons one speech request after another,
             each after 0.1 s, or holds 32 long ones.
    replies  The simulator. The other key has 64 sessions, and 8 of them get replies that take 1 s.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np

from antiphon_engine.audio.pcm import Pcm
from tests.support import sim_speech
from tests.support.backends import Backend
from tests.support.keys import SALES, SUPPORT, toml
from tests.support.server import Server, fixture, server_process

ALLOWED_RATIO = 1.2
AUDIO = "response.output_audio.delta"
OURS, THEIRS = ({"Authorization": f"Bearer {key}"} for key in (SUPPORT, SALES))
SIMULATOR = ("--engine", "sim", "--sim-options", '{"token_ms": 10}')
GERMAN = "Guten Tag, das ist die Liste mit den Zahlen von der Seite www.example.de," + "1," * 980
LONG = "A dragon flew over the quiet hills until it came to the sea. " * 60

Nuisance = Callable[[Server, aiohttp.ClientSession], Awaitable[None]]


class Case(NamedTuple):
    flags: tuple[str, ...]
    question: Pcm
    nuisances: dict[str, Nuisance]


def request_speech(http: aiohttp.ClientSession, text: str, headers: dict[str, str]):
    body = {"input": text, "response_format": "pcm"}
    return http.post("/v1/audio/speech", json=body, headers=headers, raise_for_status=True)


async def hear_out(http: aiohttp.ClientSession, text: str) -> None:
    while True:
        try:
            async with request_speech(http, text, THEIRS) as answer:
                async for _ in answer.content.iter_any():
                    pass
        except aiohttp.ClientResponseError as refusal:
            if refusal.status != 503:
                raise
            await asyncio.sleep(1)  # The other key has met its own limit.


async def slow_text(_: Server, http: aiohttp.ClientSession) -> None:
    """Starts again each second, since a request that is heard out spends its time being paced."""
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hear_out(http, GERMAN), 1)


async def abandoned_requests(_: Server, http: aiohttp.ClientSession) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hear_out(http, LONG), 0.1)


async def long_requests(_: Server, http: aiohttp.ClientSession) -> None:
    async with asyncio.TaskGroup() as tasks:
        for _ in range(32):
            tasks.create_task(hear_out(http, LONG))


async def slow_replies(server: Server, _: aiohttp.ClientSession) -> None:
    async def call(index: int) -> None:
        async with server.connect(headers=THEIRS, check=False) as caller:
            await caller.update(instructions="sim:token_ms=1000" if index < 8 else "")
            await asyncio.sleep(index / 16)
            while True:
                await caller.respond(max_output_tokens=1)
                await asyncio.sleep(4)

    async with asyncio.TaskGroup() as tasks:
        for index in range(64):
            tasks.create_task(call(index))


async def caller_wait_s(server: Server, question: Pcm) -> float:
    """A new call each time, so that every turn has the same history and must be admitted."""
    async with server.connect(headers=OURS, turn_detection=None, check=False) as caller:
        await caller.say(question)
        began_s = time.perf_counter()
        await caller.send("input_audio_buffer.commit")
        await caller.send("response.create", response={"max_output_tokens": 12})
        await caller.until(AUDIO)
        wait_s = time.perf_counter() - began_s
        await caller.until("response.done")
    return wait_s


async def request_wait_s(http: aiohttp.ClientSession) -> float:
    began_s = time.perf_counter()
    async with request_speech(http, "Goodbye.", OURS) as answer:
        await answer.content.readany()
        return time.perf_counter() - began_s


async def measure(server: Server, case: Case, rounds: int, turns: int) -> dict:
    """The waits of callers and of speech requests, by nuisance."""
    waits_s: dict = defaultdict(lambda: defaultdict(list))
    no_deadline = aiohttp.ClientTimeout()
    # A call stays open between the turns, as it would on a server in use.
    async with (
        aiohttp.ClientSession(server.url, timeout=no_deadline) as http,
        server.connect(headers=OURS),
    ):
        await caller_wait_s(server, case.question)
        for _ in range(rounds):
            for name, nuisance in {"alone": None, **case.nuisances}.items():
                async with asyncio.TaskGroup() as tasks:
                    running = tasks.create_task(nuisance(server, http)) if nuisance else None
                    await asyncio.sleep(1)
                    for turn in range(turns):
                        waits_s["caller"][name].append(await caller_wait_s(server, case.question))
                        # Any more would outrun the key's own allowance on the simulator.
                        if turn % 5 == 0:
                            waits_s["request"][name].append(await request_wait_s(http))
                    if running:
                        running.cancel()
    return waits_s


def report(waits_s: dict) -> float:
    """Prints a line for each kind of wait and each nuisance, and gives the callers' worst ratio."""
    ratios = defaultdict(list)
    for kind, by_nuisance in waits_s.items():
        alone_s = np.percentile(by_nuisance["alone"], 95)
        for name, waits in by_nuisance.items():
            median_s, p95_s = np.percentile(waits, [50, 95])
            ratios[kind].append(p95_s / alone_s)
            print(
                f"  {kind:8}{name:20}{len(waits):4} waits, median {median_s * 1000:5.0f} ms, "
                f"p95 {p95_s * 1000:5.0f} ms, {p95_s / alone_s:.2f} of alone"
            )
    return max(ratios["caller"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["text", "speech", "replies"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--turns", type=int, default=10, help="in each round, for each nuisance")
    args = parser.parse_args()
    made_up, ratios = sim_speech.speech(sim_speech.words(3), 24_000), []
    with tempfile.TemporaryDirectory() as folder, Backend() as backend:
        keys = Path(folder, "keys.toml")
        keys.write_text(toml(ours=(SUPPORT, None), theirs=(SALES, None)))
        requests = {"abandoned requests": abandoned_requests, "long requests": long_requests}
        cases = {
            "text": Case((*SIMULATOR, "--tts-url", backend.url), made_up, {"slow text": slow_text}),
            "speech": Case(("--engine", "local"), fixture("capital.wav"), requests),
            "replies": Case(SIMULATOR, made_up, {"slow replies": slow_replies}),
        }
        for name in args.cases:
            print(name, flush=True)
            with server_process(*cases[name].flags, "--keys-file", str(keys)) as server:
                waits_s = asyncio.run(measure(server, cases[name], args.rounds, args.turns))
            ratios.append(report(waits_s))
    if max(ratios) > ALLOWED_RATIO:
        raise SystemExit(f"A caller's p95 is over {ALLOWED_RATIO} of its value alone.")


if __name__ == "__main__":
    main()
