"""The life of the `antiphon serve` process: start, serve, drain on a signal, and exit."""

import asyncio
import functools
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable

import uvloop

from antiphon_server.hosting.owners import SessionOwner, session_id_prefix
from antiphon_server.hosting.server import hosted, listen, url_of
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.hosting.workers.front import FrontService
from antiphon_server.hosting.workers.handover import FrontProtocol
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import Config
from antiphon_server.setup.logs import configure_logging
from antiphon_server.setup.open_files import allow_many_sockets
from antiphon_server.setup.sizing import fitted_to_gpu, most_workers

log = logging.getLogger(__name__)


def prepare_process(config: Config) -> None:
    configure_logging(config.log_level, config.log_format)
    allow_many_sockets()
    # A model's thread needs the GIL between calls, and by default a busy loop keeps it for 5 ms.
    sys.setswitchinterval(0.0005)


def build_server(
    config: Config, replica: str | None = None
) -> tuple[Service, Callable[..., AudioSocketProtocol]]:
    """What `hosted` needs for a whole server, with its workers if it has any."""
    config = fitted_to_gpu(config)
    # Ray has set aside a replica's cores, so the machine's do not say how many it may use.
    workers = config.workers or (0 if replica else most_workers(config))
    if workers < 2:
        prefix = session_id_prefix(SessionOwner(replica, worker=None))
        return Service(config, session_id_prefix=prefix), AudioSocketProtocol
    front = FrontService(config, workers, replica)
    return front, functools.partial(FrontProtocol, front, front.hand_over)


async def start_server(service: Service) -> None:
    """Raises `StartupError`."""
    await service.start()
    # A full collection would otherwise walk every loaded library, and stall all callers.
    gc.collect()
    gc.freeze()


def serve_until_signalled(config: Config) -> None:
    prepare_process(config)
    with listen(config) as listener:
        uvloop.run(_serve(config, listener))


async def _serve(config: Config, listener: socket.socket) -> None:
    service, protocol = build_server(config)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with hosted(service, listener, protocol):
        log.info("Listening on %s, and loading the models", url_of(listener))
        await race(start_server(service), signalled.wait())
        if service.started:
            log.info("Ready for up to %d sessions: open %s", service.max_sessions, url_of(listener))
        await signalled.wait()
        signalled.clear()
        log.info("Shutting down; signal again to stop at once")
        await race(service.drain(), signalled.wait())
