"""Gets a caller's socket to the right process.

The front moves a socket to a worker before the handshake is answered. A resume names its session
only in its first event, when it is too late for that, so it is relayed back through the port.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from websockets.protocol import Side

from antiphon_server.hosting.frames import FirstMessageParser
from antiphon_server.hosting.owners import SessionOwner, owner_to_resume, worker_named_in
from antiphon_server.hosting.relay import NotTaken, Relay
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.hosting.workers.member import PoolMember


class _RelayingProtocol(AudioSocketProtocol):
    def __init__(self, member: PoolMember, **options: Any) -> None:
        super().__init__(**options)
        self._member = member
        self._opening: FirstMessageParser | None = None

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            # A socket is relayed only once, since the process that it names may be down.
            self._opening = (
                FirstMessageParser(Side.SERVER) if worker_named_in(data) is None else None
            )
        elif self._opening and (owner := owner_to_resume(self._opening.feed(data))):
            accepted = self.handshake_complete and not (self.close_sent or self.initial_response)
            if accepted and owner.worker not in (None, self._member.index):
                port = self.transport.get_extra_info("sockname")[:2]
                relay = Relay(self, self._member.service.config.timeouts.unread_s, self._opening)
                self._member.keep_relay(_relay(relay, port, owner))
                return
        super().data_received(data)


async def _relay(relay: Relay, port: tuple[str, int], owner: SessionOwner) -> None:
    async with relay:
        try:
            await relay.join(port, owner)
        except NotTaken:
            relay.turn_away("server_full", "The server is too busy. Try again shortly.")


class FrontProtocol(_RelayingProtocol):
    """`offer` takes a socket and its handshake, or leaves them here."""

    def __init__(
        self, member: PoolMember, offer: Callable[[int, bytes], bool], **options: Any
    ) -> None:
        super().__init__(member, **options)
        self._offer = offer

    def data_received(self, data: bytes) -> None:
        # Uvicorn's first call has the whole handshake. Unsent data is an earlier response.
        movable = not self.handshake_initiated and not self.transport.get_write_buffer_size()
        if movable and self._offer(self.transport.get_extra_info("socket").fileno(), data):
            self.transport.abort()
        else:
            super().data_received(data)


class _AdoptedProtocol(_RelayingProtocol):
    def __init__(self, member: PoolMember, server: uvicorn.Server, handshake: bytes) -> None:
        state = server.server_state
        super().__init__(member, config=server.config, server_state=state, app_state={})
        self._handshake = handshake

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.data_received(self._handshake)

    def connection_lost(self, exc: Exception | None) -> None:
        self._member.count_closed_socket()
        super().connection_lost(exc)


async def adopt(
    member: PoolMember, server: uvicorn.Server, caller: socket.socket, handshake: bytes
) -> None:
    """Begin to serve a socket that was handed over."""
    try:
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: _AdoptedProtocol(member, server, handshake), caller
        )
    except OSError:
        caller.close()
        member.count_closed_socket()
