"""The process that owns the port and the model. It answers HTTP, uploads included, and keeps a
caller's socket only when no worker can take it."""

import asyncio
import contextlib
import pickle
import socket
import sys

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.embedded import EmbeddedVoxtral
from antiphon_server.hosting.workers.board import Board
from antiphon_server.hosting.workers.channel import Kind
from antiphon_server.hosting.workers.member import MemberService
from antiphon_server.hosting.workers.metrics import FRONT, MergedMetrics
from antiphon_server.hosting.workers.supervisor import Supervisor
from antiphon_server.hosting.workers.tunnel import hold
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import build_voxtral, choose_engine

_SCRAPE_TIMEOUT_S = 3.0


class FrontService(MemberService):
    def __init__(self, config: Config) -> None:
        engine, reason = choose_engine(config)
        if engine not in ("voxtral", "sim"):
            raise StartupError(
                f"--workers is for the voxtral and sim engines. This is {engine}, because {reason}."
            )
        if sys.platform != "linux":
            raise StartupError("--workers needs Linux.")
        recogniser = build_voxtral(config) if engine == "voxtral" else None
        board = Board.create(config.workers)
        super().__init__(config, recogniser, config.workers, board, self._pass_tunnel)
        voxtral = recogniser if isinstance(recogniser, EmbeddedVoxtral) else None
        self._tunnels: set[asyncio.Task[None]] = set()
        self._workers = [
            Supervisor(config, index, board, voxtral, self._pass_tunnel)
            for index in range(config.workers)
        ]

    def hand_over(self, fd: int, handshake: bytes) -> bool:
        """Give a caller's socket to the worker that has the fewest, of those that keep up."""
        self.post()
        rows = self._board.rows()

        def load(worker: Supervisor) -> tuple[bool, bool, int]:
            row = rows[worker.index]
            return row.is_stale, row.short_of_cpu, worker.sockets_handed - row.sockets_closed

        for worker in sorted(self._workers, key=load):
            if self.started and worker.channel and worker.channel.send(Kind.CALLER, handshake, fd):
                worker.sockets_handed += 1
                return True
        return False

    async def scrape(self) -> Collector:
        scraped = await asyncio.gather(*map(_scrape, self._workers))
        by_process = {str(index): families for index, families in enumerate(scraped)}
        by_process[FRONT] = list(self.metrics.registry.collect())
        return MergedMetrics(by_process, sum(worker.restarts for worker in self._workers))

    async def drain(self) -> None:
        # A caller may resume through a worker that has drained, so each is asked a second time.
        for _ in range(2):
            await asyncio.gather(super().drain(), *(worker.drain() for worker in self._workers))

    async def aclose(self) -> None:
        # While the workers can still pass on the last events of any session here.
        self._end_sessions()
        try:
            await asyncio.gather(*(worker.aclose() for worker in self._workers))
        finally:
            await super().aclose()
            for task in self._tunnels:
                task.cancel()

    async def _load(self) -> None:
        # One after the other, so that a first start downloads each model once.
        await super()._load()
        await asyncio.gather(*(worker.start() for worker in self._workers))

    def _pass_tunnel(self, holder: int, tunnel: socket.socket) -> bool:
        if holder < len(self._workers):
            channel = self._workers[holder].channel
            return channel is not None and channel.send(Kind.TUNNEL, fd=tunnel.fileno())
        task = asyncio.create_task(hold(self, tunnel.dup()))
        self._tunnels.add(task)
        task.add_done_callback(self._tunnels.discard)
        return True


async def _scrape(worker: Supervisor) -> list[Metric]:
    """A worker that is down or late is left out."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
            if worker.channel and (answer := await worker.channel.ask(Kind.METRICS)):
                return list(pickle.loads(answer))
    return []
