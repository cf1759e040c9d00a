"""Moves a caller's socket from the front process to a worker, before the handshake is answered."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from antiphon_server.hosting.socket_protocol import AudioSocketProtocol


def handing_over(offer: Callable[[int, bytes], bool]) -> type[AudioSocketProtocol]:
    """The front's protocol. `offer` takes a socket and its handshake, or leaves them here."""

    class HandingOver(AudioSocketProtocol):
        _began = False

        def data_received(self, data: bytes) -> None:
            # Uvicorn's first call has the whole handshake. Unsent data is an earlier response.
            movable = not self._began and not self.transport.get_write_buffer_size()
            self._began = True
            if movable and offer(self.transport.get_extra_info("socket").fileno(), data):
                self.transport.abort()
            else:
                super().data_received(data)

    return HandingOver


class _Adopted(AudioSocketProtocol):
    def __init__(self, server: uvicorn.Server, handshake: bytes, closed: asyncio.Event) -> None:
        super().__init__(config=server.config, server_state=server.server_state, app_state={})
        self._handshake = handshake
        self._closed = closed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.data_received(self._handshake)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
        super().connection_lost(exc)


async def adopt(server: uvicorn.Server, caller: socket.socket, handshake: bytes) -> None:
    """Serve a socket that was handed over, and return when it has closed."""
    closed = asyncio.Event()
    try:
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: _Adopted(server, handshake, closed), caller
        )
    except OSError:
        caller.close()
    else:
        await closed.wait()
