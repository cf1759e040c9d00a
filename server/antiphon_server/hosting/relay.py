"""Joins a caller's WebSocket to a server's port, and copies the bytes both ways.

The server runs its ordinary route, with its own keys, limits and pings, and TCP carries the
back-pressure. Until a session has begun, the same caller can be joined to another server: the relay
repeats the handshake and the caller's first bytes there, and keeps the second answer to itself.
"""

import asyncio
import contextlib
import logging
from typing import Self

import orjson
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.protocol import Side

from antiphon_engine.contract.ids import new_id
from antiphon_server.hosting.frames import FirstMessageParser, is_try_again_later, take_whole_frames
from antiphon_server.hosting.owners import SessionOwner, owner_of_call, owner_to_resume, route_of

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 18
_HANDSHAKE_DEADLINE_S = 10
_LINGER_S = 10


class NotTaken(Exception):
    """The server did not take the caller, who has been told nothing of it."""


class Relay:
    """Copies a caller's socket to and from another process's port.

    Takes the socket from uvicorn at once, and closes it at the end of `async with`.
    """

    def __init__(
        self,
        protocol: WebSocketsSansIOProtocol,
        unread_s: float,
        opening: FirstMessageParser | None = None,
    ) -> None:
        self._scope = protocol.scope
        # Uvicorn's own answer to the handshake, for as long as the caller has had none.
        self._acceptance = None if protocol.handshake_complete else protocol.response
        self._reader, self._writer = _take_socket(protocol)
        self._unread_s = unread_s
        self._opening = opening or FirstMessageParser(Side.SERVER)
        self._told_to_close = False
        self.call_owner = owner_of_call(self._scope["path"], self._scope["query_string"])
        """Set if the socket joins a call, which only that process can serve."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close(CloseCode.INTERNAL_ERROR, "The process that held this session has stopped.")
        # To close with data unread could discard our last words, so the caller closes first.
        with contextlib.closing(self._writer), contextlib.suppress(OSError):
            asyncio.get_running_loop().call_later(_LINGER_S, self._writer.transport.abort)
            if not self._writer.is_closing() and self._writer.can_write_eof():
                self._writer.write_eof()
                while await self._reader.read(_READ_BYTES):
                    pass

    async def join(
        self,
        address: tuple[str, int],
        owner: SessionOwner | None = None,
        *,
        may_refuse: bool = False,
    ) -> SessionOwner | None:
        """Relay until either side ends, or return the owner of a session that the caller resumes.

        Raises `NotTaken` if the server cannot be reached, or with `may_refuse`, if it has no room.
        """
        reader, writer, answer = await self._dial(address, owner)
        with contextlib.closing(writer):
            if not answer.startswith(b"HTTP/1.1 101 "):
                if self._acceptance is None:
                    raise NotTaken
                await self._pass_denial(answer, reader)
                return None
            if self._acceptance:
                self._acceptance = None
                _write(self._writer, answer)
            _write(writer, bytes(self._opening.received or b""))
            sending = asyncio.create_task(self._to_server(writer))
            receiving = asyncio.create_task(self._to_caller(reader, may_refuse))
            try:
                await asyncio.wait((sending, receiving), return_when=asyncio.FIRST_COMPLETED)
                if sending.done() and (resumed := sending.result()):
                    # Hanging up ends any session that the caller's URL has opened here.
                    _write(writer, _close_frame(CloseCode.NORMAL_CLOSURE).serialize(mask=True))
                    return None if self._told_to_close else resumed
                if not receiving.done():
                    await asyncio.wait([receiving], timeout=_LINGER_S)
                if receiving.done() and not receiving.result():
                    raise NotTaken
                return None
            finally:
                # A server that is not reading would otherwise not learn that its caller has gone.
                if writer.transport.get_write_buffer_size():
                    writer.transport.abort()
                sending.cancel()
                receiving.cancel()
                await asyncio.wait((sending, receiving))

    def turn_away(self, code: str, message: str) -> None:
        """Tell a caller whom no server has taken to try again, as a server would."""
        error = {"type": "server_error", "code": code, "message": message}
        event = {"type": "error", "event_id": new_id("event"), "error": error}
        refusal = Frame(Opcode.TEXT, orjson.dumps(event)).serialize(mask=False)
        self._close(CloseCode.TRY_AGAIN_LATER, message, refusal)

    async def _dial(
        self, address: tuple[str, int], owner: SessionOwner | None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, bytes]:
        query = self._scope["query_string"] + (owner.query if owner else b"")
        lines = [b"GET %b?%b HTTP/1.1" % (route_of(self._scope["path"]).encode(), query)]
        lines += [b"%b: %b" % header for header in self._scope["headers"]]
        try:
            with contextlib.ExitStack() as on_failure:
                async with asyncio.timeout(_HANDSHAKE_DEADLINE_S):
                    reader, writer = await asyncio.open_connection(*address)
                    on_failure.callback(writer.close)
                    writer.write(b"\r\n".join(lines) + b"\r\n\r\n")
                    answer = await reader.readuntil(b"\r\n\r\n")
                on_failure.pop_all()
        except (OSError, EOFError) as error:
            log.warning("Cannot reach the server at %s port %d: %r", *address, error)
            raise NotTaken from None
        return reader, writer, answer

    async def _pass_denial(self, answer: bytes, server: asyncio.StreamReader) -> None:
        self._told_to_close = True
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_HANDSHAKE_DEADLINE_S):
                _write(self._writer, answer + await server.read())

    async def _to_server(self, server: asyncio.StreamWriter) -> SessionOwner | None:
        with contextlib.suppress(OSError):
            while (data := await self._reader.read(_READ_BYTES)) and not server.is_closing():
                if (owner := owner_to_resume(self._opening.feed(data))) and not self.call_owner:
                    return owner
                server.write(data)
                await server.drain()
        if not server.is_closing():
            server.write_eof()
        return None

    async def _to_caller(self, server: asyncio.StreamReader, may_refuse: bool) -> bool:
        """Copy the server's side to the caller.

        False if the server refused. Only whole frames go, so that another's can follow them.
        """
        pending, opening = bytearray(), FirstMessageParser(Side.CLIENT)
        with contextlib.suppress(OSError):
            while (data := await server.read(_READ_BYTES)) and not self._writer.is_closing():
                pending += data
                frames, has_close = take_whole_frames(pending)
                error = opening.feed(frames).get("error", {}) if may_refuse else {}
                # A telephone's socket has no errors, and is refused by its closing alone.
                is_refusal = error.get("type") == "server_error" or is_try_again_later(opening)
                if is_refusal and self._opening.received is not None:
                    return False
                self._told_to_close |= has_close
                self._writer.write(frames)
                if self._writer.transport.get_write_buffer_size():
                    await self._wait_for_caller()
        return True

    async def _wait_for_caller(self) -> None:
        """Wait for room in the caller's socket, with a deadline.

        The server's own deadline comes first, but its close cannot pass a full socket.
        """
        try:
            async with asyncio.timeout(self._unread_s + _LINGER_S):
                await self._writer.drain()
        except TimeoutError:
            self._writer.transport.abort()
            raise

    def _close(self, code: CloseCode, reason: str, last_words: bytes = b"") -> None:
        if self._told_to_close:
            return
        self._told_to_close = True
        if self._acceptance:
            if "realtime" in self._scope["subprotocols"]:
                self._acceptance.headers["Sec-WebSocket-Protocol"] = "realtime"
            _write(self._writer, self._acceptance.serialize())
        _write(self._writer, last_words + _close_frame(code, reason).serialize(mask=False))


def _write(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Write to a socket, if it is open. Uvloop raises for a socket that has closed."""
    if not writer.is_closing():
        writer.write(data)


def _close_frame(code: CloseCode, reason: str = "") -> Frame:
    return Frame(Opcode.CLOSE, Close(code, reason).serialize())


class _ClosedTransport(asyncio.Transport):
    def is_closing(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


def _take_socket(
    protocol: WebSocketsSansIOProtocol,
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Take the caller's socket away from uvicorn.

    Uvicorn and its application see a caller who has hung up.
    """
    transport, was_full = protocol.transport, not protocol.writable.is_set()
    protocol.transport = _ClosedTransport()
    protocol.queue.put_nowait({"type": "websocket.disconnect", "code": CloseCode.NORMAL_CLOSURE})
    protocol.conn.close_rcvd = Close(CloseCode.NORMAL_CLOSURE, "")
    protocol.connection_lost(None)
    reader = asyncio.StreamReader()
    streams = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(streams)
    streams.connection_made(transport)
    if was_full:
        streams.pause_writing()
    return reader, asyncio.StreamWriter(transport, streams, reader, protocol.loop)
