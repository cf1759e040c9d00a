"""What the front and a worker have in common."""

import asyncio
import time
from collections.abc import Coroutine

from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.hosting.owners import SessionOwner, session_id_prefix
from antiphon_server.hosting.server import SingleProcess
from antiphon_server.hosting.workers.control import Handover
from antiphon_server.hosting.workers.load_table import Load, LoadTable, SharedLoadBoard
from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import Keys
from antiphon_server.transports.webrtc.port_pool import PortPool, share_of

_LAST_EVENTS_S = 2.0


def webrtc_share(config: Config, index: int, workers: int) -> range:
    """The ports are dealt out in turn, so that no process can leave another without any.

    The front has the last index and the first port, since it takes calls while no worker runs.
    """
    return share_of(config.webrtc_ports, (index + 1) % (workers + 1), workers + 1)


class PoolMember(SingleProcess):
    """One of a server's processes: a service under the shared limits, and its relayed sockets."""

    def __init__(
        self,
        config: Config,
        hosts: ModelHosts,
        replica: str | None,
        index: int,
        loads: LoadTable,
        keys: Keys | None = None,
    ) -> None:
        prefix = session_id_prefix(SessionOwner(replica, index))
        board = SharedLoadBoard(loads, index)
        super().__init__(
            Service(config, session_id_prefix=prefix, hosts=hosts, keys=keys, board=board)
        )
        self.index = index
        self.webrtc_ports = PortPool(webrtc_share(config, index, loads.workers))
        self._loads = loads
        self._weight_closed = 0
        self._relays: set[asyncio.Task[None]] = set()
        self._drained_by_s: float | None = None

    def keep_relay(self, relaying: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(relaying)
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)

    async def drain(self) -> None:
        """Also waits for what other processes' sessions still have to say through this one."""
        allowed_s = self.service.config.timeouts.drain_s + _LAST_EVENTS_S
        self._drained_by_s = self._drained_by_s or time.monotonic() + allowed_s
        await super().drain()
        if self._relays:
            await asyncio.wait(self._relays, timeout=self._drained_by_s - time.monotonic())

    async def aclose(self) -> None:
        await super().aclose()
        if self._relays:
            await asyncio.wait(self._relays, timeout=_LAST_EVENTS_S)
        for task in self._relays:
            task.cancel()

    def count_closed(self, handover: Handover) -> None:
        self._weight_closed += handover.weight
        self.post_load()

    def post_load(self) -> None:
        admission, now_s = self.service.admission, time.monotonic()
        load = Load(self._weight_closed, now_s, admission.call_weight, admission.loop_lag.is_high)
        self._loads.post(self.index, load)
