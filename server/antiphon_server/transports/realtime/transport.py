"""A session's Realtime end: one socket at a time, and what a returning caller needs."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from functools import partial

import orjson

from antiphon_engine.contract.engine import Failed
from antiphon_engine.contract.ids import new_id
from antiphon_server.records import notes
from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.session.commands import Abandon, AppendAudio, Greet
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded, SessionEvent
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.keys import DEFAULT_KEY_NAME
from antiphon_server.transports.common import link as codes
from antiphon_server.transports.common.link import CloseFrame, Link, LinkClosed
from antiphon_server.transports.common.outbox import (
    HIGH_WATER_BYTES,
    REPLY_HIGH_WATER_BYTES,
    Outbox,
)
from antiphon_server.transports.common.parsing import Json, audio_of, parse_object, validate
from antiphon_server.transports.realtime.agent_choice import updated_settings
from antiphon_server.transports.realtime.client_events import EventAck, SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.item_input import to_video_frames
from antiphon_server.transports.realtime.render import EXTENSION_EVENTS, render, render_refusal
from antiphon_server.transports.realtime.resume_token import ResumeToken
from antiphon_server.transports.realtime.session_object import render_session
from antiphon_server.transports.realtime.to_commands import APPEND, to_command

_READER_SLICE_S = 0.001
# For what a client sent just before its connection dropped, which may be `session.close`.
_LAST_EVENTS_S = 0.5
# How long an agent's greeting waits for a first event, which may set the audio's format.
_FIRST_EVENT_S = 0.5

Released = asyncio.Future[CloseFrame | SessionResume]
"""Says how to close a link, or that its client really wants another session back."""


@dataclass(eq=False, slots=True)
class _Connection:
    link: Link
    greeting: list[str]
    released: Released
    reader: asyncio.Task[None] | None = None
    writer: asyncio.Task[None] | None = None
    watcher: asyncio.Task[None] | None = None
    receiving: bool = True


class RealtimeTransport:
    def __init__(
        self,
        service: Service,
        settings: SessionSettings,
        dialect: Dialect,
        key_name: str = DEFAULT_KEY_NAME,
        *,
        joining: Runner | None = None,
        has_key: bool = False,
    ) -> None:
        """Opens a session, which needs `connect` before the next wait. Raises `Refused`.

        With `joining`, the client is a guest in that session, which goes on when it leaves.
        `has_key` is false of a client secret's holder, who may not fill in an agent's variables.
        """
        self._is_guest = joining is not None
        self._runner = joining or service.open_session(settings, key_name)
        self._runner.attach(self)
        key_name = service.key_name_of(self._runner)
        self._updated = partial(updated_settings, service, key_name, has_key=has_key)
        self._owes_greeting = bool(settings.agent) and not self._is_guest
        self._metrics = service.metrics
        self._timeouts = service.config.timeouts
        self._dialect = dialect
        self._outbox = Outbox(journaled=dialect.extensions)
        self._resume_token = ResumeToken()
        self._connection: _Connection | None = None
        self._now_s = asyncio.get_running_loop().time
        self._last_input_at_s = self._disconnected_at_s = self._now_s()
        self._events_received = self._audio_bytes_received = 0
        self._running = False
        self._last_close: CloseFrame | None = None
        self._wake = asyncio.Event()
        self._one_reader = asyncio.Lock()
        self._readers: set[asyncio.Task[None]] = set()
        self.send({"type": "session.created", **self._introduction(self._runner.settings)})

    @property
    def quiet_since_s(self) -> float | None:
        return self._last_input_at_s if self._connection and self._connection.receiving else None

    def connect(self, link: Link, greeting: list[str] | None = None) -> Released:
        self._connection = _Connection(link, greeting or [], asyncio.Future())
        self._connection.released.add_done_callback(self._on_released)
        self._last_input_at_s = self._now_s()
        self._wake.set()
        return self._connection.released

    def resume(self, link: Link, request: SessionResume) -> Released:
        """Like `connect`, for a client that comes back. Raises `Refused`."""
        self._resume_token.check(request, connected=self._connection is not None)
        seq = request.last_received_server_event_seq
        if not self._outbox.can_replay_after(seq):
            message = f"The events after {seq} are no longer kept, or were never sent."
            raise Refused("session_resync_required", message, "last_received_server_event_seq")
        self._release(CloseFrame(codes.CLOSE_REPLACED, "The session resumed on another socket."))
        self._outbox.rewind(seq)
        self._resume_token.rotate(request)
        self._metrics.resumes.inc()
        self._runner.note(notes.ConnectionResumed())
        resumed = {
            "type": "session.resumed",
            "event_id": new_id("event"),
            "session_id": self._runner.id,
            "client_events_received": self._events_received,
            "input_audio_bytes_received": self._audio_bytes_received,
            **self._introduction(self._runner.settings),
        }
        return self.connect(
            link, [orjson.dumps(e).decode() for e in self._dialect.outbound(resumed)]
        )

    async def run(self) -> None:
        self._running = True
        async with asyncio.TaskGroup() as tasks:
            try:
                greeting = [tasks.create_task(self._greet_unasked())] if self._owes_greeting else []
                await self._keep_connected(tasks)
                for task in (*self._readers, *greeting):
                    task.cancel()
                if self._connection and self._connection.writer:
                    await self._outbox.wait_for_room(0)
            finally:
                self._running = False
                if self._last_close:
                    self._release(self._last_close)

    def on_event(self, event: SessionEvent) -> None:
        if isinstance(event, SessionEnded):
            self._last_close = CloseFrame.after(event)
            self._wake.set()
            if not self._running:
                self._release(self._last_close)
        elif self._dialect.extensions or not isinstance(event, EXTENSION_EVENTS):
            for rendered in render(event):
                self.send(rendered)

    async def wait_for_room(self, *, for_reply: bool) -> None:
        if self._outbox.unsent_bytes > REPLY_HIGH_WATER_BYTES and not self._last_close:
            mark_bytes = REPLY_HIGH_WATER_BYTES if for_reply else HIGH_WATER_BYTES
            await self._outbox.wait_for_room(mark_bytes)

    async def _keep_connected(self, tasks: asyncio.TaskGroup) -> None:
        while self._last_close is None:
            self._wake.clear()
            if (connection := self._connection) and connection.reader is None:
                connection.reader = tasks.create_task(self._read(connection))
                connection.writer = tasks.create_task(self._write(connection))
                connection.watcher = tasks.create_task(self._watch(connection))
                self._readers.add(connection.reader)
                connection.reader.add_done_callback(self._readers.discard)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._enforce_deadline()):
                    await self._wake.wait()

    def _enforce_deadline(self) -> float | None:
        """Drop a client that reads nothing, or that has not come back.

        Returns when to look again.
        """
        now_s, unread_s = self._now_s(), self._timeouts.unread_s
        if connection := self._connection:
            since_s = self._outbox.sending_since_s
            if now_s < (due_s := (now_s if since_s is None else since_s) + unread_s):
                return due_s
            reason = f"The client read nothing for {unread_s:g} s."
            self._lose(connection, CloseFrame(codes.CLOSE_POLICY, reason))
        elif now_s < (due_s := self._disconnected_at_s + self._timeouts.resume_grace_s):
            return due_s
        else:
            self._runner.end(SessionEnded("caller_left", "The client did not resume in time."))
        return None

    def _on_released(self, released: Released) -> None:
        if released.cancelled() and self._connection and self._connection.released is released:
            self._lose(self._connection, CloseFrame())

    def _release(self, outcome: CloseFrame | SessionResume) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self._disconnected_at_s = self._now_s()
        self._wake.set()
        for task in filter(None, (connection.writer, connection.watcher)):
            task.cancel()
        # An event is taken whole or not at all, so a reader that is amid one finishes it.
        if connection.reader and connection.receiving:
            connection.reader.cancel()
        if not connection.released.done():
            connection.released.set_result(outcome)

    def _lose(self, connection: _Connection, close: CloseFrame, on_purpose: bool = False) -> None:
        if connection is self._connection:
            self._release(close)
            if self._is_guest:
                self._last_close = close
                self._outbox.discard()
            elif on_purpose or not self._dialect.extensions:
                self._runner.end(SessionEnded("caller_left", close.reason))
            else:
                self._runner.note(notes.ConnectionLost(close.reason))

    async def _write(self, connection: _Connection) -> None:
        with contextlib.suppress(LinkClosed):
            await self._outbox.write_to(connection.link, connection.greeting)

    async def _watch(self, connection: _Connection) -> None:
        """Let go of a connection when its socket closes.

        The reader would find the close only behind all the audio that waits for the engine.
        """
        on_purpose = await asyncio.shield(connection.link.closed)
        if self._is_guest or not on_purpose:
            await asyncio.sleep(_LAST_EVENTS_S)
        self._lose(connection, CloseFrame(), on_purpose)

    async def _read(self, connection: _Connection) -> None:
        async with self._one_reader:
            try:
                await self._take_messages(connection)
                # A client that resumes is told that this audio has arrived.
                await self._runner.catch_up()
            except Exception:
                self._runner.end_on_bug()

    async def _take_messages(self, connection: _Connection) -> None:
        busy_s = 0.0
        while connection is self._connection:
            # Queued messages come without a wait, so other sessions need to be given a turn.
            if busy_s > _READER_SLICE_S:
                busy_s = 0.0
                await asyncio.sleep(0)
            if self._outbox.unsent_bytes > HIGH_WATER_BYTES:
                await self._outbox.wait_for_room(HIGH_WATER_BYTES)
            if connection is not self._connection:
                return
            connection.receiving = True
            parsed: Json | Refused
            try:
                message = await connection.link.receive()
                began_s = time.perf_counter()
                # Parsing can wait, so it comes before the event counts as received.
                parsed = await parse_object(message)
            except Refused as refusal:
                parsed = refusal
            except LinkClosed as closed:
                connection.receiving = False
                self._lose(connection, CloseFrame(), closed.on_purpose)
                return
            connection.receiving = False
            more_follows = connection.link.has_waiting
            await self._on_message(parsed, more_follows)
            self._last_input_at_s = self._now_s()
            busy_s = busy_s + time.perf_counter() - began_s if more_follows else 0.0

    async def _on_message(self, parsed: Json | Refused, more_follows: bool) -> None:
        self._resume_token.confirm()
        self._events_received += 1
        event = {} if isinstance(parsed, Refused) else parsed
        try:
            if isinstance(parsed, Refused):
                raise parsed
            if event.get("type") != APPEND:
                await self._runner.catch_up()
            for translated in self._dialect.inbound(event):
                if self._owes_greeting and translated.get("type") != "session.update":
                    await self._greet()
                if translated.get("type") == APPEND:
                    await self._append(translated, more_follows)
                else:
                    await self._obey(translated)
        except Refused as refusal:
            await self._runner.catch_up()
            self._metrics.refused_events.labels(refusal.code).inc()
            self._runner.note(notes.EventRefused(refusal.code, refusal.message))
            self.send(render_refusal(refusal, event.get("event_id")))

    async def _greet_unasked(self) -> None:
        await asyncio.sleep(_FIRST_EVENT_S)
        await self._greet()

    async def _greet(self) -> None:
        self._owes_greeting = False
        await self._runner.submit(Greet())

    async def _append(self, event: Json, more_follows: bool) -> None:
        audio = audio_of(event)
        self._audio_bytes_received += len(audio)
        refusal = None
        if frames := event.get("video_frames"):
            try:
                await self._runner.submit(to_video_frames(frames))
            except Refused as bad_frames:
                refusal = bad_frames  # They must not cost the audio.
        await self._runner.submit(AppendAudio(audio), more_follows=more_follows)
        if refusal:
            raise refusal

    async def _obey(self, event: Json) -> None:
        runner = self._runner
        match event.get("type"):
            case "session.event_ack":
                self._outbox.acknowledge(validate(EventAck, event).server_event_seq)
            case "session.heartbeat":
                self.send({"type": "session.heartbeat_ack", "session_id": runner.id})
            case "session.close":
                failure = Failed("session_closed", "The client closed the session.")
                await runner.submit(Abandon(failure))
                closed = {"session_id": runner.id, "reason": "client_closed"}
                self.send({"type": "session.closed", **closed})
                runner.end(SessionEnded("closed"))
            case "session.resume" if self._events_received == 1:
                self._release(validate(SessionResume, event))
                runner.end(SessionEnded("caller_left", "The client resumed another session."))
            case "session.resume":
                message = "'session.resume' must be the first event on a new socket."
                raise Refused("invalid_session_resume", message, "type")
            case kind:
                extensions = self._dialect.extensions
                await runner.submit(to_command(event, runner.settings, extensions, self._updated))
                if kind == "session.update" and runner.settings.agent:
                    await self._greet()

    def send(self, event: Json) -> None:
        for translated in self._dialect.outbound(event):
            self._outbox.put(translated)

    def _introduction(self, settings: SessionSettings) -> Json:
        """The session, and the token for a client that may resume it."""
        introduction: Json = {"session": render_session(self._runner.id, settings)}
        if self._dialect.extensions:
            introduction["resume_token"] = self._resume_token.value
        return introduction


async def resume(
    service: Service, link: Link, request: SessionResume, key_name: str = DEFAULT_KEY_NAME
) -> CloseFrame:
    """Give a session its caller back, and return how to close the link. Raises `Refused`."""
    outcome: CloseFrame | SessionResume = request
    while isinstance(outcome, SessionResume):
        outcome = await find_transport(service, outcome.session_id, key_name).resume(link, outcome)
    return outcome


def find_transport(service: Service, session_id: str, key_name: str) -> RealtimeTransport:
    runner = service.find_session(session_id, key_name)
    for transport in runner.transports if runner else ():
        if isinstance(transport, RealtimeTransport):
            return transport
    message = "There is no such session: it has ended, or its grace period is over."
    raise Refused("session_resume_expired", message, "session_id")
