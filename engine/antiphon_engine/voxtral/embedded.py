"""Voxtral on a vLLM engine that the server starts, watches and restarts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping

import orjson

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.link import Capacity, Command, Report, VoxtralOptions
from antiphon_engine.voxtral.linked import LinkedVoxtral, Reader, Send, restarting
from antiphon_engine.voxtral.process import HostProcess

logger = logging.getLogger(__name__)

# Covers a 9 GB download on a slow line, and then compilation.
START_TIMEOUT_S = 4 * 3600.0
RESTART_TIMEOUT_S = 1800.0
# The host reports every second, even when idle. A hung one must be found before its turns' own
# stall deadline, so that they are replayed and not failed.
SILENCE_TIMEOUT_S = 20.0
MAX_RETRY_DELAY_S = 60.0


class EmbeddedVoxtral(LinkedVoxtral):
    """A `Recogniser`. vLLM and torch load only in the host process, never in this one."""

    def __init__(
        self,
        model: str | None,
        max_model_len: int | None,
        max_sessions: int | None,
        vllm_args: Mapping[str, object],
    ) -> None:
        super().__init__(model, max_model_len)
        self._settings = VoxtralOptions(
            self._model, self._max_model_len, max_sessions, dict(vllm_args)
        )
        self._host = HostProcess()
        self._slots = asyncio.Semaphore(0)
        self._supervisor: asyncio.Task[None] | None = None
        self.preemptions = 0
        self.watchers: set[Callable[[Report], None]] = set()
        """Each is given every report, once the streams' readers have had it."""

    async def start(self) -> None:
        logger.info("Loading %s into vLLM. A first start takes minutes.", self._model)
        capacity = await self._boot(START_TIMEOUT_S)
        if capacity["max_streams"] > capacity["kv_streams"]:
            logger.warning(
                "The KV cache holds %d turns of full length, and %d sessions are allowed. "
                "If many speak at length at once, some will wait.",
                capacity["kv_streams"],
                capacity["max_streams"],
            )
        self._slots = asyncio.Semaphore(capacity["slots"])
        self._take({"ready": capacity})
        self._supervisor = asyncio.create_task(self._supervise())

    async def aclose(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._take({"fault": "The recogniser has closed."})
        await self._host.stop()

    @contextlib.asynccontextmanager
    async def open_stream(self, reader: Reader) -> AsyncIterator[Send]:
        async with self._slots:
            if not self.healthy:
                raise restarting()
            host, stream_id = self._host, next(self._stream_ids)
            self._readers[stream_id] = reader
            try:
                yield lambda command, payload: host.send(command, stream_id, payload)
            finally:
                del self._readers[stream_id]
                host.send(Command.CLOSE, stream_id)

    def _take(self, report: Report) -> None:
        super()._take(report)
        if "preempted" in report:
            if not self.preemptions:
                logger.warning("The KV cache is full, so turns wait. Lower --max-sessions.")
            self.preemptions += report["preempted"]
        for watcher in self.watchers:
            watcher(report)

    async def _boot(self, timeout_s: float) -> Capacity:
        host = self._host = HostProcess()
        await host.start()
        host.send(Command.CONFIGURE, 0, orjson.dumps(self._settings))
        try:
            report = await host.receive(timeout_s)
        except TimeoutError:
            report = {"fault": f"vLLM did not start in {timeout_s:.0f} s. Try --log-level debug."}
        if report and "ready" in report:
            return report["ready"]
        ending = await host.stop()
        raise StartupError(
            report["fault"]
            if report
            else f"vLLM died while starting ({ending}). Check that the machine has memory to "
            "spare, and see its log with --log-level debug."
        )

    async def _supervise(self) -> None:
        while True:
            try:
                while (report := await self._host.receive(SILENCE_TIMEOUT_S)) is not None:
                    self._take(report)
            except TimeoutError:
                logger.error("vLLM has not answered for %.0f s.", SILENCE_TIMEOUT_S)
            self._take({"fault": "vLLM has stopped."})
            self.restarts += 1
            ending = await self._host.stop()
            logger.error("vLLM stopped (%s) and will restart.\n%s", ending, self._host.last_log)
            await self._reboot()
            logger.info("vLLM has restarted.")
            self._take({"ready": self.capacity})

    async def _reboot(self) -> None:
        delay_s = 1.0
        while True:
            try:
                await self._boot(RESTART_TIMEOUT_S)
                return
            except (StartupError, OSError) as error:
                logger.error("%s Trying again in %.0f s.", error, delay_s)
            await self._host.stop()
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, MAX_RETRY_DELAY_S)
