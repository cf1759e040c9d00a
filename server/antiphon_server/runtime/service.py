"""A server's engine and its sessions: start-up, admission and draining."""

import asyncio
import contextvars
import logging
from collections import Counter

from prometheus_client.registry import Collector

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.priority import BACKGROUND, LIVE
from antiphon_engine.contract.tracing import session_trace_var
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.runtime.admission.loop_lag import LoopLag
from antiphon_server.runtime.observers.metrics import Metrics, SessionMeter
from antiphon_server.runtime.observers.tracing import caller_trace_var, tracing_from_environment
from antiphon_server.runtime.observers.usage import UsageMeter
from antiphon_server.runtime.runner import SHUTDOWN, Runner
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Config
from antiphon_server.setup.judges import build_judges
from antiphon_server.setup.keys import DEFAULT_KEY_NAME, ApiKey, Keys, KeySource
from antiphon_server.setup.registry import Shared, build_engine

log = logging.getLogger(__name__)

_CLOSE_DEADLINE_S = 10
# With fewer sessions, a late loop has some cause other than their number.
_CROWD_SESSIONS = 64
_REVOKED = SessionEnded("revoked", "The API key has been revoked.")


class Unavailable(Refused):
    """No session can be opened now. The caller may try again."""


class KeyFull(Unavailable):
    """The server may have room, but not for this key."""


def _key_full(key: ApiKey) -> KeyFull:
    message = f"The key '{key.name}' may hold at most {key.max_sessions} sessions at once."
    return KeyFull("key_limit_reached", message)


class Service:
    def __init__(
        self,
        config: Config,
        engine: Engine | None = None,
        session_id_prefix: str = "sess",
        hosts: ModelHosts | None = None,
        keys: Keys | None = None,
    ) -> None:
        """Given `keys`, it leaves reading the keys' file to whoever calls `replace_keys`."""
        self.config = config
        self.metrics = Metrics()
        self.tracing = tracing_from_environment()
        self._key_source = KeySource(config) if keys is None else None
        self.keys = self._key_source.load() if self._key_source else keys or {}
        self._following_keys: asyncio.Task[None] | None = None
        self._key_of_session: dict[str, ApiKey] = {}
        self._callers_by_key: Counter[str] = Counter()
        self.open_sessions = 0
        self._detector = VoiceDetector()
        self.engine = engine or build_engine(config, Shared(self._detector, hosts or ModelHosts()))
        self._session_id_prefix = session_id_prefix
        self._sessions: dict[str, Runner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._strain = LoopLag()
        self.started = False
        self._draining = False

    @property
    def max_sessions(self) -> int:
        return self.config.max_sessions or self.engine.info.max_sessions

    @property
    def sessions_elsewhere(self) -> int:
        """Those that the server's other processes hold."""
        return 0

    def unhealthy(self) -> Unavailable | None:
        if self._draining:
            return Unavailable("server_shutting_down", "The server is shutting down.")
        if not self.started:
            return Unavailable("server_starting", "The server is still loading its models.")
        if not self.engine.healthy:
            return Unavailable("engine_unavailable", "The engine is down. Try again shortly.")
        return None

    def refusal(self, key_name: str = "") -> Unavailable | None:
        """Why a new caller would be turned away now, or one with this key."""
        if unhealthy := self.unhealthy():
            return unhealthy
        key = self.keys.get(key_name)
        if key and key.max_sessions is not None and self._count_callers(key) >= key.max_sessions:
            return _key_full(key)
        callers = self._callers_by_key.total() + self.sessions_elsewhere
        if callers >= self.max_sessions:
            message = f"The server is full: it holds at most {self.max_sessions} sessions."
            return Unavailable("server_full", message)
        if part := self._strained_part(callers):
            message = f"The server is full: its {part} can serve no more than {callers} sessions."
            return Unavailable("server_full", message)
        return None

    def free_places(self, key_name: str = "") -> int:
        """What live callers leave for uploads: of the server's places, or of a key's too."""
        callers = self._callers_by_key.total() + self.sessions_elsewhere
        free = 0 if self._strained_part(callers) else self.max_sessions - callers
        if (key := self.keys.get(key_name)) and key.max_sessions is not None:
            free = min(free, key.max_sessions - self._count_callers(key))
        return max(free, 0)

    def admit(self, key_name: str, *, upload: bool = False) -> ApiKey:
        """Raises `Refused`. An upload takes no caller's place: it waits for `free_places`."""
        # A key can go between a caller's handshake and its session.
        key = self.keys.get(key_name)
        if key is None:
            refusal: Refused | None = Refused("key_revoked", _REVOKED.reason)
        elif upload:
            refusal = _key_full(key) if key.max_sessions == 0 else self.unhealthy()
        else:
            refusal = self.refusal(key_name)
        if refusal:
            raise self.counted(refusal, key_name)
        return self.keys[key_name]

    def counted(self, refusal: Refused, key_name: str = "") -> Refused:
        """The same refusal, once the metrics have it."""
        self.metrics.refusals.labels(refusal.code).inc()
        if isinstance(refusal, KeyFull):
            self.metrics.key_refusals.labels(key_name).inc()
        return refusal

    async def start(self) -> None:
        """Load and warm the engine. Raises `StartupError`."""
        if self._key_source:
            self._following_keys = asyncio.create_task(self._follow_keys(self._key_source))
        await self._load()
        self.metrics.watch(self.engine, lambda: (self.open_sessions, self.max_sessions))
        self._strain.start()
        self.started = True

    def open_session(
        self, settings: SessionSettings, key_name: str = DEFAULT_KEY_NAME, *, upload: bool = False
    ) -> Runner:
        """Admit a caller, who must `attach` a transport before awaiting. Raises `Refused`."""
        key = self.admit(key_name, upload=upload)
        meter = UsageMeter(self.metrics, key.name, self.engine.info.output_rate_hz)
        session_id = new_id(self._session_id_prefix)
        observers = [SessionMeter(self.metrics).observe]
        # A session can outlive the request that opened it, so it takes none of its context.
        context = contextvars.Context()
        if self.tracing:
            spans = self.tracing.watch(
                session_id, settings, self.engine.info, caller_trace_var.get({})
            )
            observers.append(spans.observe)
            context.run(session_trace_var.set, spans)
        runner = Runner(
            session_id,
            settings,
            engine=self.engine,
            detector=self._detector,
            timeouts=self.config.timeouts,
            observers=observers,
            judges=build_judges(self.engine.info, self.config.interrupt_on),
            meter=meter,
            priority=BACKGROUND if upload else LIVE,
            on_ending=lambda: self._add_sessions(key, -1, upload),
        )
        self._key_of_session[runner.id] = key
        self._add_sessions(key, 1, upload)
        self._sessions[runner.id] = runner
        self.metrics.sessions.inc()
        task = asyncio.create_task(self._run(runner, meter), context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return runner

    def find_session(self, session_id: str, key_name: str = DEFAULT_KEY_NAME) -> Runner | None:
        """To any key but the one that opened it, a session does not exist."""
        runner = self._sessions.get(session_id)
        if runner and runner.ending is None and self._key_of_session[session_id].name == key_name:
            return runner
        return None

    def replace_keys(self, keys: Keys) -> None:
        """Sessions belong to a name, so they outlast a new value or a lower limit."""
        self.keys = keys
        for session_id, key in self._key_of_session.items():
            if key.name not in keys:
                self._sessions[session_id].end(_REVOKED)

    async def scrape(self) -> Collector:
        return self.metrics.registry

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

    async def aclose(self) -> None:
        if self._following_keys:
            self._following_keys.cancel()
        self._strain.stop()
        self._end_sessions()
        if self._tasks:
            _, stuck = await asyncio.wait(self._tasks, timeout=_CLOSE_DEADLINE_S)
            for task in stuck:
                task.cancel()
        await self.engine.aclose()
        self._detector.close()
        if self.tracing:
            await self.tracing.aclose()

    def _end_sessions(self) -> None:
        self._draining = True
        for runner in self._sessions.values():
            runner.end(SHUTDOWN)

    def _strained_part(self, callers: int) -> str | None:
        # The default limit knows the engine's memory, and not how fast this machine is.
        if self.config.max_sessions or callers < _CROWD_SESSIONS:
            return None
        if self._strain.is_high:
            return "CPU"
        return "model" if self.engine.stats().strained else None

    async def _load(self) -> None:
        await self.engine.start()

    def _count_callers(self, key: ApiKey) -> int:
        return self._callers_by_key[key.name]

    def _add_sessions(self, key: ApiKey, change: int, upload: bool) -> None:
        self.open_sessions += change
        self.metrics.key_sessions.labels(key.name).inc(change)
        if not upload:
            self._callers_by_key[key.name] += change

    async def _follow_keys(self, source: KeySource) -> None:
        self.metrics.keys_file_broken.set_function(lambda: source.is_broken)
        async for keys in source.changes():
            self.replace_keys(keys)

    async def _run(self, runner: Runner, meter: UsageMeter) -> None:
        try:
            await runner.run()
        finally:
            del self._sessions[runner.id], self._key_of_session[runner.id]
            meter.log_totals()
