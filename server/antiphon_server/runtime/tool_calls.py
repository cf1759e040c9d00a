"""Carries out a session's orders to its tools, each listing and call as a task."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from antiphon_server import mcp_client
from antiphon_server.session.tools.mcp_tool import McpTool, canonical_url
from antiphon_server.session.tools.port import Tick, ToolNews, ToolReturned, ToolsListed
from antiphon_server.setup.config import Config

if TYPE_CHECKING:
    from antiphon_server.mcp_client.connection import McpConnection

_TICK_S = 0.1


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    """What the operator allows the tools of every session."""

    listed_urls: frozenset[str]
    timeout_s: float
    max_result_chars: int

    @classmethod
    def of(cls, config: Config) -> Self:
        urls = frozenset(map(canonical_url, config.mcp_servers))
        return cls(urls, config.timeouts.tool_s, config.tool_result_chars)

    async def connect(
        self,
        server: McpTool,
        spawn: Callable[[Coroutine[None, None, None]], asyncio.Task[None]],
    ) -> "McpConnection":
        await mcp_client.load()
        from antiphon_server.mcp_client.connection import McpConnection

        return McpConnection(
            server, spawn, timeout_s=self.timeout_s, max_result_chars=self.max_result_chars
        )


class ToolCalls:
    def __init__(
        self,
        policy: ToolPolicy,
        tasks: asyncio.TaskGroup,
        tell: Callable[[ToolNews], object],
        tell_late: Callable[[ToolReturned], None],
        end_session: Callable[[], None],
    ) -> None:
        """`tell_late` gets each result that comes after `stop`."""
        self.listed_urls = policy.listed_urls
        self._policy = policy
        self._group = tasks
        self._tell = tell
        self._tell_late = tell_late
        self._end_session = end_session
        self._connections: dict[str, McpConnection] = {}
        self._calls: dict[str, set[asyncio.Task[None]]] = {}
        """By the server's id."""
        self._listings: set[asyncio.Task[None]] = set()
        self._ticking: asyncio.Task[None] | None = None
        self._stopped = False

    @property
    def is_calling(self) -> bool:
        return any(self._calls.values())

    def list_tools(self, server_id: str, server: McpTool) -> None:
        if not self._stopped:
            self._start(self._list(server_id, server), self._listings)

    def call(self, server_id: str, item_id: str, name: str, arguments: dict[str, Any]) -> None:
        call = self._call(self._connections[server_id], item_id, name, arguments)
        self._start(call, self._calls.setdefault(server_id, set()))

    def disconnect(self, server_id: str) -> None:
        if connection := self._connections.pop(server_id, None):
            self._group.create_task(_close(connection, self._calls.pop(server_id, set())))

    def tick_soon(self) -> None:
        if not (self._ticking or self._stopped):
            self._ticking = self._group.create_task(self._tick())

    def end_session(self) -> None:
        self._end_session()

    def stop(self) -> None:
        """A call runs on to its deadline, so that hanging up does not cut a booking in half."""
        self._stopped = True
        for task in filter(None, (self._ticking, *self._listings)):
            task.cancel()
        for server_id in list(self._connections):
            self.disconnect(server_id)

    def _start(self, work: Coroutine[None, None, None], kind: set[asyncio.Task[None]]) -> None:
        task = self._group.create_task(work)
        kind.add(task)
        task.add_done_callback(kind.discard)

    async def _list(self, server_id: str, server: McpTool) -> None:
        if server_id not in self._connections:
            connection = await self._policy.connect(server, self._group.create_task)
            self._connections[server_id] = connection
        self._tell(ToolsListed(server_id, await self._connections[server_id].list_tools()))

    async def _call(
        self, connection: "McpConnection", item_id: str, name: str, arguments: dict[str, Any]
    ) -> None:
        outcome = await connection.call(name, arguments)
        (self._tell_late if self._stopped else self._tell)(ToolReturned(item_id, outcome))

    async def _tick(self) -> None:
        await asyncio.sleep(_TICK_S)
        self._ticking = None
        self._tell(Tick())


async def _close(connection: "McpConnection", calls: set[asyncio.Task[None]]) -> None:
    if calls:
        await asyncio.wait(calls)
    connection.close()
