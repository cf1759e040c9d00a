"""Starts a model's process, and replaces it when it dies or falls silent."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import orjson

from antiphon_engine.contract.delays import receive_with_timeout
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.link import ModelLink, WorkerLink
from antiphon_engine.host.messages import HostKind, encode

logger = logging.getLogger(__name__)

INTERPRETER = sys.executable
# Covers a 9 GB download on a slow line, and then compilation.
START_TIMEOUT_S = 4 * 3600.0
RESTART_TIMEOUT_S = 1800.0
# A hung model must be found before its turns' own stall deadline, so that they are replayed.
SILENCE_TIMEOUT_S = 20.0
_MAX_RETRY_DELAY_S = 60.0
_KEPT_LOG_LINES = 60
_MAX_LOG_LINE_BYTES = 1 << 24


@dataclass(frozen=True, slots=True)
class ModelProgram:
    name: str
    """What to call it in the log."""
    module: str
    """Run with `python -m`. It calls `antiphon_engine.host.process.serve`."""
    options: Mapping[str, object]
    warnings: Mapping[str, str] = field(default_factory=dict)
    """What to log the first time that the model counts each of these."""


@dataclass(frozen=True, slots=True)
class ModelHosts:
    """Where one server's model processes listen. Its workers get a copy with `in_worker` set."""

    server_id: str = field(default_factory=secrets.token_hex)
    in_worker: bool = False

    def link(self, program: ModelProgram) -> ModelLink:
        if sys.platform != "linux":
            raise StartupError(
                f"{program.name} runs in a process of its own, which needs Linux. Choose another "
                "model, or run Antiphon in Docker."
            )
        # An abstract socket, which leaves no file behind a killed server.
        address = f"\0antiphon-{self.server_id[:32]}-{program.name}"
        return WorkerLink(address) if self.in_worker else SupervisedLink(program, address)


class SupervisedLink(ModelLink):
    def __init__(self, program: ModelProgram, address: str) -> None:
        super().__init__()
        self._program = program
        self._address = address
        self._last_log_lines: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        self._has_served = False
        self._unused_warnings = dict(program.warnings)

    async def _keep_connected(self) -> None:
        with socket.create_server(self._address, family=socket.AF_UNIX) as listener:
            delay_s = 1.0
            while True:
                try:
                    await self._run_once(listener)
                    delay_s = 1.0
                except (StartupError, OSError) as error:
                    if not self.restarts:
                        raise
                    logger.error("%s Trying again in %.0f s.", error, delay_s)
                    await asyncio.sleep(delay_s)
                    delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    async def _run_once(self, listener: socket.socket) -> None:
        """One life of the process. Raises `StartupError` if it ends before it is ready."""
        name, self._has_served, fate = self._program.name, False, ""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            async with self._running(theirs, listener) as process:
                theirs.close()
                reader, writer = await asyncio.open_unix_connection(sock=ours.dup())
                writer.write(encode(HostKind.CONFIGURE, 0, orjson.dumps(self._program.options)))
                try:
                    await self._follow(reader, writer)
                except TimeoutError:
                    fate = "it did not answer in time"
                self.restarts += self._has_served
        status = process.returncode or 0
        fate = fate or (f"signal {-status}" if status < 0 else f"exit status {status}")
        if not self._has_served:
            raise StartupError(
                f"{name} died while starting ({fate}). Check that the machine has memory to "
                "spare, and see its log with --log-level debug."
            )
        logger.error(
            "%s stopped (%s) and will restart.\n%s", name, fate, "\n".join(self._last_log_lines)
        )

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        start_timeout_s = RESTART_TIMEOUT_S if self.restarts else START_TIMEOUT_S
        timeout_s = SILENCE_TIMEOUT_S if self._has_served else start_timeout_s
        return await receive_with_timeout(timeout_s, partial(super()._read, reader))

    def _take(self, kind: int, stream_id: int, payload: bytes) -> None:
        super()._take(kind, stream_id, payload)
        if kind == HostKind.READY:
            self._has_served = True
            logger.info("%s is %s.", self._program.name, "back" if self.restarts else "ready")
        elif kind == HostKind.STATUS:
            for name in self._unused_warnings.keys() & self.counts.keys():
                logger.warning("%s", self._unused_warnings.pop(name))

    @contextlib.asynccontextmanager
    async def _running(self, *sockets: socket.socket) -> AsyncIterator[asyncio.subprocess.Process]:
        fds = [end.fileno() for end in sockets]
        # A session of its own keeps Ctrl-C away from the model while the server drains.
        process = await asyncio.create_subprocess_exec(
            *(INTERPRETER, "-P", "-m", self._program.module, *map(str, fds)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            limit=_MAX_LOG_LINE_BYTES,
            pass_fds=fds,
            start_new_session=True,
        )
        assert process.stdout
        relay = asyncio.create_task(self._relay_log(process.stdout))
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            try:
                await process.wait()
                await asyncio.wait([relay], timeout=1)
            finally:
                relay.cancel()

    async def _relay_log(self, log: asyncio.StreamReader) -> None:
        async for raw in log:
            if line := raw.decode(errors="replace").rstrip():
                self._last_log_lines.append(line)
                logger.debug("%s: %s", self._program.name, line)
