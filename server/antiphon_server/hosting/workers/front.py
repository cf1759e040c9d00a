"""The process that owns the port and the model. It answers HTTP, uploads included, and keeps a
caller's socket or call only when no worker can take it."""

import asyncio
import contextlib
import dataclasses
import logging
import pickle
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.middleware import Middleware

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.agents.folder import Agents
from antiphon_server.hosting.workers.control import HEARTBEAT_S, Handover, PacketKind, WorkerSetup
from antiphon_server.hosting.workers.handover import ForwardCalls, FrontProtocol
from antiphon_server.hosting.workers.load_table import Load, LoadTable
from antiphon_server.hosting.workers.member import PoolMember, webrtc_share
from antiphon_server.hosting.workers.metrics import MetricsPage, SummedMetrics
from antiphon_server.hosting.workers.supervisor import Supervisor
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import Keys
from antiphon_server.setup.registry import choose_engine
from antiphon_server.setup.sizing import workers_for, workers_for_calls

log = logging.getLogger(__name__)

_SCRAPE_TIMEOUT_S = 3.0


class Front:
    def __init__(self, config: Config, workers: int, replica: str | None = None) -> None:
        """With no --workers, only as many of `workers` start as the sessions and calls need."""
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
        self.webrtc_ports = self._member.webrtc_ports
        # After the worker's own deadline for a body, which gives the better reason.
        forwarding = Middleware(ForwardCalls, self.hand_over, 2 * config.timeouts.http_s)
        self.middleware: Sequence[Middleware] = [forwarding]
        self.service.key_listeners.append(self._pass_on_keys)
        self.service.agents.listeners.append(self._pass_on_agents)
        self._workers: list[Supervisor] = []
        self._summed = SummedMetrics()
        self._tending: asyncio.Task[None] | None = None

    def socket_protocol(self, **options: Any) -> FrontProtocol:
        return FrontProtocol(self._member, self.hand_over, **options)

    def hand_over(self, fd: int, handover: Handover) -> bool:
        """Give a socket to a worker. False leaves it with the front."""
        named = handover.worker
        if named is None:
            able = self._able_workers() if self.service.started else []
            if handover.is_webrtc_offer:
                with_ports = self._workers_with_ports
                able = [worker for worker in able if worker.index < with_ports]
            return any(worker.take(fd, handover) for worker in able)
        if named >= len(self._workers) or not self._workers[named].control:
            return False
        # If the worker is too busy the socket closes, since the front would call the session lost.
        self._workers[named].take(fd, handover)
        return True

    async def start(self) -> None:
        service, most = self.service, self._loads.workers
        # One after the other, so that a first start downloads each model once.
        await service.load()
        count = service.config.workers or min(most, workers_for(service.admission.max_sessions))
        await asyncio.gather(*(self._add_worker().start() for _ in range(count)))
        self._tending = asyncio.create_task(self._tend_workers())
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
        if self._tending:
            self._tending.cancel()
        try:
            await asyncio.gather(*(worker.aclose() for worker in self._workers))
        finally:
            await self._member.aclose()

    def _pass_on_keys(self, keys: Keys) -> None:
        for worker in self._workers:
            worker.replace_keys(keys)

    def _pass_on_agents(self, agents: Agents) -> None:
        for worker in self._workers:
            worker.replace_agents(agents)

    @property
    def _workers_with_ports(self) -> int:
        """So many can take WebRTC calls, and they are the first."""
        config, most = self.service.config, self._loads.workers
        with_ports = sum(bool(webrtc_share(config, index, most)) for index in range(most))
        return with_ports if self.webrtc_ports else 0

    def _add_worker(self) -> Supervisor:
        if self.webrtc_ports and len(self._workers) == self._workers_with_ports:
            log.warning(
                "Only %d of the workers can take WebRTC calls. Give --webrtc-ports one port for "
                "each, and one more.",
                self._workers_with_ports,
            )
        # A worker finds its rows in the table of loads by this number. It reads no agent's file.
        config = dataclasses.replace(self.service.config, workers=self._loads.workers, agents=None)
        hosts, keys = dataclasses.replace(self._hosts, in_worker=True), self.service.admission.keys
        agents = self.service.agents.by_name
        setup = WorkerSetup(config, self._replica, len(self._workers), hosts, keys, agents)
        self._workers.append(Supervisor(setup, self._loads))
        return self._workers[-1]

    async def _tend_workers(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S / 2)
            self._rescue_callers()
            if not self.service.unhealthy():
                self._add_workers_for_calls()

    def _rescue_callers(self) -> None:
        """Move those who wait for a frozen or dead worker. With no other, they go on waiting."""
        able = self._able_workers()
        for worker in self._workers:
            for caller, handover in worker.take_back() if able and worker not in able else ():
                with caller:
                    self.hand_over(caller.fileno(), handover)

    def _add_workers_for_calls(self) -> None:
        """Only once the calls come, since they need far more workers than sockets do."""
        self._member.post_load()
        loads = self._loads.read()
        call_weight = sum(load.call_weight for load in loads)
        sockets = sum(_open_weight(worker, loads) for worker in self._workers if worker.control)
        wanted = min(workers_for_calls(call_weight, sockets), self._loads.workers)
        while len(self._workers) < wanted:
            log.info("Starting worker %d, for the calls that have come", len(self._workers))
            self._add_worker().start_in_background()

    def _able_workers(self) -> list[Supervisor]:
        """Those with a heartbeat, by how much they carry, and last if they do not keep up."""
        loads = self._loads.read()

        def rank(worker: Supervisor) -> tuple[bool, int]:
            load = loads[worker.index]
            return load.short_of_cpu, _open_weight(worker, loads) + load.call_weight

        alive = (w for w in self._workers if w.control and not loads[w.index].is_stale)
        return sorted(alive, key=rank)


def _open_weight(worker: Supervisor, loads: list[Load]) -> int:
    return worker.weight_handed - loads[worker.index].weight_closed


async def _scrape(worker: Supervisor) -> list[Metric]:
    """A worker that is down or late is left out."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
            if worker.control and (answer := await worker.control.ask(PacketKind.METRICS)):
                return list(pickle.loads(zlib.decompress(answer)))
    return []
