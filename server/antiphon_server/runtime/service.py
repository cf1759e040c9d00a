"""A server's engine and its sessions: start-up, admission and draining."""

import asyncio
import contextvars
import logging

from prometheus_client.registry import Collector

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.ids import new_id
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.runtime.metrics import Metrics, SessionMeter
from antiphon_server.runtime.runner import SHUTDOWN, Runner
from antiphon_server.runtime.strain import LoopStrain
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import Shared, build_engine

log = logging.getLogger(__name__)

_CLOSE_DEADLINE_S = 10
# With fewer sessions, a late loop has some cause other than their number.
_CROWD_SESSIONS = 64


class Unavailable(Refused):
    """No session can be opened now. The caller may try again."""


class Service:
    def __init__(
        self,
        config: Config,
        engine: Engine | None = None,
        session_id_prefix: str = "sess",
        hosts: ModelHosts | None = None,
    ) -> None:
        self.config = config
        self.metrics = Metrics()
        self._detector = VoiceDetector()
        self.engine = engine or build_engine(config, Shared(self._detector, hosts or ModelHosts()))
        self._session_id_prefix = session_id_prefix
        self._sessions: dict[str, Runner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._strain = LoopStrain()
        self.started = False
        self._draining = False

    @property
    def max_sessions(self) -> int:
        return self.config.max_sessions or self.engine.info.max_sessions

    @property
    def open_sessions(self) -> int:
        return sum(runner.ending is None for runner in self._sessions.values())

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

    def refusal(self) -> Unavailable | None:
        """Why a new caller would be turned away now."""
        if unhealthy := self.unhealthy():
            return unhealthy
        sessions = self.open_sessions + self.sessions_elsewhere
        if sessions >= self.max_sessions:
            message = f"The server is full: it holds at most {self.max_sessions} sessions."
            return Unavailable("server_full", message)
        # The default limit knows the engine's memory, and not how fast this machine is.
        if self.config.max_sessions or sessions < _CROWD_SESSIONS:
            return None
        short_of_cpu = self._is_short_of_cpu()
        if short_of_cpu or self.engine.stats().strained:
            part = "CPU" if short_of_cpu else "model"
            message = f"The server is full: its {part} can serve no more than {sessions} sessions."
            return Unavailable("server_full", message)
        return None

    async def start(self) -> None:
        """Load and warm the engine. Raises `StartupError`."""
        await self._load()
        self.metrics.watch(self.engine, lambda: (self.open_sessions, self.max_sessions))
        self._strain.start()
        self.started = True

    def open_session(self, settings: SessionSettings) -> Runner:
        """Admit a caller, who must `attach` a transport before awaiting. Raises `Unavailable`."""
        if refusal := self.refusal():
            self.metrics.refusals.labels(refusal.code).inc()
            raise refusal
        runner = Runner(
            new_id(self._session_id_prefix),
            settings,
            engine=self.engine,
            detector=self._detector,
            timeouts=self.config.timeouts,
            observers=[SessionMeter(self.metrics).observe],
            on_ending=self._on_session_ending,
        )
        self._sessions[runner.id] = runner
        self.metrics.sessions.inc()
        # A session can outlive the request that opened it, so it takes none of its context.
        task = asyncio.create_task(self._run(runner), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return runner

    def find_session(self, session_id: str) -> Runner | None:
        runner = self._sessions.get(session_id)
        return runner if runner and runner.ending is None else None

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
        self._strain.stop()
        self._end_sessions()
        if self._tasks:
            _, stuck = await asyncio.wait(self._tasks, timeout=_CLOSE_DEADLINE_S)
            for task in stuck:
                task.cancel()
        await self.engine.aclose()
        self._detector.close()

    def _end_sessions(self) -> None:
        self._draining = True
        for runner in self._sessions.values():
            runner.end(SHUTDOWN)

    def _is_short_of_cpu(self) -> bool:
        return self._strain.is_high

    async def _load(self) -> None:
        await self.engine.start()

    def _on_session_ending(self) -> None:
        """For a subclass that tells other processes of the free place."""

    async def _run(self, runner: Runner) -> None:
        try:
            await runner.run()
        finally:
            del self._sessions[runner.id]
