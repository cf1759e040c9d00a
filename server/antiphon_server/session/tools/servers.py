"""The MCP servers that a session has named, and the tools that each has listed."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from antiphon_engine.contract.ids import new_id
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import ListedTool, ToolError, ToolListItem
from antiphon_server.session.limits import MAX_MCP_SERVERS
from antiphon_server.session.settings import NamedMcp, SessionSettings
from antiphon_server.session.tools.mcp_tool import McpTool
from antiphon_server.session.tools.port import ToolPort

# A response may bring as many again as its session has.
_MAX_REMEMBERED = 2 * MAX_MCP_SERVERS


@dataclass(slots=True, eq=False)
class Server:
    id: str
    definition: McpTool
    listing: ToolListItem
    asked_at_s: float = 0.0
    has_failed: bool = False
    """Its last listing that came to an end did so in an error."""

    @property
    def is_listing(self) -> bool:
        return self.listing.status == "in_progress"


class McpServers:
    """A definition is remembered, so that a later request can name it by its label alone."""

    def __init__(self, context: Context, port: ToolPort) -> None:
        self._context = context
        self._port = port
        self._servers: list[Server] = []
        """The most recently named comes last."""

    @property
    def has_failures(self) -> bool:
        return any(server.listing.error for server in self._servers)

    def knows(self, server_id: str) -> bool:
        return any(server.id == server_id for server in self._servers)

    def named_by(self, settings: SessionSettings) -> Iterator[Server]:
        return filter(None, map(self._find, settings.mcp_tools))

    def check(self, settings: SessionSettings, param: str) -> None:
        """Raises `Refused`."""
        labels = [server.listing.server_label for server in self._servers]
        check_addresses(settings, self._port.listed_urls, param, labels)
        is_new = any(self._find(tool) is None for tool in settings.mcp_tools)
        if is_new and sum(server.is_listing for server in self._servers) > MAX_MCP_SERVERS:
            message = "Too many MCP servers are still listing their tools."
            raise Refused("too_many_mcp_servers", message, f"{param}.tools")

    def connect(self, settings: SessionSettings, retry_after_s: float = 0) -> None:
        """For settings that `check` has passed: list each new server, and each that has failed."""
        for tool in settings.mcp_tools:
            if server := self._find(tool):
                self._servers.remove(server)
                is_due = self._context.now_s - server.asked_at_s >= retry_after_s
                if server.listing.error and is_due:
                    server.listing = self._new_listing(tool)
                    self._list(server)
            else:
                server = Server(new_id("mcp"), tool, self._new_listing(tool))
                self._list(server)
            self._servers.append(server)
        self._forget_oldest(keep=[*self.named_by(settings), *self.named_by(self._context.settings)])

    def on_listed(self, server_id: str, outcome: tuple[ListedTool, ...] | ToolError) -> None:
        server = next((s for s in self._servers if s.id == server_id and s.is_listing), None)
        if server is None:
            return
        server.has_failed = isinstance(outcome, ToolError)
        if isinstance(outcome, ToolError):
            server.listing = replace(server.listing, status="incomplete", error=outcome)
        else:
            server.listing = replace(
                server.listing, status="completed", tools=outcome, size_chars=len(str(outcome))
            )
        self._context.emit(events.ToolListingEnded(server.listing))
        if not server.listing.is_private:
            self._context.finish(server.listing)

    def _find(self, tool: McpTool) -> Server | None:
        for server in reversed(self._servers):
            is_recalled = not tool.server_url and tool.server_label == server.listing.server_label
            if is_recalled or tool == server.definition:
                return server
        return None

    def _new_listing(self, tool: McpTool) -> ToolListItem:
        is_private = self._context.settings.agent is not None
        return ToolListItem(new_id("item"), tool.server_label, is_private=is_private)

    def _list(self, server: Server) -> None:
        context, item = self._context, server.listing
        server.asked_at_s = context.now_s
        if not item.is_private:
            context.conversation.insert(item)
            context.emit(events.ItemAdded(item, context.conversation.previous_id(item.id)))
        context.emit(events.ToolListingStarted(item))
        self._port.list_tools(server.id, server.definition)

    def _forget_oldest(self, keep: list[Server]) -> None:
        unused = [server for server in self._servers if not (server in keep or server.is_listing)]
        for server in unused[: max(0, len(self._servers) - _MAX_REMEMBERED)]:
            self._servers.remove(server)
            self._port.disconnect(server.id)


def check_addresses(
    settings: SessionSettings, listed_urls: Container[str], param: str, labels: Container[str] = ()
) -> None:
    """Each MCP tool needs a listed address, or one of `labels`. Raises `Refused`."""
    own_urls = settings.agent.mcp_urls if settings.agent else ()
    for index, tool in enumerate(settings.tools):
        if not isinstance(tool, McpTool):
            continue
        url, where = tool.server_url, f"{param}.tools[{index}].server_url"
        if url is None and tool.server_label not in labels:
            message = f"Missing '{where}': this session has no earlier server with that label."
            raise Refused("missing_required_parameter", message, where)
        if url is not None and url not in listed_urls and url not in own_urls:
            message = f"Invalid '{where}': the operator has not listed it in --mcp-servers."
            raise Refused("mcp_server_not_allowed", message, where)
    choice = settings.tool_choice
    if isinstance(choice, NamedMcp) and not any(
        tool.server_label == choice.server_label for tool in settings.mcp_tools
    ):
        where = f"{param}.tool_choice.server_label"
        raise Refused("invalid_value", f"Invalid '{where}': no MCP tool has that label.", where)
