"""Gets a caller's socket, or a request about a call, to the right process.

The front moves a socket to a worker before the handshake is answered. A resume names its session
only in its first event, when it is too late for that, so it is relayed back through the port.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from websockets.protocol import Side

from antiphon_server.hosting.forwarding import forward
from antiphon_server.hosting.frames import FirstMessageParser
from antiphon_server.hosting.http_protocol import BoundedHttpProtocol
from antiphon_server.hosting.owners import (
    LINE_FOLLOWS_S,
    SessionOwner,
    call_request,
    owner_to_resume,
    worker_named_in,
)
from antiphon_server.hosting.relay import NotTaken, Relay
from antiphon_server.hosting.socket_protocol import AudioSocketProtocol
from antiphon_server.hosting.workers.control import Handover
from antiphon_server.hosting.workers.member import PoolMember

Offer = Callable[[int, Handover], bool]
"""Gives a copy of a socket to a worker. False leaves it with the front."""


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
    def __init__(self, member: PoolMember, offer: Offer, **options: Any) -> None:
        super().__init__(member, **options)
        self._offer = offer

    def data_received(self, data: bytes) -> None:
        # Uvicorn's first call has the whole handshake. Unsent data is an earlier response.
        movable = not self.handshake_initiated and not self.transport.get_write_buffer_size()
        if movable and self._hand_over(data):
            self.transport.abort()
        else:
            super().data_received(data)

    def _hand_over(self, handshake: bytes) -> bool:
        handover = Handover(handshake, worker=worker_named_in(handshake))
        return self._offer(self.transport.get_extra_info("socket").fileno(), handover)


class ForwardCalls:
    """The front's middleware for HTTP requests that begin a call or are about one.

    The caller's connection may bring other requests later, so it stays with the front, and the
    worker is handed one that carries just this request.
    """

    def __init__(self, app: ASGIApp, offer: Offer, deadline_s: float) -> None:
        self._app = app
        self._offer = offer
        self._deadline_s = deadline_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if request := call_request(scope):
            handover = Handover(
                reached_at=scope["server"],
                worker=request.owner.worker if request.owner else None,
                is_webrtc_offer=request.is_webrtc_offer,
            )
            ours, theirs = socket.socketpair()
            with theirs:
                is_taken = self._offer(theirs.fileno(), handover)
            if is_taken:
                worker = asyncio.open_unix_connection(sock=ours)
                await forward(scope, receive, send, worker, self._deadline_s)
                return
            ours.close()
        await self._app(scope, receive, send)


class _AdoptedSocket(_RelayingProtocol):
    def __init__(self, member: PoolMember, handover: Handover, **options: Any) -> None:
        super().__init__(member, **options)
        self._handover = handover

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.data_received(self._handover.handshake)

    def connection_lost(self, exc: Exception | None) -> None:
        self._member.count_closed(self._handover)
        super().connection_lost(exc)


class _AdoptedRequest(BoundedHttpProtocol):
    def __init__(self, member: PoolMember, handover: Handover, **options: Any) -> None:
        super().__init__(member.service.config.timeouts.http_s, **options)
        self._member = member
        self._handover = handover

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.server = self._handover.reached_at

    def connection_lost(self, exc: Exception | None) -> None:
        delay_s = LINE_FOLLOWS_S if self._handover.begins_phone_call else 0
        self.loop.call_later(delay_s, self._member.count_closed, self._handover)
        super().connection_lost(exc)


async def adopt(
    member: PoolMember, server: uvicorn.Server, caller: socket.socket, handover: Handover
) -> None:
    """Begin to serve a socket that was handed over."""
    protocol = _AdoptedRequest if handover.reached_at else _AdoptedSocket
    options = {"config": server.config, "server_state": server.server_state, "app_state": {}}
    try:
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: protocol(member, handover, **options), caller
        )
    except OSError:
        caller.close()
        member.count_closed(handover)
