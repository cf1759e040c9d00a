"""Uvicorn's WebSocket protocol, with liveness rules that suit audio under back-pressure."""

import asyncio
from collections import deque
from typing import Any, cast

import websockets.http11
from uvicorn._types import ASGIReceiveEvent
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from antiphon_server.session.limits import (
    MAX_CLIENT_SECRET_CHARS,
    MAX_READ_AHEAD_BYTES,
)
from antiphon_server.transports.link import MORE_WAITING

# A client secret travels in a header, and websockets reads its limit from this module.
websockets.http11.MAX_LINE_LENGTH = MAX_CLIENT_SECRET_CHARS + 1024

_LINGER_S = 10
_MESSAGE_OVERHEAD_BYTES = 512


class AudioSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._heard_from_peer = False
        self._unread_sizes: deque[int] = deque()
        self._unread_bytes = 0

    def send_receive_event_to_app(self) -> None:
        """Uvicorn stops reading after each message. Here that takes a full read-ahead."""
        was_paused, queued = self.read_paused, self.queue.qsize()
        size = _MESSAGE_OVERHEAD_BYTES + sum(map(len, self.frames))
        self.read_paused = True
        super().send_receive_event_to_app()
        self.read_paused = was_paused
        if self.queue.qsize() > queued:
            self._unread_sizes.append(size)
            self._unread_bytes += size
        if self._unread_bytes > MAX_READ_AHEAD_BYTES and not was_paused:
            self.read_paused = True
            self.transport.pause_reading()

    async def receive(self) -> ASGIReceiveEvent:
        message = await self.queue.get()
        if message["type"] == "websocket.receive":
            self._unread_bytes -= self._unread_sizes.popleft()
            cast(dict[str, Any], message)[MORE_WAITING] = bool(self._unread_sizes)
        if self.read_paused and self._unread_bytes <= MAX_READ_AHEAD_BYTES:
            self.read_paused = False
            if not self.transport.is_closing():
                self.transport.resume_reading()
        return message

    def data_received(self, data: bytes) -> None:
        self._heard_from_peer = True
        super().data_received(data)

    def send_keepalive_ping(self) -> None:
        self._heard_from_peer = False
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        # A pong queues behind any audio that we have not read yet, and that audio is life enough.
        if (self._heard_from_peer or self.read_paused) and self.ping_timeout:
            self._heard_from_peer = False
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
            return
        super().keepalive_timeout()
        self.transport.abort()

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        # Closing waits for unsent data, which a peer that has stopped reading never takes.
        if self in self.connections:
            self.loop.call_later(_LINGER_S, self.transport.abort)
