"""Hosts a `Service` on a port with uvicorn."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from typing import cast

import uvicorn

from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.http_protocol import BoundedHttpProtocol
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.http.app import create_app
from antiphon_server.runtime.service import Service
from antiphon_server.session.limits import MAX_MESSAGE_BYTES
from antiphon_server.setup.config import Config

_BACKLOG = 2048
# uvloop accepts one connection from each listener in each pass of the loop. With one listener, a
# busy server would leave a burst of callers waiting until they time out, instead of answering.
_LISTENER_COPIES = 8


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would close every socket at once on a signal. Sessions must drain first."""
        yield


def listen(config: Config) -> socket.socket:
    """Take the port before any model loads, so that a mistake here shows at once."""
    where = f"{config.host} port {config.port}"
    try:
        family, *_, address = min(
            socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        )
        exposed = not ipaddress.ip_address(address[0]).is_loopback
        if exposed and not (config.needs_key or config.allow_no_key):
            raise StartupError(
                f"Anyone who can reach {config.host} could use this server. "
                "Set --api-key or --keys-file, or pass --allow-no-key if that is what you want."
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"{where} is in use. Stop what is using it, or choose another with --port."
        else:
            message = f"Cannot listen on {where}: {error.strerror}. Check --host and --port."
        raise StartupError(message) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def hosted(
    service: Service,
    listener: socket.socket | None,
    protocol: Callable[..., AudioSocketProtocol] = AudioSocketProtocol,
) -> AsyncIterator[uvicorn.Server]:
    """Answer requests, with 503 until the caller has started the service. Closes it on exit."""
    http_protocol = functools.partial(BoundedHttpProtocol, service.config.timeouts.http_s)
    server = _Server(
        uvicorn.Config(
            create_app(service),
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=2,
            http=cast(type[asyncio.Protocol], http_protocol),
            ws=cast(type[AudioSocketProtocol], protocol),
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_ping_interval=service.config.timeouts.ping_s,
            ws_ping_timeout=service.config.timeouts.ping_s,
            # Audio hardly compresses, and each socket's compressor costs memory and CPU.
            ws_per_message_deflate=False,
        )
    )
    listeners = [listener, *(listener.dup() for _ in range(_LISTENER_COPIES))] if listener else []
    serving = asyncio.create_task(server.serve(listeners))
    try:
        yield server
    finally:
        try:
            await service.aclose()
        finally:
            server.should_exit = True
            await serving
