"""The process that owns the port and the model. It answers HTTP, uploads included, and keeps a
caller's socket only when no worker can take it."""

import asyncio
import contextlib
import dataclasses
import pickle
import re
import sys
import zlib
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.hosting.owners import worker_named_in
from antiphon_server.hosting.workers.control import HEARTBEAT_S, PacketKind, WorkerSetup
from antiphon_server.hosting.workers.handover import FrontProtocol
from antiphon_server.hosting.workers.load_table import LoadTable
from antiphon_server.hosting.workers.member import PoolMember
from antiphon_server.hosting.workers.metrics import MetricsPage, SummedMetrics
from antiphon_server.hosting.workers.supervisor import Supervisor
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import Keys
from antiphon_server.setup.registry import choose_engine
from antiphon_server.setup.sizing import workers_for

_SIDEBAND = re.compile(rb"[^\r]*[?&]call_id=")
_SCRAPE_TIMEOUT_S = 3.0


class Front:
    def __init__(self, config: Config, workers: int, replica: str | None = None) -> None:
        """With no --workers, only as many of `workers` start as the model's sessions need."""
        engine, reason = choose_engine(config)
        if engine not in ("voxtral", "sim"):
            raise StartupError(
                f"--workers is for the voxtral and sim engines. This is {engine}, because {reason}."
            )
        if sys.platform != "linux":
            raise StartupError("--workers needs Linux.")
        self._hosts, self._replica = ModelHosts(), replica
        self._loads = LoadTable.create(workers)
        self._member = PoolMember(config, self._hosts, replica, workers, self._loads)
        self.service = self._member.service
        self.service.key_listeners.append(self._pass_on_keys)
        self._workers: list[Supervisor] = []
        self._summed = SummedMetrics()
        self._rescuing: asyncio.Task[None] | None = None

    def socket_protocol(self, **options: Any) -> FrontProtocol:
        return FrontProtocol(self._member, self.hand_over, **options)

    def hand_over(self, fd: int, handshake: bytes) -> bool:
        """Give a caller's socket to a worker. False leaves it with the front."""
        if _SIDEBAND.match(handshake):
            return False  # A WebRTC call begins with an HTTP request, so it is here.
        named = worker_named_in(handshake)
        if named is None:
            able = self._able_workers() if self.service.started else []
            return any(worker.take(fd, handshake) for worker in able)
        if named >= len(self._workers) or not self._workers[named].control:
            return False
        # If the worker is too busy the socket closes, since the front would call the session lost.
        self._workers[named].take(fd, handshake)
        return True

    async def start(self) -> None:
        service, most = self.service, self._member.index
        # One after the other, so that a first start downloads each model once.
        await service.load()
        count = service.config.workers or min(most, workers_for(service.admission.max_sessions))
        # A worker finds its rows in the table of loads by this number.
        config = dataclasses.replace(service.config, workers=most)
        hosts, keys = dataclasses.replace(self._hosts, in_worker=True), service.admission.keys
        self._workers = [
            Supervisor(WorkerSetup(config, self._replica, index, hosts, keys), self._loads)
            for index in range(count)
        ]
        await asyncio.gather(*(worker.start() for worker in self._workers))
        self._rescuing = asyncio.create_task(self._rescue_callers())
        service.open()

    async def scrape(self) -> Collector:
        restarts = [worker.restarts for worker in self._workers]
        scraped = await asyncio.gather(*map(_scrape, self._workers))
        front = list(self.service.metrics.registry.collect())
        return MetricsPage(self._summed.of(front, scraped, restarts), sum(restarts))

    async def drain(self) -> None:
        # A caller may resume through a worker that has drained, so each is asked a second time.
        for _ in range(2):
            await asyncio.gather(
                self._member.drain(), *(worker.drain() for worker in self._workers)
            )

    async def aclose(self) -> None:
        # While the workers can still pass on the last events of any session here.
        self.service.end_sessions()
        if self._rescuing:
            self._rescuing.cancel()
        try:
            await asyncio.gather(*(worker.aclose() for worker in self._workers))
        finally:
            await self._member.aclose()

    def _pass_on_keys(self, keys: Keys) -> None:
        for worker in self._workers:
            worker.replace_keys(keys)

    async def _rescue_callers(self) -> None:
        """Move those who wait for a frozen or dead worker. With no other, they go on waiting."""
        while True:
            await asyncio.sleep(HEARTBEAT_S / 2)
            able = self._able_workers()
            for worker in self._workers:
                for packet in worker.take_back() if able and worker not in able else ():
                    if packet.attached:
                        with packet.attached as caller:
                            self.hand_over(caller.fileno(), packet.payload)

    def _able_workers(self) -> list[Supervisor]:
        """Those with a heartbeat, by their number of sockets, and last if they do not keep up."""
        loads = self._loads.read()

        def rank(worker: Supervisor) -> tuple[bool, int]:
            load = loads[worker.index]
            return load.short_of_cpu, worker.sockets_handed - load.sockets_closed

        alive = (w for w in self._workers if w.control and not loads[w.index].is_stale)
        return sorted(alive, key=rank)


async def _scrape(worker: Supervisor) -> list[Metric]:
    """A worker that is down or late is left out."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
            if worker.control and (answer := await worker.control.ask(PacketKind.METRICS)):
                return list(pickle.loads(zlib.decompress(answer)))
    return []
