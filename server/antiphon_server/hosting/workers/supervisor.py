"""Keeps one worker running, from the front process."""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Callable

from antiphon_engine.contract.delays import hear_within
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.embedded import EmbeddedVoxtral
from antiphon_engine.voxtral.lending import lend
from antiphon_server.hosting.workers.board import Board, Row
from antiphon_server.hosting.workers.channel import Channel, Kind, Setup
from antiphon_server.setup.config import Config

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "antiphon_server.hosting.workers")
START_TIMEOUT_S = 600.0
SILENCE_TIMEOUT_S = 20.0
_EXIT_TIMEOUT_S = 8.0
_MAX_RETRY_DELAY_S = 60.0


class Supervisor:
    def __init__(
        self,
        config: Config,
        index: int,
        board: Board,
        voxtral: EmbeddedVoxtral | None,
        on_tunnel: Callable[[int, socket.socket], object],
    ) -> None:
        self.index = index
        self.channel: Channel | None = None
        """Set while the worker is ready."""
        self.sockets_handed = 0
        self.restarts = 0
        self._config = config
        self._board = board
        self._voxtral = voxtral
        self._on_tunnel = on_tunnel
        self._draining = False
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises `StartupError`."""
        first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep_running(first_start))
        await first_start

    async def drain(self) -> None:
        """The worker keeps the drain's deadline, or is killed for its silence."""
        self._draining = True
        if self.channel:
            await self.channel.ask(Kind.DRAIN)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_running(self, first_start: asyncio.Future[None]) -> None:
        delay_s = 1.0
        while not self._draining:
            try:
                async with self._running() as channel:
                    await _wait_ready(channel)
                    if not first_start.done():
                        first_start.set_result(None)
                    delay_s = 1.0
                    if not self._draining:
                        await self._follow(channel)
            except (StartupError, OSError) as error:
                if not first_start.done():
                    first_start.set_exception(StartupError(f"A worker did not start: {error}"))
                    return
                log.error("Worker %d did not restart: %s", self.index, error)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    async def _follow(self, channel: Channel) -> None:
        log.info("Worker %d is ready", self.index)
        self.channel, self.sockets_handed, fate = channel, 0, "stopped"
        try:
            while message := await hear_within(SILENCE_TIMEOUT_S, channel.receive):
                if message.attached:
                    with message.attached:
                        self._on_tunnel(message.payload[0], message.attached)
        except TimeoutError:
            fate = f"not answered for {SILENCE_TIMEOUT_S:g} s"
        finally:
            self.channel = None
        self.restarts += 1
        log.error("Worker %d has %s. Its sessions are lost, and it will restart.", self.index, fate)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Channel]:
        async with contextlib.AsyncExitStack() as lifetime:
            with contextlib.ExitStack() as their_ends:
                channel, theirs = Channel.pair()
                lifetime.callback(channel.close)
                fds = [their_ends.enter_context(theirs).fileno(), self._board.fd]
                if self._voxtral:
                    ours, theirs = socket.socketpair()
                    fds.append(their_ends.enter_context(theirs).fileno())
                    lifetime.callback(asyncio.create_task(lend(self._voxtral, ours)).cancel)
                process = await asyncio.create_subprocess_exec(
                    *_COMMAND, stdin=asyncio.subprocess.PIPE, pass_fds=fds, start_new_session=True
                )
            lifetime.push_async_callback(self._kill, process)
            assert process.stdin
            voxtral_fd = fds[2] if self._voxtral else None
            setup = Setup(self._config, self.index, fds[0], fds[1], voxtral_fd)
            process.stdin.write(pickle.dumps(setup))
            process.stdin.close()
            try:
                yield channel
            except asyncio.CancelledError:
                # The worker tells its callers why their sessions end.
                channel.finish()
                if not self._board.rows()[self.index].is_stale:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_S)
                raise

    async def _kill(self, process: asyncio.subprocess.Process) -> None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        self._board.post(self.index, Row())


async def _wait_ready(channel: Channel) -> None:
    try:
        message = await hear_within(START_TIMEOUT_S, channel.receive)
    except TimeoutError:
        raise StartupError(f"it was not ready in {START_TIMEOUT_S:g} s.") from None
    if message is None:
        raise StartupError("it exited. The log has the cause.")
    if message.kind is Kind.FAULT:
        raise StartupError(message.payload.decode())
