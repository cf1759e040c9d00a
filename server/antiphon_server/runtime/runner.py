"""The life of one session: one task group, one socket writer, and one connection at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import orjson

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import (
    Engine,
    EngineEvent,
    Failed,
    ReplyAudio,
    ReplyText,
    ToolCall,
)
from antiphon_engine.contract.ids import new_id
from antiphon_server.runtime.engine_calls import EngineCalls
from antiphon_server.runtime.intake import APPEND, Intake
from antiphon_server.runtime.metrics import SessionMeter
from antiphon_server.session import limits
from antiphon_server.session.context import Context
from antiphon_server.session.core import Session
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEvent
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Timeouts
from antiphon_server.setup.logs import session_id_var
from antiphon_server.transports.realtime import link as codes
from antiphon_server.transports.realtime.client_events import EventAck, SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.link import Farewell, Link, LinkClosed, was_hung_up
from antiphon_server.transports.realtime.outbox import Outbox
from antiphon_server.transports.realtime.parsing import Json, parse_object, validate
from antiphon_server.transports.realtime.render import render, render_refusal
from antiphon_server.transports.realtime.resume_token import ResumeToken
from antiphon_server.transports.realtime.session_object import render_session

log = logging.getLogger(__name__)

_TICK_S = 1.0
_LAST_WORDS_S = 5.0
_READER_SLICE_S = 0.005
_RESTARTING = Farewell(codes.CLOSE_RESTARTING, "The server is shutting down.")


@dataclass(eq=False, slots=True)
class _Connection:
    link: Link
    greeting: list[str]
    released: asyncio.Future[Farewell | SessionResume]
    reader: asyncio.Task[None] | None = None
    writer: asyncio.Task[None] | None = None
    receiving: bool = True
    broken: bool = False


@dataclass(slots=True)
class _Activity:
    events_received: int = 0
    last_input_at_s: float = field(default_factory=time.monotonic)
    detached_at_s: float = field(default_factory=time.monotonic)
    draining_since_s: float | None = None


class Runner:
    def __init__(
        self,
        settings: SessionSettings,
        dialect: Dialect,
        *,
        engine: Engine,
        detector: VoiceDetector,
        meter: SessionMeter,
        timeouts: Timeouts,
        id_prefix: str,
        on_ending: Callable[[], None],
    ) -> None:
        self.id = new_id(id_prefix)
        self.farewell: Farewell | None = None
        """Set once the session is ending."""
        self._initial_settings = settings
        self._dialect = dialect
        self._engine = engine
        self._detector = detector
        self._meter = meter
        self._timeouts = timeouts
        self._on_ending = on_ending
        self._outbox = Outbox(journaled=dialect.extensions)
        self._resume_token = ResumeToken()
        self._connection: _Connection | None = None
        self._activity = _Activity()
        self._wake = asyncio.Event()
        self._one_reader = asyncio.Lock()
        self._readers: set[asyncio.Task[None]] = set()
        self._send({"type": "session.created", **self._introduction(settings)})

    def attach(self, link: Link) -> asyncio.Future[Farewell | SessionResume]:
        """Give a new session its connection. The result says how to close that connection,
        or that its client really wants another session back."""
        return self._attach(link, [])

    def resume(
        self, link: Link, request: SessionResume
    ) -> asyncio.Future[Farewell | SessionResume]:
        """Like `attach`, for a client that comes back. Raises `Refused`."""
        self._resume_token.check(request, connected=self._connection is not None)
        seq = request.last_received_server_event_seq
        if not self._outbox.can_replay_after(seq):
            message = f"The events after {seq} are no longer kept, or were never sent."
            raise Refused("session_resync_required", message, "last_received_server_event_seq")
        self._release(Farewell(codes.CLOSE_REPLACED, "The session resumed on another socket."))
        self._outbox.rewind(seq)
        self._resume_token.rotate(request)
        resumed = {
            "type": "session.resumed",
            "event_id": new_id("event"),
            "session_id": self.id,
            "client_events_received": self._activity.events_received,
            "input_audio_bytes_received": self._intake.audio_bytes,
            **self._introduction(self._session.context.settings),
        }
        self._activity.last_input_at_s = time.monotonic()
        return self._attach(
            link, [orjson.dumps(e).decode() for e in self._dialect.outbound(resumed)]
        )

    def drain(self) -> None:
        """End the session once the turns and replies under way have finished."""
        self._activity.draining_since_s = time.monotonic()
        self._wake.set()

    def end(self, farewell: Farewell) -> None:
        if self.farewell is None:
            self.farewell = farewell
            self._on_ending()
        self._wake.set()

    async def run(self) -> None:
        session_id_var.set(self.id)
        log.info("Session opened")
        try:
            async with (
                self._engine.open_session(self._on_engine_event) as engine,
                asyncio.TaskGroup() as tasks,
            ):
                self._build(EngineCalls(engine, tasks, self._on_engine_event))
                await self._supervise(tasks)
        except Exception:
            log.exception("Session failed")
        finally:
            self.end(Farewell(codes.CLOSE_SERVER_ERROR, "Internal error."))
            farewell = self.farewell or Farewell()
            self._release(farewell)
            log.info("Session closed: %d %s", farewell.code, farewell.reason)

    def _build(self, calls: EngineCalls) -> None:
        settings, extensions = self._initial_settings, self._dialect.extensions
        context = Context(self.id, settings, self._engine.info, calls, self._publish, extensions)
        self._calls = calls
        self._session = Session(context)
        self._intake = Intake(self._session, calls, self._outbox, self._detector, self._settle)

    async def _supervise(self, tasks: asyncio.TaskGroup) -> None:
        while self.farewell is None:
            self._wake.clear()
            if (connection := self._connection) and connection.reader is None:
                connection.reader = tasks.create_task(self._read(connection))
                connection.writer = tasks.create_task(self._write(connection))
                self._readers.add(connection.reader)
                connection.reader.add_done_callback(self._readers.discard)
            self._check_deadlines()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._wake.wait()
        for reader in self._readers:
            reader.cancel()
        if self._connection:
            self._session.abandon(Failed("session_closed", "The session ended first."))
        self._calls.stop()
        if self._connection:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_S):
                    await self._outbox.wait_for_room(0)
        self._release(self.farewell)

    def _check_deadlines(self) -> None:
        now_s, activity, timeouts = time.monotonic(), self._activity, self._timeouts
        connection, sending_since_s = self._connection, self._outbox.sending_since_s
        if connection is None:
            if now_s - activity.detached_at_s >= timeouts.resume_grace_s:
                self.end(Farewell(reason="The client did not resume in time."))
        elif sending_since_s and now_s - sending_since_s > timeouts.unread_s:
            reason = f"The client read nothing for {timeouts.unread_s:g} s."
            self._lose(connection, Farewell(codes.CLOSE_POLICY, reason))
        elif not connection.receiving or self._session.replies.busy:
            activity.last_input_at_s = now_s
        elif now_s - activity.last_input_at_s > timeouts.idle_s:
            reason = f"The session was idle for {timeouts.idle_s:g} s, which is the limit."
            self._end_with(Failed("session_expired", reason), Farewell(reason=reason))
        if activity.draining_since_s is not None:
            self._continue_draining(now_s - activity.draining_since_s)

    def _continue_draining(self, elapsed_s: float) -> None:
        self._session.input.accepts_new_turns = False
        if elapsed_s > self._timeouts.drain_s / 2:
            self._session.input.commit_open_turn()
            self._session.replies.advance()
        if self._session.at_rest or elapsed_s > self._timeouts.drain_s:
            self.end(_RESTARTING)

    def _end_with(self, failure: Failed, farewell: Farewell) -> None:
        self._session.abandon(failure)
        self._publish(failure)
        self.end(farewell)

    def _attach(self, link: Link, greeting: list[str]) -> asyncio.Future[Farewell | SessionResume]:
        self._connection = _Connection(link, greeting, asyncio.get_running_loop().create_future())
        self._connection.released.add_done_callback(self._on_released)
        self._wake.set()
        return self._connection.released

    def _on_released(self, released: asyncio.Future[Farewell | SessionResume]) -> None:
        if released.cancelled() and self._connection and self._connection.released is released:
            self._lose(self._connection, Farewell())

    def _release(self, outcome: Farewell | SessionResume) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self._activity.detached_at_s = time.monotonic()
        if connection.writer:
            connection.writer.cancel()
        # An event is taken whole or not at all, so a reader that is amid one finishes it.
        if connection.reader and connection.receiving:
            connection.reader.cancel()
        if not connection.released.done():
            connection.released.set_result(outcome)

    def _lose(self, connection: _Connection, farewell: Farewell, on_purpose: bool = False) -> None:
        if connection is self._connection:
            self._release(farewell)
            if on_purpose or not self._dialect.extensions:
                self.end(farewell)

    async def _write(self, connection: _Connection) -> None:
        try:
            await self._outbox.write_to(connection.link, connection.greeting)
        except LinkClosed:
            # A reader that is waiting for a message finds the close itself.
            if not connection.receiving:
                connection.broken = True
                self._lose(connection, Farewell(), await was_hung_up(connection.link))

    async def _read(self, connection: _Connection) -> None:
        async with self._one_reader:
            await self._take_messages(connection)
            # A client that resumes is told that this audio has arrived.
            await self._intake.catch_up()

    async def _take_messages(self, connection: _Connection) -> None:
        busy_s = 0.0
        while connection is self._connection:
            # Queued messages come without a wait, so other sessions need to be given a turn.
            if busy_s > _READER_SLICE_S:
                busy_s = 0.0
                await asyncio.sleep(0)
            await self._intake.wait_for_room()
            if connection.broken or connection is not self._connection:
                return
            connection.receiving = True
            try:
                message = await connection.link.receive()
            except LinkClosed as closed:
                connection.receiving = False
                self._lose(connection, Farewell(), closed.on_purpose)
                return
            connection.receiving = False
            began_s = time.monotonic()
            try:
                await self._on_message(message)
                if not connection.link.has_waiting:
                    await self._intake.catch_up()
            except Exception:
                log.exception("A client's event raised")
                failure = Failed("internal_error", "The server failed. Its log has the cause.")
                self._end_with(failure, Farewell(codes.CLOSE_SERVER_ERROR, "Internal error."))
            busy_s += time.monotonic() - began_s

    async def _on_message(self, message: str | bytes) -> None:
        self._resume_token.confirm()
        self._activity.events_received += 1
        self._activity.last_input_at_s = time.monotonic()
        event: Json = {}
        try:
            event = parse_object(message)
            if event.get("type") != APPEND:
                await self._intake.catch_up(then_wait=True)
            for translated in self._dialect.inbound(event):
                if not self._handle_connection_event(translated):
                    await self._intake.take(translated)
        except Refused as refusal:
            await self._intake.catch_up()
            self._meter.refused_event(refusal.code)
            self._send(render_refusal(refusal, event.get("event_id")))

    def _handle_connection_event(self, event: Json) -> bool:
        match event.get("type"):
            case "session.event_ack":
                self._outbox.acknowledge(validate(EventAck, event).server_event_seq)
            case "session.heartbeat":
                self._send({"type": "session.heartbeat_ack", "session_id": self.id})
            case "session.close":
                self._session.abandon(Failed("session_closed", "The client closed the session."))
                closed = {"session_id": self.id, "reason": "client_closed"}
                self._send({"type": "session.closed", **closed})
                self.end(Farewell())
            case "session.resume" if self._activity.events_received == 1:
                self._release(validate(SessionResume, event))
                self.end(Farewell(reason="The client resumed another session."))
            case "session.resume":
                message = "'session.resume' must be the first event on a new socket."
                raise Refused("invalid_session_resume", message, "type")
            case _:
                return False
        return True

    async def _on_engine_event(self, event: EngineEvent) -> None:
        if self.farewell:
            return
        self._calls.note(event)
        self._session.context.now_s = time.monotonic()
        self._session.on_engine_event(event)
        self._settle()
        self._intake.progressed.set()
        if isinstance(event, Failed):
            log.warning("The engine reported %s", event.code)
            if event.fatal:
                self.end(Farewell(codes.CLOSE_SERVER_ERROR, event.code))
        if self._outbox.unsent_bytes > limits.REPLY_HIGH_WATER_BYTES:
            is_reply = isinstance(event, ReplyAudio | ReplyText | ToolCall)
            mark = limits.REPLY_HIGH_WATER_BYTES if is_reply else limits.OUTBOX_HIGH_WATER_BYTES
            await self._outbox.wait_for_room(mark)

    def _settle(self) -> None:
        self._session.replies.advance()
        if self._activity.draining_since_s is not None:
            self._wake.set()

    def _publish(self, event: SessionEvent) -> None:
        self._meter.observe(event)
        for rendered in render(event):
            self._send(rendered)

    def _send(self, event: Json) -> None:
        for translated in self._dialect.outbound(event):
            self._outbox.put(translated)

    def _introduction(self, settings: SessionSettings) -> Json:
        """The session, and the token for a client that may resume it."""
        introduction: Json = {"session": render_session(self.id, settings)}
        if self._dialect.extensions:
            introduction["resume_token"] = self._resume_token.value
        return introduction
