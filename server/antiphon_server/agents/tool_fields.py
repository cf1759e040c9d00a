"""What an agent's file says about tools: its MCP servers, and where it may transfer a call."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from antiphon_server.session.agent import TARGET_URI, TransferTarget
from antiphon_server.session.settings import SessionSettings
from antiphon_server.session.tools.mcp_tool import McpTool
from antiphon_server.setup.yaml_file import (
    Fields,
    Items,
    Mistake,
    Pairs,
    Scalar,
    Value,
    fields_of,
    is_null,
    validated,
)

_ENVIRONMENT_PLACE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def _uri(text: str) -> str:
    if not TARGET_URI.fullmatch(text):
        raise ValueError("Expected an address such as sip:desk@pbx.example or tel:+15555550100.")
    return str(text)


class _Target(Fields, frozen=True):
    to: Annotated[str, AfterValidator(_uri)]
    description: str = Field(default="", max_length=1000)

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        fields = Pairs({Scalar("to"): text})
        fields.line = text.line
        return fields


def read_targets(value: Value) -> dict[str, TransferTarget]:
    """Raises `Mistake`."""
    targets = {}
    for name, written in fields_of(value).items():
        if not name.strip():
            raise Mistake(name.line, "A target needs a name.")
        target = validated(_Target, written)
        targets[str(name)] = TransferTarget(target.to, target.description.strip())
    return targets


def complete_mcp_tools(tools: Any, written: Value | None) -> None:
    """Give each MCP tool its default, and its values from the environment. Raises `Mistake`."""
    if not isinstance(written, Items):
        return
    for tool, entry in zip(tools, written, strict=True):
        if not isinstance(entry, Pairs):
            continue
        if tool.get("type") != "mcp":
            if "server_url" in tool:
                raise Mistake(entry.line, "An MCP server needs `type: mcp`.")
            continue
        if not tool.get("server_url"):
            raise Mistake(entry.line, "This needs `server_url:`.")
        # Nobody on a telephone could approve a call.
        tool["require_approval"] = tool.get("require_approval") or "never"
        for name, value in entry.items():
            if name in ("server_url", "authorization") and not is_null(value):
                tool[name] = _expanded(value)
            elif name == "headers":
                tool[name] = {str(key): _expanded(part) for key, part in fields_of(value).items()}


def mcp_tools(session: Mapping[str, Any]) -> list[McpTool]:
    """Those of a `session` that has been checked."""
    return SessionSettings(tools=session.get("tools", [])).mcp_tools


def mcp_urls(session: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(tool.server_url for tool in mcp_tools(session) if tool.server_url)


def _expanded(value: Value) -> str:
    def look_up(place: re.Match[str]) -> str:
        if not (found := os.environ.get(place[1], "").strip()):
            raise Mistake(value.line, f"The environment variable {place[1]} is not set.")
        return found

    return _ENVIRONMENT_PLACE.sub(look_up, validated(str, value))
