"""Hosts a server process on a port with uvicorn."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Protocol, cast

import uvicorn
from prometheus_client.registry import Collector
from starlette.middleware import Middleware

from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.http_protocol import BoundedHttpProtocol
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.http.app import create_app
from antiphon_server.runtime.service import Service
from antiphon_server.session.limits import MAX_MESSAGE_BYTES
from antiphon_server.setup.config import Config
from antiphon_server.transports.webrtc.port_pool import PortPool, share_of

_BACKLOG = 2048
# uvloop accepts one connection from each listener in each pass of the loop. With one listener, a
# busy server would leave a burst of callers waiting until they time out, instead of answering.
_LISTENER_COPIES = 8


class ServerProcess(Protocol):
    """A `Service`, with whatever else its process must start, drain and close."""

    service: Service
    webrtc_ports: PortPool | None
    """None where WebRTC is not served."""
    middleware: Sequence[Middleware]

    def socket_protocol(self, **options: Any) -> AudioSocketProtocol:
        """Makes uvicorn's protocol for one WebSocket."""

    async def start(self) -> None:
        """Raises `StartupError`."""

    async def scrape(self) -> Collector:
        """The metrics of the whole server."""

    async def drain(self) -> None: ...

    async def aclose(self) -> None: ...


class SingleProcess:
    """A `ServerProcess` with no workers of its own."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.webrtc_ports: PortPool | None = PortPool(share_of(service.config.webrtc_ports))
        self.middleware: Sequence[Middleware] = ()

    def socket_protocol(self, **options: Any) -> AudioSocketProtocol:
        return AudioSocketProtocol(**options)

    async def start(self) -> None:
        await self.service.start()

    async def scrape(self) -> Collector:
        return self.service.metrics.registry

    async def drain(self) -> None:
        await self.service.drain()

    async def aclose(self) -> None:
        await self.service.aclose()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals alone.

        Uvicorn would close every socket at once on a signal. Sessions must drain first.
        """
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
    process: ServerProcess, listener: socket.socket | None
) -> AsyncIterator[uvicorn.Server]:
    """Answer requests, with 503 until the caller has started the process. Closes it on exit."""
    service = process.service
    http_protocol = functools.partial(BoundedHttpProtocol, service.config.timeouts.http_s)
    server = _Server(
        uvicorn.Config(
            create_app(service, process.scrape, process.webrtc_ports, process.middleware),
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=2,
            http=cast(type[asyncio.Protocol], http_protocol),
            ws=cast(type[AudioSocketProtocol], process.socket_protocol),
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
            await process.aclose()
        finally:
            server.should_exit = True
            await serving
