"""The life of the `antiphon serve` process: start, serve, drain on a signal, and exit."""

import asyncio
import gc
import logging
import signal
import socket
import sys

import uvloop

from antiphon_server.hosting.owners import SessionOwner, session_id_prefix
from antiphon_server.hosting.server import ServerProcess, SingleProcess, hosted, listen, url_of
from antiphon_server.hosting.workers.front import Front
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


def build_server(config: Config, replica: str | None = None) -> ServerProcess:
    """A whole server, with its workers if it has any."""
    config = fitted_to_gpu(config)
    # Ray has set aside a replica's cores, so the machine's do not say how many it may use.
    workers = config.workers or (0 if replica else most_workers(config))
    if workers < 2:
        prefix = session_id_prefix(SessionOwner(replica, worker=None))
        return SingleProcess(Service(config, session_id_prefix=prefix))
    return Front(config, workers, replica)


async def start_server(process: ServerProcess) -> None:
    """Raises `StartupError`."""
    await process.start()
    # A full collection would otherwise walk every loaded library, and stall all callers.
    gc.collect()
    gc.freeze()


def serve_until_signalled(config: Config) -> None:
    prepare_process(config)
    with listen(config) as listener:
        uvloop.run(_serve(config, listener))


async def _serve(config: Config, listener: socket.socket) -> None:
    process = build_server(config)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with hosted(process, listener):
        log.info("Listening on %s, and loading the models", url_of(listener))
        await race(start_server(process), signalled.wait())
        if process.service.started:
            most = process.service.admission.max_sessions
            log.info("Ready for up to %d sessions: open %s", most, url_of(listener))
        await signalled.wait()
        signalled.clear()
        log.info("Shutting down; signal again to stop at once")
        await race(process.drain(), signalled.wait())
