"""One process's share of the sessions, under the whole server's limit."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Callable

from antiphon_engine.contract.parts import Recogniser
from antiphon_server.hosting.workers.board import Board, Row
from antiphon_server.hosting.workers.channel import Channel
from antiphon_server.hosting.workers.tunnel import Relay
from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service, Unavailable
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Config
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.link import Farewell, Link

_SESSION_ID = re.compile(r"sess_w(?P<holder>[0-9]{1,2})_[a-z0-9]+")
_LAST_WORDS_S = 2.0


class MemberService(Service):
    """Its session ids carry its index, so that no table of sessions is needed anywhere."""

    def __init__(
        self,
        config: Config,
        recogniser: Recogniser | None,
        index: int,
        board: Board,
        send_tunnel: Callable[[int, socket.socket], bool],
    ) -> None:
        super().__init__(config, session_id_prefix=f"sess_w{index}", recogniser=recogniser)
        self._index = index
        self._board = board
        self._send_tunnel = send_tunnel
        self._sockets_closed = 0
        self._relays: set[asyncio.Future[None]] = set()
        self._drained_by_s: float | None = None

    @property
    def sessions_elsewhere(self) -> int:
        rows = enumerate(self._board.rows())
        return sum(row.sessions for index, row in rows if index != self._index)

    def open_session(self, settings: SessionSettings, dialect: Dialect) -> Runner:
        # Claim, then count. Two who want the last place may both lose it, but never both win.
        self.post(claimed=1)
        try:
            return super().open_session(settings, dialect)
        finally:
            self.post()

    async def _reattach(self, link: Link, request: SessionResume) -> Farewell | SessionResume:
        named = _SESSION_ID.fullmatch(request.session_id)
        holder = int(named["holder"]) if named else self._index
        rows = self._board.rows()
        if holder == self._index or holder >= len(rows) or not rows[holder].sessions:
            return await super()._reattach(link, request)
        channel, theirs = Channel.pair()
        with contextlib.closing(channel):
            with theirs:
                if not self._send_tunnel(holder, theirs):
                    raise Unavailable("server_full", "The server is too busy. Try again shortly.")
            self._relays.add(ended := asyncio.get_running_loop().create_future())
            try:
                return await Relay(link, channel, self.config.timeouts.unread_s).run(request)
            finally:
                self._relays.remove(ended)
                ended.set_result(None)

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

    def count_closed_socket(self) -> None:
        self._sockets_closed += 1
        self.post()

    def post(self, claimed: int = 0) -> None:
        sessions = self.open_sessions + claimed
        row = Row(sessions, self._sockets_closed, time.monotonic(), self._strain.is_high)
        self._board.post(self._index, row)

    def _is_short_of_cpu(self) -> bool:
        # All audio for the model passes through the front.
        return super()._is_short_of_cpu() or self._board.rows()[-1].short_of_cpu

    def _on_session_ending(self) -> None:
        self.post()
