"""The session's orders to whatever runs its tools, and the news that comes back."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from antiphon_server.session.items import ListedTool, ToolError
from antiphon_server.session.tools.mcp_tool import McpTool


class ToolPort(Protocol):
    """None of these waits, and none calls back in."""

    listed_urls: frozenset[str]
    """The MCP addresses that the operator lets every client name."""

    def list_tools(self, server_id: str, server: McpTool) -> None:
        """Connect if need be. `ToolsListed` follows."""

    def call(self, server_id: str, item_id: str, name: str, arguments: dict[str, Any]) -> None:
        """Call a tool of a server that has been listed. `ToolReturned` follows."""

    def disconnect(self, server_id: str) -> None:
        """Close a connection once its calls have ended."""

    def tick_soon(self) -> None:
        """One `Tick` follows in a moment, however often this is asked."""

    def end_session(self) -> None: ...


@dataclass(frozen=True, slots=True)
class ToolsListed:
    server_id: str
    outcome: tuple[ListedTool, ...] | ToolError


@dataclass(frozen=True, slots=True)
class ToolReturned:
    item_id: str
    outcome: str | ToolError


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has gone by."""


ToolNews: TypeAlias = ToolsListed | ToolReturned | Tick
