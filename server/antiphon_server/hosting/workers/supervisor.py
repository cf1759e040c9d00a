"""Keeps one worker running, from the front process."""

import asyncio
import contextlib
import dataclasses
import logging
import pickle
import socket
import sys
from collections.abc import AsyncIterator

from antiphon_engine.contract.delays import receive_with_timeout
from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents.folder import Agents
from antiphon_server.hosting.workers.control import ControlSocket, Handover, PacketKind, WorkerSetup
from antiphon_server.hosting.workers.load_table import LoadTable
from antiphon_server.setup.keys import Keys

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "antiphon_server.hosting.workers")
START_TIMEOUT_S = 600.0
SILENCE_TIMEOUT_S = 20.0
_EXIT_TIMEOUT_S = 8.0
_MAX_RETRY_DELAY_S = 60.0


class Supervisor:
    def __init__(self, setup: WorkerSetup, loads: LoadTable) -> None:
        self.index = setup.index
        self.control: ControlSocket | None = None
        """Set while the worker is ready."""
        self.weight_handed = 0
        self.restarts = 0
        self._setup = self._sent = setup
        """What the worker should have, and what it has been sent."""
        self._loads = loads
        # The front keeps the worker's end of this queue too, to take back what it leaves there.
        self._callers, self._their_callers = ControlSocket.pair()
        self._draining = False
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises `StartupError`."""
        first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep_running(first_start))
        await first_start

    def start_in_background(self) -> None:
        """For a server that is already open. A failure is logged, and the start is tried again."""
        self._task = asyncio.create_task(self._keep_running(None))

    def take(self, fd: int, handover: Handover) -> bool:
        """Send the worker a socket. False if it cannot have one now."""
        taken = self._callers.send(PacketKind.CALLER, pickle.dumps(handover), fd)
        self.weight_handed += taken * handover.weight
        return taken

    def take_back(self) -> list[tuple[socket.socket, Handover]]:
        """The sockets that the worker has not begun to serve."""
        packets = ControlSocket(self._their_callers).receive_waiting()
        waiting = [(packet.attached, pickle.loads(packet.payload)) for packet in packets]
        self.weight_handed -= sum(handover.weight for _, handover in waiting)
        return [(caller, handover) for caller, handover in waiting if caller]

    def replace_keys(self, keys: Keys) -> None:
        self._setup = dataclasses.replace(self._setup, keys=keys)
        self._send_changes()

    def replace_agents(self, agents: Agents) -> None:
        self._setup = dataclasses.replace(self._setup, agents=agents)
        self._send_changes()

    async def drain(self) -> None:
        """Let the worker's sessions finish, and wait for its exit.

        The worker keeps the drain's deadline, or is killed for its silence.
        """
        self._draining = True
        if self.control:
            await self.control.ask(PacketKind.DRAIN)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._callers.close()
        self._their_callers.close()

    def _send_changes(self) -> None:
        """What cannot go now goes at the worker's next heartbeat."""
        control, keys, agents = self.control, self._setup.keys, self._setup.agents
        if control is None:
            return
        if keys is not self._sent.keys and control.send(PacketKind.KEYS, pickle.dumps(keys)):
            self._sent = dataclasses.replace(self._sent, keys=keys)
        is_behind = agents is not self._sent.agents
        if is_behind and control.send_large(PacketKind.AGENTS, pickle.dumps(agents)):
            self._sent = dataclasses.replace(self._sent, agents=agents)

    async def _keep_running(self, first_start: asyncio.Future[None] | None) -> None:
        delay_s = 1.0
        while not self._draining:
            try:
                async with self._running() as control:
                    await _wait_ready(control)
                    if first_start and not first_start.done():
                        first_start.set_result(None)
                    delay_s = 1.0
                    if not self._draining:
                        await self._follow(control)
            except (StartupError, OSError) as error:
                if first_start and not first_start.done():
                    first_start.set_exception(StartupError(f"A worker did not start: {error}"))
                    return
                log.error("Worker %d did not start: %s", self.index, error)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    async def _follow(self, control: ControlSocket) -> None:
        log.info("Worker %d is ready", self.index)
        self.control, self.weight_handed, fate = control, 0, "stopped"
        try:
            self._send_changes()
            while await receive_with_timeout(SILENCE_TIMEOUT_S, control.receive):
                self._send_changes()
        except TimeoutError:
            fate = f"not answered for {SILENCE_TIMEOUT_S:g} s"
        finally:
            self.control = None
        self.restarts += 1
        log.error("Worker %d has %s. Its sessions are lost, and it will restart.", self.index, fate)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[ControlSocket]:
        async with contextlib.AsyncExitStack() as lifetime:
            control, theirs = ControlSocket.pair()
            lifetime.callback(control.close)
            with theirs:
                fds = theirs.fileno(), self._their_callers.fileno(), self._loads.fd
                process = await asyncio.create_subprocess_exec(
                    *_COMMAND, stdin=asyncio.subprocess.PIPE, pass_fds=fds, start_new_session=True
                )
            lifetime.push_async_callback(self._kill, process)
            assert process.stdin
            self._sent = self._setup
            process.stdin.write(pickle.dumps((self._setup, fds)))
            process.stdin.close()
            try:
                yield control
            except asyncio.CancelledError:
                # The worker tells its callers why their sessions end.
                control.finish()
                if not self._loads.read()[self.index].is_stale:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_EXIT_TIMEOUT_S):
                            await process.wait()
                raise

    async def _kill(self, process: asyncio.subprocess.Process) -> None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        self._loads.clear(self.index)


async def _wait_ready(control: ControlSocket) -> None:
    try:
        packet = await receive_with_timeout(START_TIMEOUT_S, control.receive)
    except TimeoutError:
        raise StartupError(f"it was not ready in {START_TIMEOUT_S:g} s.") from None
    if packet is None:
        raise StartupError("it exited. The log has the cause.")
    if packet.kind is PacketKind.FAULT:
        raise StartupError(packet.payload.decode())
