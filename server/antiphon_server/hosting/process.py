"""The life of the `antiphon serve` process: start, serve, drain on a signal, and exit."""

import asyncio
import contextlib
import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Coroutine

import uvloop

from antiphon_server.hosting.server import hosted, listen, url_of
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.hosting.workers.front import FrontService
from antiphon_server.hosting.workers.handover import handing_over
from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import MAX_WORKERS, Config
from antiphon_server.setup.logs import configure_logging
from antiphon_server.setup.open_files import allow_many_sockets

log = logging.getLogger(__name__)

# What one core carries with turn detection on, and with room to spare.
_SESSIONS_PER_WORKER = 64


def prepare_process(config: Config) -> None:
    configure_logging(config.log_level, config.log_format)
    allow_many_sockets()
    # A model's thread needs the GIL between calls, and by default a busy loop keeps it for 5 ms.
    sys.setswitchinterval(0.0005)


def freeze_loaded_objects() -> None:
    """A full collection would otherwise walk every loaded library, and stall all callers."""
    gc.collect()
    gc.freeze()


def serve_until_signalled(config: Config) -> None:
    prepare_process(config)
    with listen(config) as listener:
        if config.workers == 1:
            uvloop.run(_serve(Service(config), listener, AudioSocketProtocol))
        else:
            front = FrontService(config)
            uvloop.run(_serve(front, listener, handing_over(front.hand_over)))


async def _serve(
    service: Service, listener: socket.socket, protocol: type[AudioSocketProtocol]
) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with hosted(service, listener, protocol):
        log.info("Listening on %s, and loading the models", url_of(listener))
        await _unless(signalled, service.start())
        if service.started:
            freeze_loaded_objects()
            _suggest_workers(service)
            log.info("Ready for up to %d sessions: open %s", service.max_sessions, url_of(listener))
        await signalled.wait()
        signalled.clear()
        log.info("Shutting down; signal again to stop at once")
        await _unless(signalled, service.drain())


def _suggest_workers(service: Service) -> None:
    """A large GPU holds more sessions than one process can serve."""
    needed = math.ceil(service.max_sessions / _SESSIONS_PER_WORKER)
    # Few sessions speak without a pause, so one process gets the benefit of the doubt.
    if needed > 2 and service.config.workers == 1 and service.engine.info.name == "voxtral":
        log.warning(
            "One process may not keep up with %d sessions. If that many speak, pass --workers %d.",
            service.max_sessions,
            min(needed, MAX_WORKERS),
        )


async def _unless(signalled: asyncio.Event, work: Coroutine[None, None, None]) -> None:
    """Run the work until it is done or a signal comes."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(signalled.wait())
    await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    working.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await working
