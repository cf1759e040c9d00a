"""The server's handle on one life of the host process."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import sys
from collections import deque

import orjson

from antiphon_engine.contract.delays import hear_within
from antiphon_engine.voxtral.link import MAX_REPORT_BYTES, CommandWriter, Report

logger = logging.getLogger(__name__)

HOST_COMMAND = (sys.executable, "-P", "-m", "antiphon_engine.voxtral.decode")
# The most that Linux grants without privilege. The default would hold 25 frames of audio.
_PIPE_BYTES = 1 << 20
_KEPT_LOG_LINES = 60


class HostProcess:
    """Only pipes join the two processes, so a killed server leaves nothing behind: the host
    ends itself and its children when its command pipe closes."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._commands = CommandWriter()
        self.send = self._commands.send
        self._transports: list[asyncio.BaseTransport] = []
        self._reports = asyncio.StreamReader(MAX_REPORT_BYTES)
        self._relay: asyncio.Task[None] | None = None
        self._last_log_lines: deque[str] = deque(maxlen=_KEPT_LOG_LINES)

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        log = asyncio.StreamReader(MAX_REPORT_BYTES)
        with contextlib.ExitStack() as ends:
            commands_fd, to_host = _pipe()
            ends.callback(os.close, commands_fd)
            self._commands.transport, _ = await loop.connect_write_pipe(
                asyncio.Protocol, os.fdopen(to_host, "wb", 0)
            )
            self._transports.append(self._commands.transport)
            fds = [commands_fd]
            for reader in (self._reports, log):
                fds.append(await self._open_pipe_into(reader))
                ends.callback(os.close, fds[-1])
            # A session of its own keeps Ctrl-C away from the host while the server drains.
            self._process = await asyncio.create_subprocess_exec(
                *HOST_COMMAND,
                *map(str, fds),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        self._relay = asyncio.create_task(self._relay_log(log))

    async def receive(self, timeout_s: float) -> Report | None:
        """The next report, or None once the host has died. Raises `TimeoutError`."""
        line = await hear_within(timeout_s, self._reports.readline)
        report: Report | None = orjson.loads(line) if line.endswith(b"\n") else None
        return report

    async def stop(self) -> str:
        """End the host and its children, and say how it ended."""
        process, self._process = self._process, None
        try:
            if process is None:
                return "it never started"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            status = await process.wait()
            if self._relay:
                await asyncio.wait([self._relay], timeout=1)
            return f"signal {-status}" if status < 0 else f"exit status {status}"
        finally:
            if self._relay:
                self._relay.cancel()
            for transport in self._transports:
                transport.close()

    @property
    def last_log(self) -> str:
        return "\n".join(self._last_log_lines)

    async def _open_pipe_into(self, reader: asyncio.StreamReader) -> int:
        read_fd, write_fd = _pipe()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(read_fd, "rb", 0)
        )
        self._transports.append(transport)
        return write_fd

    async def _relay_log(self, log: asyncio.StreamReader) -> None:
        async for raw in log:
            if line := raw.decode(errors="replace").rstrip():
                self._last_log_lines.append(line)
                logger.debug("vLLM: %s", line)


def _pipe() -> tuple[int, int]:
    read_fd, write_fd = os.pipe()
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return read_fd, write_fd
