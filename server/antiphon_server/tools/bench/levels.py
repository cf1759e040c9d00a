"""Runs one level of load, in several processes when one would slow its own callers."""

import asyncio
import contextlib
import dataclasses
import gc
import multiprocessing
import os
import random
import signal
import time
from collections.abc import AsyncIterator
from multiprocessing.synchronize import Barrier

import uvloop

from antiphon_server.client import ClientError, connect
from antiphon_server.client_socket.endpoint import Endpoint
from antiphon_server.tools.bench.caller import TURN_TIMEOUT_S, Caller, Timings, Workload
from antiphon_server.tools.bench.conversation_caller import (
    ConversationCaller,
    conversation_settings,
)
from antiphon_server.tools.bench.openai_caller import OpenAiCaller, settings_for
from antiphon_server.tools.bench.vllm_caller import VllmCaller

STREAMS_PER_PROCESS = 64
_START_DEADLINE_S = 120
_REFUSALS = ("server_full", "key_limit_reached")

_all_ready: Barrier | None = None


async def prepare(load: Workload) -> Workload:
    """Check the server before the first level.

    A wrong address or key is a mistake to report, not a level that failed.
    """
    if load.dialect == "vllm":
        model = await Endpoint(load.url, load.api_key).first_model()
        return dataclasses.replace(load, model=str(model.get("id")))
    async with connect(load.url, api_key=load.api_key, settings=settings_for(load)):
        return load


def run_level(load: Workload, streams: int) -> list[Timings]:
    # Half of the cores are left to a server on the same machine.
    processes = min(-(-streams // STREAMS_PER_PROCESS), max(2, (os.cpu_count() or 1) // 2))
    if processes == 1:
        return _run_callers(load, range(streams))
    context = multiprocessing.get_context("spawn")
    # The workers inherit this, so Ctrl-C reaches only the parent, which ends them.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        pool = context.Pool(processes, _join, (context.Barrier(processes),))
    finally:
        signal.signal(signal.SIGINT, handler)
    with pool:
        shares = [(load, range(first, streams, processes)) for first in range(processes)]
        try:
            parts = pool.starmap_async(_run_callers, shares, chunksize=1).get(
                _START_DEADLINE_S + load.longest_call_s + 3 * TURN_TIMEOUT_S
            )
        except multiprocessing.TimeoutError:
            raise ClientError("timeout", "A load process died. Is memory short?") from None
    return [timings for part in parts for timings in part]


def _join(all_ready: Barrier) -> None:
    global _all_ready
    _all_ready = all_ready
    gc.freeze()


def _run_callers(load: Workload, seeds: range) -> list[Timings]:
    async def run() -> list[Timings]:
        return await asyncio.gather(*(_call(load, seed) for seed in seeds))

    if _all_ready:
        _all_ready.wait(_START_DEADLINE_S)
    return uvloop.run(run())


async def _call(load: Workload, seed: int) -> Timings:
    timings, rng = Timings(), random.Random(seed)
    end_s = time.monotonic() + load.seconds
    await asyncio.sleep(rng.uniform(0, load.arrivals_s))
    try:
        async with (
            _open_caller(load, timings, rng) as caller,
            asyncio.timeout(load.longest_call_s),
            asyncio.TaskGroup() as tasks,
        ):
            listening = tasks.create_task(caller.listen())
            await caller.talk(end_s)
            listening.cancel()
    except* ClientError as errors:
        error = errors.exceptions[0]
        timings.failure = str(error)
        timings.refused = isinstance(error, ClientError) and error.code in _REFUSALS
    except* TimeoutError:
        timings.failure = "The server fell far behind the audio."
    return timings


@contextlib.asynccontextmanager
async def _open_caller(
    load: Workload, timings: Timings, rng: random.Random
) -> AsyncIterator[Caller]:
    if load.dialect == "vllm":
        async with await Endpoint(load.url, load.api_key).open() as socket:
            caller = VllmCaller(socket, load, timings, rng)
            await caller.send({"type": "session.update", "model": load.model})
            yield caller
        return
    settings = settings_for(load) | (conversation_settings(load, rng) if load.sentences else {})
    async with connect(
        load.url, api_key=load.api_key, settings=settings, resume_timeout_s=0
    ) as session:
        yield (ConversationCaller if load.sentences else OpenAiCaller)(session, load, timings, rng)
