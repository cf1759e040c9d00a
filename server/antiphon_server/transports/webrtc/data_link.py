"""A call's data channel, in the place of a WebSocket."""

import asyncio
import contextlib
from collections import deque

import orjson
from aiortc import RTCDataChannel

from antiphon_engine.contract.ids import new_id
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_READ_AHEAD_BYTES
from antiphon_server.transports.common.link import LinkClosed
from antiphon_server.transports.realtime.render import render_refusal

_HIGH_WATER_BYTES = 1 << 16
# What holding a message costs beside its text, so that empty ones are bounded too.
_MESSAGE_OVERHEAD_BYTES = 64
_CLOSE_DEADLINE_S = 1


class DataLink:
    """A call's data channel, as a `Link`.

    It exists before the caller opens the channel, so that no early event is lost.
    """

    def __init__(self) -> None:
        self.closed: asyncio.Future[bool] = asyncio.Future()
        self._channel: RTCDataChannel | None = None
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    def adopt(self, channel: RTCDataChannel) -> None:
        """Take a channel that the caller has opened.

        The first channel carries the events. OpenAI's clients call it `oai-events`.
        """
        if self._channel:
            channel.close()
            return
        self._channel = channel
        channel.bufferedAmountLowThreshold = _HIGH_WATER_BYTES
        channel.on("message", self._on_message)
        channel.on("bufferedamountlow", self._writable.set)
        channel.on("close", self._on_close)
        self._writable.set()

    @property
    def is_open(self) -> bool:
        return self._channel is not None and self._channel.readyState == "open"

    @property
    def has_waiting(self) -> bool:
        return bool(self._unread)

    async def receive(self) -> str | bytes:
        while not self._unread:
            if self.closed.done():
                raise LinkClosed(on_purpose=True)
            self._readable.clear()
            await self._readable.wait()
        message = self._unread.popleft()
        self._unread_bytes -= len(message) + _MESSAGE_OVERHEAD_BYTES
        return message

    async def send(self, text: str) -> None:
        await self._writable.wait()
        if not (self._channel and self.is_open):
            raise LinkClosed(on_purpose=True)
        try:
            self._channel.send(text)
        except ValueError:
            with contextlib.suppress(ValueError):
                self._channel.send(_too_large(text))
        if self._channel.bufferedAmount > _HIGH_WATER_BYTES:
            self._writable.clear()

    async def aclose(self) -> None:
        """Close the channel. The caller confirms a close once it has all that was sent before."""
        if self._channel and not self.closed.done():
            self._channel.close()
            await asyncio.wait([self.closed], timeout=_CLOSE_DEADLINE_S)

    def _on_message(self, message: str | bytes) -> None:
        if not (self._channel and self.is_open):
            return
        self._unread.append(message)
        self._unread_bytes += len(message) + _MESSAGE_OVERHEAD_BYTES
        self._readable.set()
        # aiortc has no way to make the sender wait.
        if self._unread_bytes > MAX_READ_AHEAD_BYTES:
            self._channel.close()

    def _on_close(self) -> None:
        self.closed.set_result(True)
        self._readable.set()
        self._writable.set()


def _too_large(text: str) -> str:
    kind = orjson.loads(text)["type"]
    message = f"A '{kind}' event was too large for the data channel. A sideband socket gets it."
    event = render_refusal(Refused("event_too_large", message)) | {"event_id": new_id("event")}
    return orjson.dumps(event).decode()
