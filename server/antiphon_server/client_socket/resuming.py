"""One session's events in both directions, each exactly once, over as many sockets as it takes.

The server counts the messages that it takes, and numbers those that it sends. A message is kept
here until the answer to a later heartbeat shows that it arrived. After a drop, each side sends
again what the other's count lacks.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

import orjson
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from antiphon_server.client_socket.endpoint import (
    GREETING_DEADLINE_S,
    Endpoint,
    Event,
    close_error,
    parse_event,
    read_greeting,
)
from antiphon_server.client_socket.errors import ClientError, error_in
from antiphon_server.session.limits import MIB

MAX_UNCONFIRMED_BYTES = MIB
MAX_UNREAD_BYTES = 64 * MIB
UNREAD_DEADLINE_S = 30.0
_CONFIRM_EVERY_BYTES = MAX_UNCONFIRMED_BYTES // 4
_CLOSE_DEADLINE_S = 5
_MAX_FRUITLESS_RESUMES = 5
# Normal, going away, message too big, shutting down, try later, and resumed elsewhere.
_FINAL_CLOSE_CODES = (1000, 1001, 1009, 1012, 1013, 4000)
_HEARTBEAT = b'{"type":"session.heartbeat"}'


class _Heartbeat(NamedTuple):
    covers_messages: int
    is_callers: bool


class ResumingSocket:
    def __init__(self, endpoint: Endpoint, socket: ClientConnection, created: Event) -> None:
        self.created = created
        self._endpoint = endpoint
        self._socket = socket
        self._token: str = created["resume_token"]
        self._last_seq: int = created["server_event_seq"]
        self._unsent: deque[bytes] = deque()
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed_messages = 0
        self._kept_bytes = self._bytes_since_heartbeat = self._bytes_since_ack = 0
        self._heartbeats: deque[_Heartbeat] = deque()
        self._unread: deque[tuple[Event, int]] = deque()
        self._unread_bytes = 0
        self._has_unsent = asyncio.Event()
        self._has_unread = asyncio.Event()
        self._has_room = asyncio.Event()
        self._fruitless_resumes = 0
        self._stay_away_s = 0.0
        self._ended: ClientError | None = None

    async def send(self, event: Mapping[str, Any]) -> None:
        message = orjson.dumps(dict(event))
        await self._until(self._has_room, lambda: self._kept_bytes < MAX_UNCONFIRMED_BYTES)
        if self._ended:
            raise self._ended
        self._queue(message)
        if event.get("type") == "session.heartbeat":
            self._note_heartbeat(is_callers=True)
        elif self._bytes_since_heartbeat >= _CONFIRM_EVERY_BYTES:
            self._ask_for_confirmation()

    async def receive(self) -> Event:
        """Events that came before the session ended are delivered before its error."""
        await self._until(self._has_unread, lambda: bool(self._unread))
        if self._ended and not self._unread:
            raise self._ended
        event, size = self._unread.popleft()
        self._unread_bytes -= size
        self._has_room.set()
        return event

    def drop(self, stay_away_s: float = 0) -> None:
        """Cut the connection as a failing network would, with no close frame."""
        self._stay_away_s = stay_away_s
        self._socket.transport.abort()

    async def run(self, resume_timeout_s: float) -> None:
        try:
            while True:
                closed = await self._carry()
                if not resume_timeout_s or (closed.rcvd and closed.rcvd.code in _FINAL_CLOSE_CODES):
                    raise close_error(closed)
                await self._resume(close_error(closed), resume_timeout_s)
        except ClientError as error:
            self._end(error)

    async def flush(self) -> None:
        """Give what has been sent a moment to arrive."""
        self._ask_for_confirmation()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_DEADLINE_S):
                await self._until(self._has_room, lambda: not self._heartbeats)

    async def hang_up(self) -> None:
        self._end(ClientError("client_closed", "The session has been closed."))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_DEADLINE_S):
                    await self._socket.close()
        finally:
            self._socket.transport.abort()

    def _end(self, error: ClientError) -> None:
        self._ended = self._ended or error
        self._has_room.set()
        self._has_unread.set()

    async def _until(self, signal: asyncio.Event, ready: Callable[[], bool]) -> None:
        while not (ready() or self._ended):
            signal.clear()
            await signal.wait()

    def _queue(self, message: bytes) -> None:
        self._unsent.append(message)
        self._kept_bytes += len(message)
        self._bytes_since_heartbeat += len(message)
        self._has_unsent.set()

    def _ask_for_confirmation(self) -> None:
        self._queue(_HEARTBEAT)
        self._note_heartbeat(is_callers=False)

    def _note_heartbeat(self, *, is_callers: bool) -> None:
        queued = self._confirmed_messages + len(self._unconfirmed) + len(self._unsent)
        self._heartbeats.append(_Heartbeat(queued, is_callers))
        self._bytes_since_heartbeat = 0

    def _confirm(self, messages: int) -> None:
        while self._unconfirmed and self._confirmed_messages < messages:
            self._kept_bytes -= len(self._unconfirmed.popleft())
            self._confirmed_messages += 1
        self._has_room.set()

    async def _carry(self) -> ConnectionClosed:
        writer = asyncio.create_task(self._write())
        try:
            while True:
                self._take(await self._socket.recv(decode=False))
                if self._unread_bytes > MAX_UNREAD_BYTES:
                    await self._wait_for_reader()
        except ConnectionClosed as closed:
            return closed
        finally:
            writer.cancel()
            await asyncio.wait([writer])

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                while self._unsent:
                    self._unconfirmed.append(self._unsent.popleft())
                    await self._socket.send(self._unconfirmed[-1], text=True)
                self._has_unsent.clear()
                await self._has_unsent.wait()

    def _take(self, message: bytes) -> None:
        event = parse_event(message)
        self._last_seq += 1
        if (seq := event.get("server_event_seq")) != self._last_seq:
            raise ClientError("protocol_error", f"Event {seq} came in place of {self._last_seq}.")
        self._fruitless_resumes = 0
        self._bytes_since_ack += len(message)
        if self._bytes_since_ack >= _CONFIRM_EVERY_BYTES:
            self._bytes_since_ack = 0
            ack = {"type": "session.event_ack", "server_event_seq": self._last_seq}
            self._queue(orjson.dumps(ack))
            if not self._heartbeats:
                self._ask_for_confirmation()
        if event["type"] == "session.heartbeat_ack" and self._heartbeats:
            heartbeat = self._heartbeats.popleft()
            self._confirm(heartbeat.covers_messages)
            if not heartbeat.is_callers:
                return
        self._deliver(event, len(message))

    def _deliver(self, event: Event, size: int) -> None:
        self._unread.append((event, size))
        self._unread_bytes += size
        self._has_unread.set()

    async def _wait_for_reader(self) -> None:
        try:
            async with asyncio.timeout(UNREAD_DEADLINE_S):
                await self._until(self._has_room, lambda: self._unread_bytes <= MAX_UNREAD_BYTES)
        except TimeoutError:
            message = (
                f"{MAX_UNREAD_BYTES / MIB:g} MiB of events lay unread for {UNREAD_DEADLINE_S:g} s. "
                "Read events while you send."
            )
            raise ClientError("events_unread", message) from None

    async def _resume(self, lost: ClientError, timeout_s: float) -> None:
        cause = "It dropped each time."
        pause_s, self._stay_away_s = self._stay_away_s, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause_s + timeout_s):
                while self._fruitless_resumes < _MAX_FRUITLESS_RESUMES:
                    await asyncio.sleep(pause_s)
                    pause_s = min(2, 0.1 + 2 * pause_s)
                    cause = "The server did not answer."
                    try:
                        return await self._reattach()
                    except ConnectionClosed:
                        continue
                    except ClientError as error:
                        cause = error.message
                        if error.code != "connection_failed":
                            break
        raise ClientError(lost.code, f"{lost.message} The session could not be resumed. {cause}")

    async def _reattach(self) -> None:
        self._socket = await self._endpoint.open(extensions="1", resume="1")
        request = {
            "type": "session.resume",
            "session_id": self.created["session"]["id"],
            "resume_token": self._token,
            "last_received_server_event_seq": self._last_seq,
        }
        await self._socket.send(orjson.dumps(request), text=True)
        resumed = await read_greeting(self._socket, "session.resumed")
        self._token = resumed.pop("resume_token")
        received = resumed["client_events_received"]
        # A proxy that cuts the socket at one message would otherwise be offered it for ever.
        stuck = bool(self._unconfirmed) and received == self._confirmed_messages
        self._fruitless_resumes = self._fruitless_resumes + 1 if stuck else 0
        self._confirm(received)
        self._unsent.extendleft(reversed(self._unconfirmed))
        self._unconfirmed.clear()
        self._deliver(resumed, len(orjson.dumps(resumed)))


@contextlib.asynccontextmanager
async def open_socket(
    endpoint: Endpoint, *, transcription: bool, resume_timeout_s: float
) -> AsyncIterator[ResumingSocket]:
    intent = {"intent": "transcription"} if transcription else {}
    connection = await endpoint.open(extensions="1", **intent)
    socket = ResumingSocket(endpoint, connection, await _read_created(connection))
    # Not a task group, which would wrap the caller's own exceptions in a group.
    running = asyncio.create_task(socket.run(resume_timeout_s))
    try:
        yield socket
        await socket.flush()
    finally:
        running.cancel()
        await socket.hang_up()
        await asyncio.wait([running])


async def _read_created(socket: ClientConnection) -> Event:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(socket.transport.abort)
        try:
            async with asyncio.timeout(GREETING_DEADLINE_S):
                created = await read_greeting(socket, "session.created")
        except ConnectionClosed as closed:
            raise close_error(closed) from None
        except TimeoutError:
            raise ClientError("connection_failed", "The server opened no session.") from None
        on_failure.pop_all()
    return created


async def apply_settings(socket: ResumingSocket, settings: Mapping[str, Any] | None) -> Event:
    """Returns all of the session's settings, as the server now has them."""
    if not settings:
        return dict(socket.created["session"])
    await socket.send({"type": "session.update", "session": dict(settings)})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GREETING_DEADLINE_S):
            while (event := await socket.receive())["type"] != "session.updated":
                if event["type"] == "error":
                    raise error_in(event)
            return dict(event["session"])
    raise ClientError("connection_failed", "The server did not answer the session's settings.")
