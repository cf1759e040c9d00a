"""What every WebSocket route does: accept, turn away and close."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import orjson
from fastapi import WebSocket, WebSocketDisconnect

from antiphon_engine.contract.ids import new_id
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common import link as codes
from antiphon_server.transports.common.link import CloseFrame, LinkClosed
from antiphon_server.transports.common.parsing import Json, parse_object
from antiphon_server.transports.realtime.render import render_refusal

_FIRST_EVENT_DEADLINE_S = 10
_CLOSE_DEADLINE_S = 5
_MAX_REASON_BYTES = 123
# Starlette and uvicorn raise all of these for a socket that has closed.
_GONE = (WebSocketDisconnect, RuntimeError, OSError)


class SocketLink:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self.unread: str | bytes = ""
        self.has_waiting = False
        self.closed: asyncio.Future[bool] = socket.scope["state"][codes.CLOSED]

    async def receive(self) -> str | bytes:
        if self.unread:
            unread, self.unread = self.unread, ""
            return unread
        try:
            message = await self._socket.receive()
        except _GONE:
            raise LinkClosed(on_purpose=False) from None
        if message["type"] != "websocket.receive":
            raise LinkClosed(on_purpose=message.get("code") in codes.HANG_UP_CODES)
        self.has_waiting = message.get(codes.MORE_WAITING, False)
        return message.get("text") or message.get("bytes") or ""

    async def send(self, data: str | bytes, /) -> None:
        kind = "text" if isinstance(data, str) else "bytes"
        try:
            await self._socket.send({"type": "websocket.send", kind: data})
        except _GONE:
            raise LinkClosed(on_purpose=False) from None


async def serve_socket(
    socket: WebSocket,
    converse: Callable[[SocketLink], Awaitable[CloseFrame]],
    subprotocol: str = "realtime",
) -> None:
    """Accept a socket, run `converse` on it, and close it.

    For a caller whom `Access` has admitted. A `Refused` from `converse` goes as an event.
    """
    await socket.accept(
        subprotocol if subprotocol in socket.scope.get("subprotocols", ()) else None
    )
    link = SocketLink(socket)
    with contextlib.suppress(LinkClosed, TimeoutError, *_GONE):
        try:
            close = await converse(link)
        except Refused as refusal:
            # After the handshake, because a browser cannot read a refused one's reason.
            close = await _turn_away(link, refusal)
        reason = close.reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
        async with asyncio.timeout(_CLOSE_DEADLINE_S):
            await socket.close(close.code, reason)


async def peek(link: SocketLink) -> Json:
    try:
        async with asyncio.timeout(_FIRST_EVENT_DEADLINE_S):
            link.unread = await link.receive()
    except TimeoutError:
        message = f"The first event must come within {_FIRST_EVENT_DEADLINE_S} s."
        raise Refused("config_timeout", message) from None
    return await parse_object(link.unread)


async def _turn_away(link: SocketLink, refusal: Refused) -> CloseFrame:
    event = render_refusal(refusal)
    event["event_id"] = new_id("event")
    busy = isinstance(refusal, Unavailable)
    if busy:
        event["error"]["type"] = "server_error"
    await link.send(orjson.dumps(event).decode())
    return CloseFrame(codes.CLOSE_TRY_LATER if busy else codes.CLOSE_POLICY, refusal.message)
