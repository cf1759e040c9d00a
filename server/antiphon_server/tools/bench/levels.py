"""Runs one level of load, in several processes when one would slow its own callers."""

import asyncio
import gc
import multiprocessing
import os
import signal
from multiprocessing.synchronize import Barrier

import uvloop

from antiphon_server.client import ClientError, connect
from antiphon_server.tools.bench.caller import TURN_TIMEOUT_S, Load, Timings, call, settings_for

STREAMS_PER_PROCESS = 64
_START_DEADLINE_S = 120

_all_ready: Barrier | None = None


async def check_server(load: Load) -> None:
    """A wrong address or key is a mistake to report, not a level that failed."""
    async with connect(load.url, api_key=load.api_key, settings=settings_for(load)):
        pass


def run_level(load: Load, streams: int) -> list[Timings]:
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
                _START_DEADLINE_S + load.seconds + 6 * TURN_TIMEOUT_S
            )
        except multiprocessing.TimeoutError:
            raise ClientError("timeout", "A load process died. Is memory short?") from None
    return [timings for part in parts for timings in part]


def _join(all_ready: Barrier) -> None:
    global _all_ready
    _all_ready = all_ready
    gc.freeze()


def _run_callers(load: Load, seeds: range) -> list[Timings]:
    async def run() -> list[Timings]:
        return await asyncio.gather(*(call(load, seed) for seed in seeds))

    if _all_ready:
        _all_ready.wait(_START_DEADLINE_S)
    return uvloop.run(run())
