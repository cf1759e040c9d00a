"""What `antiphon doctor` says of the tools that the server would run."""

import asyncio
import contextlib
from collections.abc import Iterator

from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents.folder import AgentFolder
from antiphon_server.agents.tool_fields import mcp_tools
from antiphon_server.runtime.tool_calls import ToolPolicy
from antiphon_server.session.agent import Agent
from antiphon_server.session.items import ListedTool, ToolError
from antiphon_server.session.tools.mcp_tool import McpTool, ToolFilter
from antiphon_server.setup.checks import Finding
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import choose_engine

_SUBJECT = "MCP server"
_WANTS_CREDENTIALS = (401, 403)


def examine_tools(config: Config) -> Iterator[Finding]:
    """Lists each MCP server's tools, and calls none."""
    policy, agents = ToolPolicy.of(config), list(_sound_agents(config))
    for url in sorted(policy.listed_urls):
        outcome = asyncio.run(_list(policy, McpTool(type="mcp", server_label="-", server_url=url)))
        place = url.partition("?")[0]
        if isinstance(outcome, ToolError) and outcome.code in _WANTS_CREDENTIALS:
            yield Finding("ok", _SUBJECT, f"{place} answers, and wants a client's credentials")
        elif isinstance(outcome, ToolError) and outcome.type == "protocol_error":
            yield Finding("note", _SUBJECT, f"{place}: {outcome.message}")
        else:
            yield _finding(place, outcome)
    for agent in agents:
        for server in mcp_tools(agent.session):
            place = f"{server.server_label}, of the agent {agent.name}"
            outcome = asyncio.run(_list(policy, server))
            yield _finding(place, outcome)
            if not isinstance(outcome, ToolError) and (lacking := _lacking(server, outcome)):
                yield Finding("FAULT", _SUBJECT, f"{place}, has no tool {', '.join(lacking)}")
    has_tools = config.mcp_servers or any(a.mcp_urls or a.end_call or a.transfer for a in agents)
    if has_tools and not config.llm_url and choose_engine(config)[0] != "sim":
        yield Finding("FAULT", "tools", "Only a chat server at --llm-url can call them.")


def _sound_agents(config: Config) -> Iterator[Agent]:
    """`examine_agents` reports the others."""
    if config.agents:
        folder = AgentFolder(config.agents)
        for name, path in folder.list_files().paths.items():
            with contextlib.suppress(StartupError):
                yield folder.load_one(name, path)


async def _list(policy: ToolPolicy, server: McpTool) -> tuple[ListedTool, ...] | ToolError:
    async with asyncio.TaskGroup() as tasks:
        with contextlib.closing(await policy.connect(server, tasks.create_task)) as connection:
            return await connection.list_tools()


def _finding(place: str, outcome: tuple[ListedTool, ...] | ToolError) -> Finding:
    if isinstance(outcome, ToolError):
        return Finding("FAULT", _SUBJECT, f"{place}: {outcome.message}")
    return Finding("ok", _SUBJECT, f"{place}: {', '.join(t.name for t in outcome) or 'no tools'}")


def _lacking(server: McpTool, tools: tuple[ListedTool, ...]) -> list[str]:
    allowed = server.allowed_tools
    names = allowed.tool_names if isinstance(allowed, ToolFilter) else allowed
    return sorted(set(names or ()) - {tool.name for tool in tools})
