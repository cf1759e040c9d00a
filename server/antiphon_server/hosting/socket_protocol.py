"""Uvicorn's WebSocket protocol, made fair, and with liveness rules that suit back-pressure."""

import asyncio
import time
from collections import deque
from typing import Any, cast

import websockets.http11
from uvicorn._types import ASGIReceiveEvent
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from antiphon_server.session.limits import (
    MAX_CLIENT_SECRET_CHARS,
    MAX_MESSAGE_BYTES,
    MAX_READ_AHEAD_BYTES,
)
from antiphon_server.transports.common.link import CLOSED, HANG_UP_CODES, MORE_WAITING

# A client secret travels in a header, and websockets reads its limit from this module.
websockets.http11.MAX_LINE_LENGTH = MAX_CLIENT_SECRET_CHARS + 1024

_LINGER_S = 10
_MESSAGE_OVERHEAD_BYTES = 512
# One pass of the loop can read megabytes from one socket, and those may be very many frames.
_SLICE_BYTES = 8192
_PARSING_SHARE_S = 0.001


class AudioSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._closed: asyncio.Future[bool] = self.loop.create_future()
        self.app_state = {**self.app_state, CLOSED: self._closed}
        self._heard_from_peer = False
        self._has_failed = False
        self._unparsed = bytearray()
        self._next_parse: asyncio.Handle | None = None
        self._unread_sizes: deque[int] = deque()
        self._unread_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._heard_from_peer = True
        if self._has_failed:
            return
        if self._next_parse is None and (len(data) <= _SLICE_BYTES or not self.handshake_initiated):
            super().data_received(data)
        else:
            self._unparsed += data
            if self._next_parse is None:
                self._parse_a_share()
        self._regulate_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unparsed.clear()
        super().connection_lost(exc)
        self._note_closed()

    def handle_close(self, event: Frame) -> None:
        super().handle_close(event)
        self._note_closed()

    def send_receive_event_to_app(self) -> None:
        """Queue a message for the application.

        Uvicorn stops reading after each message. Here that takes a full read-ahead.
        """
        was_paused, queued = self.read_paused, self.queue.qsize()
        size = _MESSAGE_OVERHEAD_BYTES + sum(map(len, self.frames))
        self.read_paused = True
        super().send_receive_event_to_app()
        self.read_paused = was_paused
        if self.queue.qsize() > queued and not self.close_sent:
            self._unread_sizes.append(size)
            self._unread_bytes += size

    async def receive(self) -> ASGIReceiveEvent:
        message = await self.queue.get()
        if message["type"] == "websocket.receive":
            self._unread_bytes -= self._unread_sizes.popleft()
            cast(dict[str, Any], message)[MORE_WAITING] = bool(self._unread_sizes)
        if self.read_paused:
            self._regulate_reading()
        return message

    def handle_ping(self) -> None:
        if self._has_failed or self.transport.is_closing():
            return
        super().handle_ping()
        # Pongs wait for no room, so a client that pings and never reads would pile them up.
        if self.transport.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            self.transport.abort()

    def handle_parser_exception(self) -> None:
        """Uvicorn would close on unread data. That resets the connection, and a client that is
        still sending then loses the close frame that says why."""
        if self._has_failed:
            return
        if not self.handshake_complete:
            super().handle_parser_exception()
            return
        self._has_failed = self.close_sent = True
        self.queue.put_nowait({"type": "websocket.disconnect", "code": 1006})
        self.close_timer = self.close_timer or self.loop.call_later(_LINGER_S, self.transport.abort)
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.write_eof()

    def send_keepalive_ping(self) -> None:
        self._heard_from_peer = False
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        # A pong queues behind any audio that we have not read yet, and that audio is life enough.
        if (self._heard_from_peer or self.read_paused) and self.ping_timeout:
            self._heard_from_peer = False
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
            if self.read_paused and not (self.close_sent or self.transport.is_closing()):
                # With nothing being read, only a write can find out that the peer has gone.
                self.conn.send_pong(b"")
                self.transport.write(b"".join(self.conn.data_to_send()))
            return
        super().keepalive_timeout()
        self.transport.abort()

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        # Closing waits for unsent data, which a peer that has stopped reading never takes.
        if self in self.connections:
            self.loop.call_later(_LINGER_S, self.transport.abort)

    def _note_closed(self) -> None:
        if not self._closed.done():
            close = self.conn.close_rcvd
            self._closed.set_result(close is not None and close.code in HANG_UP_CODES)

    def _parse_a_share(self) -> None:
        until_s = time.perf_counter() + _PARSING_SHARE_S
        while self._unparsed:
            data = bytes(self._unparsed[:_SLICE_BYTES])
            del self._unparsed[:_SLICE_BYTES]
            if not (self._has_failed or self.transport.is_closing()):
                super().data_received(data)
            if time.perf_counter() >= until_s:
                break
        self._next_parse = self.loop.call_soon(self._on_next_pass)

    def _on_next_pass(self) -> None:
        self._next_parse = None
        if self._unparsed:
            self._parse_a_share()
        self._regulate_reading()

    def _regulate_reading(self) -> None:
        is_far_ahead = self._unread_bytes > MAX_READ_AHEAD_BYTES and not self.close_sent
        pause = is_far_ahead or bool(self._unparsed)
        if pause != self.read_paused and not self.transport.is_closing():
            self.read_paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()
