"""Joins a caller who resumes on one worker to the session that another process holds.

The session's name comes in the first event, after the handshake, when it is too late to move the
socket. A tunnel is a stream of frames, and a channel on which the caller's going can overtake them.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator
from enum import IntEnum

import orjson

from antiphon_server.hosting.workers.channel import Channel, Kind
from antiphon_server.runtime.service import Service, Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.link import (
    CLOSE_POLICY,
    Farewell,
    Link,
    LinkClosed,
    was_hung_up,
)

_HEADER = struct.Struct("<B?I")
_BROKEN = (asyncio.IncompleteReadError, ConnectionError)


class _Frame(IntEnum):
    TEXT = 1
    BINARY = 2
    HUNG_UP = 3
    DROPPED = 4
    FAREWELL = 5
    REFUSED = 6
    UNAVAILABLE = 7


class _Frames:
    """A read or a write that is cancelled loses nothing."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.more_follow = False
        self.abort = writer.transport.abort
        self._reader = reader
        self._writer = writer
        self._header: tuple[int, bool, int] | None = None

    async def read(self) -> tuple[int, bytes]:
        self._header = self._header or _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        kind, self.more_follow, size_bytes = self._header
        payload = await self._reader.readexactly(size_bytes)
        self._header = None
        return kind, payload

    async def write(self, kind: _Frame, payload: bytes = b"", more_follow: bool = False) -> None:
        await self._writer.drain()
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(_HEADER.pack(kind, more_follow, len(payload)) + payload)


@contextlib.asynccontextmanager
async def _opened(end: socket.socket) -> AsyncIterator[_Frames]:
    frames = _Frames(*await asyncio.open_unix_connection(sock=end))
    try:
        yield frames
    finally:
        frames.abort()


class _FarCaller:
    """A `Link`. `gone` ends when the relay does, and says whether the caller hung up."""

    def __init__(self, frames: _Frames, gone: asyncio.Task[bool]) -> None:
        self._frames = frames
        self._gone = gone

    @property
    def has_waiting(self) -> bool:
        return self._frames.more_follow

    async def receive(self) -> str | bytes:
        if not self._gone.done():
            with contextlib.suppress(*_BROKEN):
                kind, payload = await self._frames.read()
                if kind in (_Frame.HUNG_UP, _Frame.DROPPED):
                    raise LinkClosed(on_purpose=kind == _Frame.HUNG_UP)
                return payload.decode() if kind == _Frame.TEXT else payload
        raise LinkClosed(on_purpose=await asyncio.shield(self._gone))

    async def send(self, text: str) -> None:
        try:
            await self._frames.write(_Frame.TEXT, text.encode())
        except ConnectionError:
            raise LinkClosed(on_purpose=False) from None


async def hold(service: Service, end: socket.socket) -> None:
    """The end in the process that has the session."""
    with contextlib.closing(Channel(end)) as channel:
        opening = await channel.receive()
        if not opening or not opening.attached:
            return
        async with _opened(opening.attached) as frames, asyncio.TaskGroup() as tasks:
            gone = tasks.create_task(_wait_gone(channel, frames))
            request = SessionResume.model_validate_json(opening.payload)
            last_word = await _converse(service, _FarCaller(frames, gone), request)
            # The relay has the deadline. To close before it would lose what it has not read.
            with contextlib.suppress(ConnectionError):
                await frames.write(*last_word)


async def _wait_gone(channel: Channel, frames: _Frames) -> bool:
    hung_up = await channel.receive() is not None
    frames.abort()
    return hung_up


async def _converse(service: Service, link: Link, request: SessionResume) -> tuple[_Frame, bytes]:
    try:
        farewell = await service.resume(link, request)
    except Refused as refusal:
        kind = _Frame.UNAVAILABLE if isinstance(refusal, Unavailable) else _Frame.REFUSED
        return kind, orjson.dumps([refusal.code, refusal.message, refusal.param])
    return _Frame.FAREWELL, orjson.dumps([farewell.code, farewell.reason])


class Relay:
    """The end in the process that has the caller."""

    def __init__(self, link: Link, channel: Channel, unread_s: float) -> None:
        self._link = link
        self._channel = channel
        self._unread_s = unread_s
        self._closed: LinkClosed | None = None

    async def run(self, request: SessionResume) -> Farewell:
        """Raises `Refused`."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel.send(Kind.CALLER, request.model_dump_json().encode(), theirs.fileno())
        async with _opened(ours) as frames:
            sending = asyncio.create_task(self._to_session(frames))
            try:
                return await self._to_caller(frames)
            except LinkClosed:
                pass
            finally:
                sending.cancel()
                await asyncio.wait([sending])
            if self._closed.on_purpose if self._closed else await was_hung_up(self._link):
                self._channel.send(Kind.HUNG_UP)
            return Farewell()

    async def _to_session(self, frames: _Frames) -> None:
        with contextlib.suppress(ConnectionError):
            try:
                while True:
                    message = await self._link.receive()
                    if isinstance(message, str):
                        await frames.write(_Frame.TEXT, message.encode(), self._link.has_waiting)
                    else:
                        await frames.write(_Frame.BINARY, message, self._link.has_waiting)
            except LinkClosed as closed:
                self._closed = closed
                await frames.write(_Frame.HUNG_UP if closed.on_purpose else _Frame.DROPPED)

    async def _to_caller(self, frames: _Frames) -> Farewell:
        while True:
            try:
                kind, payload = await frames.read()
            except _BROKEN:
                raise Unavailable("engine_unavailable", "The session's worker is down.") from None
            if kind == _Frame.FAREWELL:
                return Farewell(*orjson.loads(payload))
            if kind != _Frame.TEXT:
                refusal = Unavailable if kind == _Frame.UNAVAILABLE else Refused
                raise refusal(*orjson.loads(payload))
            try:
                async with asyncio.timeout(self._unread_s):
                    await self._link.send(payload.decode())
            except TimeoutError:
                return Farewell(CLOSE_POLICY, f"The client read nothing for {self._unread_s:g} s.")
