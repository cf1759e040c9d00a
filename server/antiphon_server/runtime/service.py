"""One process's engine and sessions, from start-up to draining."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Sequence
from functools import partial

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.contract.tracing import prompt_listener_var, session_trace_var
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server import mcp_client
from antiphon_server.agents.directory import AgentDirectory
from antiphon_server.records.notes import ModelAnswered
from antiphon_server.records.recording import Recording
from antiphon_server.runtime.admission.admission import KEY_REVOKED, Admission, Place
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.admission.load_board import LoadBoard, LocalLoadBoard
from antiphon_server.runtime.observers import NewSession, Observer, ObserverFactory
from antiphon_server.runtime.observers.metrics import Metrics, SessionMeter
from antiphon_server.runtime.observers.tracing import caller_trace_var, tracing_from_environment
from antiphon_server.runtime.observers.usage import UsageMeter
from antiphon_server.runtime.runner import SHUTDOWN, Runner
from antiphon_server.runtime.tool_calls import ToolPolicy
from antiphon_server.session.events import SessionEnded, SessionUpdated, TimedEvent
from antiphon_server.session.ignored import in_effect
from antiphon_server.session.settings import SessionSettings
from antiphon_server.session.tools.servers import check_addresses
from antiphon_server.setup.config import Config
from antiphon_server.setup.judges import build_judges
from antiphon_server.setup.keys import DEFAULT_KEY_NAME, Keys, KeySource
from antiphon_server.setup.registry import Shared, build_engine

log = logging.getLogger(__name__)

_CLOSE_DEADLINE_S = 10
_REVOKED = SessionEnded("revoked", KEY_REVOKED)


def _is_stream(settings: SessionSettings) -> bool:
    return settings.type == "transcription"


class Service:
    def __init__(
        self,
        config: Config,
        engine: Engine | None = None,
        *,
        session_id_prefix: str = "sess",
        hosts: ModelHosts | None = None,
        keys: Keys | None = None,
        board: LoadBoard | None = None,
        observers: Sequence[ObserverFactory] = (),
    ) -> None:
        """Given `keys`, it leaves reading the keys file to whoever calls `replace_keys`.

        `observers` follow each session, after those for metrics and traces.
        """
        self.config = config
        self.metrics = Metrics()
        self.tracing = tracing_from_environment()
        self.started = False
        self.open_sessions = 0
        self.key_listeners: list[Callable[[Keys], None]] = []
        """Each is called with the new keys whenever they are replaced."""
        self._key_source = KeySource(config) if keys is None else None
        keys = self._key_source.load() if self._key_source else keys or {}
        self.agents = AgentDirectory(config.agents)
        self.tool_policy = ToolPolicy.of(config)
        self.recording = (
            Recording(config, self.metrics.count_record_fault) if config.record else None
        )
        self._detector = VoiceDetector()
        self.engine = engine or build_engine(config, Shared(self._detector, hosts or ModelHosts()))
        board = board or LocalLoadBoard()
        self.admission = Admission(
            self.engine, board, self.metrics, keys, config.max_sessions, self.unhealthy
        )
        self._observer_factories: list[ObserverFactory] = [
            lambda _: SessionMeter(self.metrics).observe,
            *([self._trace] if self.tracing else []),
            *observers,
        ]
        self.session_id_prefix = session_id_prefix
        self._sessions: dict[str, Runner] = {}
        self._key_name_of_session: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._following_keys: asyncio.Task[None] | None = None
        self._draining = False

    def unhealthy(self) -> Unavailable | None:
        if self._draining:
            return Unavailable("server_shutting_down", "The server is shutting down.")
        if not self.started:
            return Unavailable("server_starting", "The server is still loading its models.")
        if not self.engine.healthy:
            return Unavailable("engine_unavailable", "The engine is down. Try again shortly.")
        return None

    async def start(self) -> None:
        """`load` and `open`, for a process with nothing to do between them."""
        await self.load()
        self.open()

    async def load(self) -> None:
        """Load and warm the engine. Raises `StartupError`."""
        if self._key_source:
            self._following_keys = asyncio.create_task(self._follow_keys(self._key_source))
        self.metrics.agent_files_broken.set_function(lambda: self.agents.faults)
        self.agents.start()
        if self.recording:
            self.recording.start()
        await self.engine.start()
        if self.config.mcp_servers or any(a.mcp_urls for a in self.agents.by_name.values()):
            await mcp_client.load()

    def open(self) -> None:
        """Begin to admit callers."""
        self.metrics.watch(self.engine, lambda: (self.open_sessions, self.admission.max_sessions))
        self.admission.loop_lag.start()
        self.started = True

    def open_session(
        self, settings: SessionSettings, key_name: str = DEFAULT_KEY_NAME, priority: Priority = LIVE
    ) -> Runner:
        """Admit a caller, who must `attach` a transport before awaiting. Raises `Refused`."""
        check_addresses(settings, self.tool_policy.listed_urls, "session")
        place = self.admission.admit(key_name, priority, is_stream=_is_stream(settings))
        try:
            runner = self._start_session(in_effect(settings, self.engine.info), place)
        except BaseException:
            self.admission.release(place)
            raise
        self._sessions[runner.id] = runner
        self._key_name_of_session[runner.id] = key_name
        self.open_sessions += 1
        self.metrics.sessions.inc()
        self.metrics.key_sessions.labels(key_name).inc()
        return runner

    def find_session(self, session_id: str, key_name: str = DEFAULT_KEY_NAME) -> Runner | None:
        """An open session, by its id.

        To any key but the one that opened it, a session does not exist.
        """
        runner = self._sessions.get(session_id)
        if runner and runner.ending is None and self._key_name_of_session[session_id] == key_name:
            return runner
        return None

    def key_name_of(self, runner: Runner) -> str:
        return self._key_name_of_session[runner.id]

    def replace_keys(self, keys: Keys) -> None:
        """Apply new keys, and end the sessions of a name that has gone.

        Sessions belong to a name, so they outlast a new value or a lower limit.
        """
        self.admission.keys = keys
        for session_id, key_name in self._key_name_of_session.items():
            if key_name not in keys:
                self._sessions[session_id].end(_REVOKED)
        for listener in self.key_listeners:
            listener(keys)

    async def drain(self) -> None:
        """Admit no one, and wait for the turns and replies under way."""
        self._draining = True
        for runner in self._sessions.values():
            runner.drain()
        if self._tasks:
            log.info("Waiting for %d sessions to finish their turns", len(self._tasks))
            await asyncio.wait(
                self._tasks, timeout=self.config.timeouts.drain_s + _CLOSE_DEADLINE_S
            )

    def end_sessions(self) -> None:
        """Admit no one, and end every session at once."""
        self._draining = True
        for runner in self._sessions.values():
            runner.end(SHUTDOWN)

    async def aclose(self) -> None:
        if self._following_keys:
            self._following_keys.cancel()
        await self.agents.aclose()
        self.admission.loop_lag.stop()
        self.end_sessions()
        if self._tasks:
            _, stuck = await asyncio.wait(self._tasks, timeout=_CLOSE_DEADLINE_S)
            for task in stuck:
                task.cancel()
            if stuck:
                await asyncio.wait(stuck, timeout=1)  # So that their records are finished.
        if self.recording:
            await self.recording.aclose()
        await self.engine.aclose()
        self._detector.close()
        if self.tracing:
            await self.tracing.aclose()

    def _start_session(self, settings: SessionSettings, place: Place) -> Runner:
        session = NewSession(
            id=new_id(self.session_id_prefix),
            key_name=place.key.name,
            priority=place.priority,
            settings=settings,
            engine=self.engine.info,
            caller_trace=caller_trace_var.get({}),
        )
        # A session can outlive the request that opened it, so it takes none of its context.
        context = contextvars.Context()
        observers = [context.run(factory, session) for factory in self._observer_factories]
        observers.append(partial(self._recount, place))
        recorder = None
        if self.recording:
            recorder = self.recording.open(session.id, place.key, settings, session.engine)
        if recorder:
            observers.append(recorder.observe)
        meter = UsageMeter(self.metrics, session.key_name, session.engine.output_rate_hz)
        runner = Runner(
            session.id,
            settings,
            engine=self.engine,
            detector=self._detector,
            timeouts=self.config.timeouts,
            observers=observers,
            judges=build_judges(session.engine, self.config.interrupt_on),
            tools=self.tool_policy,
            recorder=recorder,
            meter=meter,
            priority=place.priority,
            on_ending=lambda: self._release(place),
        )
        if recorder:
            context.run(prompt_listener_var.set, lambda *given: runner.note(ModelAnswered(*given)))
        task = asyncio.create_task(self._run(runner, meter), context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return runner

    def _trace(self, session: NewSession) -> Observer:
        assert self.tracing
        spans = self.tracing.watch(
            session.id, session.settings, session.engine, session.caller_trace
        )
        session_trace_var.set(spans)
        return spans.observe

    def _recount(self, place: Place, timed: TimedEvent) -> None:
        if isinstance(timed.event, SessionUpdated):
            self.admission.recount(place, is_stream=_is_stream(timed.event.settings))

    def _release(self, place: Place) -> None:
        self.admission.release(place)
        self.open_sessions -= 1
        self.metrics.key_sessions.labels(place.key.name).dec()

    async def _follow_keys(self, source: KeySource) -> None:
        self.metrics.keys_file_broken.set_function(lambda: source.is_broken)
        await source.follow(self.replace_keys)

    async def _run(self, runner: Runner, meter: UsageMeter) -> None:
        try:
            await runner.run()
        finally:
            del self._sessions[runner.id], self._key_name_of_session[runner.id]
            meter.log_totals()
