"""The life of one session: commands in, events out, and one task group for all of its work."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import (
    Draft,
    Engine,
    EngineEvent,
    Failed,
    ReplyAudio,
    ReplyText,
    ToolCall,
)
from antiphon_engine.contract.priority import Priority
from antiphon_server.records.notes import TransportJoined
from antiphon_server.records.recorder import Recorder
from antiphon_server.runtime.engine_calls import EngineCalls
from antiphon_server.runtime.intake import Intake
from antiphon_server.runtime.observers.usage import UsageMeter
from antiphon_server.runtime.tool_calls import ToolCalls, ToolPolicy
from antiphon_server.runtime.transport import Transport
from antiphon_server.session.commands import Abandon, Command, Played
from antiphon_server.session.context import Context
from antiphon_server.session.core import Session
from antiphon_server.session.events import SessionEnded, SessionEvent, TimedEvent
from antiphon_server.session.inputs import CallerLeft, Drain, InputStalled, SessionInput
from antiphon_server.session.judges import Judges
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Timeouts
from antiphon_server.setup.logs import session_id_var

log = logging.getLogger(__name__)

SHUTDOWN = SessionEnded("shutdown", "The server is shutting down.")
_BUG = SessionEnded("failure", "Internal error.")
_AGENT_ENDED = SessionEnded("agent_ended", "The agent ended the call.")
_TICK_S = 1.0
# After this long without audio, replies stop waiting for the end of the caller's turn.
_STALLED_INPUT_S = 2.0
_LAST_EVENTS_S = 5.0
# The other inputs all show in events.
_RECORDED_INPUTS = Command | Draft


class Runner:
    """Runs one session, and owns its tasks.

    `submit`, `report` and `catch_up` are for a transport whose `run` has begun.
    """

    def __init__(
        self,
        session_id: str,
        settings: SessionSettings,
        *,
        engine: Engine,
        detector: VoiceDetector,
        timeouts: Timeouts,
        judges: Judges,
        tools: ToolPolicy,
        observers: Sequence[Callable[[TimedEvent], None]],
        recorder: Recorder | None,
        meter: UsageMeter,
        priority: Priority,
        on_ending: Callable[[], None],
    ) -> None:
        self.id = session_id
        self.transports: tuple[Transport, ...] = ()
        self.ending: SessionEnded | None = None
        self._initial_settings = settings
        self._context: Context | None = None
        self._engine = engine
        self._detector = detector
        self._timeouts = timeouts
        self._judges = judges
        self._tool_policy = tools
        self._observers = observers
        self._recorder = recorder
        self._meter = meter
        self._priority = priority
        self._on_ending = on_ending
        self._now_s = asyncio.get_running_loop().time
        self._opened_at_s = self._active_at_s = self._now_s()
        self._draining_since_s: float | None = None
        self._transport_tasks: dict[Transport, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._silenced = False

    @property
    def settings(self) -> SessionSettings:
        """Those that are in effect."""
        return self._context.settings if self._context else self._initial_settings

    @property
    def shutting_down(self) -> bool:
        """The session starts no new turn, so it may pass over speech."""
        return self._draining_since_s is not None or self.ending is SHUTDOWN

    def attach(self, transport: Transport) -> None:
        """Join a transport to a session that is not ending. It gets the events from here on."""
        self.transports += (transport,)
        self.note(TransportJoined.of(transport))
        self._wake.set()

    def note(self, fact: object) -> None:
        """Put a frozen dataclass that is no event of the session in its record, if it has one."""
        if self._recorder:
            self._recorder.note(fact, self._now_s() - self._opened_at_s)

    def submit(self, command: Command, *, more_follows: bool = False) -> Awaitable[None]:
        """Apply a command, then wait until there is room for the next. Raises `Refused`.

        With `more_follows`, audio may be held until the next command or `catch_up`, because a
        busy server spends less on one long append than on many short ones. Cancelling the wait
        may lose part of the command. Once the session has ended, commands do nothing.
        """
        return self._intake.submit(command, more_follows)

    def report(self, played: Played) -> None:
        """Apply a player's report. It never waits, so nothing can hold up the player."""
        if self.ending is None:
            self._receive(played)

    def catch_up(self) -> Awaitable[None]:
        """Apply any audio that `submit` has held."""
        return self._intake.submit(None)

    def drain(self) -> None:
        """End the session once the turns and replies under way have finished."""
        self._draining_since_s = self._now_s()
        self._wake.set()

    def end(self, ending: SessionEnded) -> None:
        if self.ending is None:
            self.ending = ending
            self._on_ending()
        self._wake.set()

    def end_on_bug(self) -> None:
        """End the session from an `except` block. Only the log gets the cause."""
        log.exception("A caller's command raised")
        self._fail(Failed("internal_error", "The server failed. Its log has the cause."), _BUG)

    async def run(self) -> None:
        session_id_var.set(self.id)
        log.info("Session opened")
        try:
            async with (
                self._engine.open_session(self._on_engine_event, self._priority) as engine,
                asyncio.TaskGroup() as tasks,
            ):
                emit = self._on_engine_event
                self._tools = ToolCalls(
                    self._tool_policy,
                    tasks,
                    self._receive,
                    self.note,
                    lambda: self.end(_AGENT_ENDED),
                )
                self._build(EngineCalls(engine, tasks, emit, self._meter, self.note))
                await self._wind_up(await self._supervise(tasks))
        except Exception:
            log.exception("Session failed")
        finally:
            self.end(_BUG)
            ending = self.ending or _BUG
            self._publish(ending)
            self._finish_record()
            log.info("Session closed: %s %s", ending.cause, ending.reason)

    def _build(self, calls: EngineCalls) -> None:
        settings, info = self._initial_settings, self._engine.info
        self._context = Context(
            self.id, settings, info, calls, self._publish, self._judges, self._now_s()
        )
        self._calls = calls
        self._session = Session(self._context, self._tools)
        self._intake = Intake(
            self._session, calls, self._detector, self._receive, self._wait_for_callers
        )

    async def _supervise(self, tasks: asyncio.TaskGroup) -> SessionEnded:
        while self.ending is None:
            self._wake.clear()
            for transport in self.transports:
                if transport not in self._transport_tasks:
                    self._transport_tasks[transport] = tasks.create_task(self._serve(transport))
            self._check_idleness()
            if not self._session.at_rest and self._intake.starved_s >= _STALLED_INPUT_S:
                self._session.receive(InputStalled(), self._now_s())
            if self._draining_since_s is not None:
                self._continue_draining(self._now_s() - self._draining_since_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._wake.wait()
        return self.ending

    async def _serve(self, transport: Transport) -> None:
        await transport.run()
        self.transports = tuple(other for other in self.transports if other is not transport)
        del self._transport_tasks[transport]

    async def _wind_up(self, ending: SessionEnded) -> None:
        self._intake.stop()
        # Work that a caller walked away from has not failed, and the metrics must not say so.
        if ending.cause == "caller_left":
            self._receive(CallerLeft())
        else:
            self._receive(Abandon(Failed("session_closed", "The session ended first.")))
        self._calls.stop()
        awaits_results = self._tools.is_calling
        self._tools.stop()
        if ignored := self._session.ignored:
            named = "; ".join(f"{path} ({reason})" for path, reason in ignored.items())
            log.info("These fields had no effect: %s", named)
        self._publish(ending)
        # A booking may go through after a hang-up, and only the record can tell the operator.
        if not awaits_results:
            self._finish_record()
        if delivering := self._transport_tasks.values():
            _, late = await asyncio.wait(delivering, timeout=_LAST_EVENTS_S)
            for task in late:
                task.cancel()

    def _finish_record(self) -> None:
        if self._recorder:
            self._recorder.finish()

    def _check_idleness(self) -> None:
        now_s, idle_s = self._now_s(), self._timeouts.idle_s
        for transport in self.transports:
            since_s = transport.quiet_since_s
            self._active_at_s = now_s if since_s is None else max(self._active_at_s, since_s)
        if self._session.is_replying:
            self._active_at_s = now_s
        elif now_s - self._active_at_s > idle_s:
            reason = f"The session was idle for {idle_s:g} s, which is the limit."
            self._fail(Failed("session_expired", reason), SessionEnded("idle", reason))

    def _continue_draining(self, elapsed_s: float) -> None:
        commits_open_turn = elapsed_s > self._timeouts.drain_s / 2
        self._session.receive(Drain(commits_open_turn), self._now_s())
        if self._session.at_rest or elapsed_s > self._timeouts.drain_s:
            self.end(SHUTDOWN)

    def _fail(self, failure: Failed, ending: SessionEnded) -> None:
        self._receive(Abandon(failure))
        self._publish(failure)
        self.end(ending)

    async def _on_engine_event(self, event: EngineEvent) -> None:
        if self.ending:
            return
        self._calls.note(event)
        self._receive(event)
        self._intake.progressed.set()
        if isinstance(event, Failed):
            log.warning("The engine reported %s", event.code)
            if event.fatal:
                self.end(SessionEnded("failure", event.code))
        await self._wait_for_callers(isinstance(event, ReplyAudio | ReplyText | ToolCall))

    async def _wait_for_callers(self, for_reply: bool = False) -> None:
        for transport in self.transports:
            await transport.wait_for_room(for_reply=for_reply)

    def _receive(self, received: SessionInput) -> Pcm:
        if self._recorder and isinstance(received, _RECORDED_INPUTS):
            self.note(received)
        frames = self._session.receive(received, self._now_s())
        if self._draining_since_s is not None:
            self._wake.set()
        return frames

    def _publish(self, event: SessionEvent) -> None:
        if self._silenced:
            return
        self._silenced = event is self.ending
        timed = TimedEvent(event, self._now_s() - self._opened_at_s)
        for observe in self._observers:
            observe(timed)
        for transport in self.transports:
            transport.on_event(event)
