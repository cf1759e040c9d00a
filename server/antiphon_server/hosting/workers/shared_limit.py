"""One process's share of the sessions, under the whole server's limits."""

import asyncio
import time
from collections.abc import Coroutine

from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.hosting.owners import SessionOwner, session_id_prefix
from antiphon_server.hosting.workers.load_table import Load, LoadTable
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import ApiKey, Keys

_LAST_WORDS_S = 2.0


class SharedLimitService(Service):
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
        super().__init__(config, session_id_prefix=prefix, hosts=hosts, keys=keys)
        self.index = index
        self._loads = loads
        self._sockets_closed = 0
        self._relays: set[asyncio.Task[None]] = set()
        self._drained_by_s: float | None = None

    @property
    def sessions_elsewhere(self) -> int:
        loads = enumerate(self._loads.read())
        return sum(load.sessions for index, load in loads if index != self.index)

    def keep_relay(self, relaying: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(relaying)
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)

    async def drain(self) -> None:
        """Also waits for what other processes' sessions still have to say through this one."""
        allowed_s = self.config.timeouts.drain_s + _LAST_WORDS_S
        self._drained_by_s = self._drained_by_s or time.monotonic() + allowed_s
        await super().drain()
        if self._relays:
            await asyncio.wait(self._relays, timeout=self._drained_by_s - time.monotonic())

    async def aclose(self) -> None:
        await super().aclose()
        if self._relays:
            await asyncio.wait(self._relays, timeout=_LAST_WORDS_S)
        for task in self._relays:
            task.cancel()

    def count_closed_socket(self) -> None:
        self._sockets_closed += 1
        self.post()

    def post(self, claimed: int = 0) -> None:
        sessions = self._callers_by_key.total() + claimed
        load = Load(sessions, self._sockets_closed, time.monotonic(), self._strain.is_high)
        self._loads.post(self.index, load)

    def admit(self, key_name: str, *, upload: bool = False) -> ApiKey:
        key = self.keys.get(key_name)
        if upload or key is None:
            return super().admit(key_name, upload=upload)
        # Claim, then count. Two who want the last place may both lose it, but never both win.
        self._post_with(key, claimed=1)
        try:
            return super().admit(key_name)
        except Refused:
            self._post_with(key)
            raise

    def _count_callers(self, key: ApiKey) -> int:
        counts = enumerate(self._loads.read_for_key(key.number))
        elsewhere = sum(sessions for index, sessions in counts if index != self.index)
        return super()._count_callers(key) + elsewhere

    def _add_sessions(self, key: ApiKey, change: int, upload: bool) -> None:
        super()._add_sessions(key, change, upload)
        self._post_with(key)

    def _post_with(self, key: ApiKey, claimed: int = 0) -> None:
        self._loads.post_for_key(self.index, key.number, self._callers_by_key[key.name] + claimed)
        self.post(claimed)
