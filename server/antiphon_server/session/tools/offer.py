"""The tools that one reply may call, under the names that the model knows them by."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from antiphon_engine.contract.engine import HistoryEntry, NamedTool, Tool, ToolCall, ToolChoice
from antiphon_engine.contract.ids import new_id
from antiphon_server.session.events import Output
from antiphon_server.session.items import CallItem, ServerCallItem
from antiphon_server.session.response import ResponseOptions

# Chat APIs take a narrower set of names than MCP does.
_MAX_NAME_CHARS = 64
_UNFIT_FOR_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


@dataclass(frozen=True, slots=True)
class Route:
    """Where the server sends a call."""

    name: str
    server_label: str = ""
    server_id: str | None = None
    """None for a built-in tool."""
    needs_approval: bool = False


NO_SUCH_TOOL = Route("unknown")


@dataclass(frozen=True, slots=True)
class Offer:
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = "auto"
    note: str = ""
    """What the model must know of its tools, besides its instructions."""
    routes: Mapping[str, Route] = field(default_factory=dict)
    client_names: Container[str] | None = None
    """In an agent's session, the only calls that the client is told of."""
    run: Callable[[Output, Route], None] = lambda _output, _route: None
    """Takes each call for the server once the model has written all of it."""

    def route_of(self, offered_name: str) -> Route:
        return self.routes.get(offered_name, NO_SUCH_TOOL)

    def is_for_server(self, offered_name: str) -> bool:
        if self.client_names is None:
            return offered_name in self.routes
        return offered_name not in self.client_names

    def narrowed_to(self, server_label: str, name: str | None) -> "Offer":
        """Make the model call one server, or one of its tools. Where it has none, call nothing."""
        routes = {
            offered_name: route
            for offered_name, route in self.routes.items()
            if route.server_id and route.server_label == server_label and name in (None, route.name)
        }
        tools = tuple(tool for tool in self.tools if tool.name in routes)
        choice: ToolChoice = NamedTool(tools[0].name) if len(tools) == 1 else "required"
        return replace(self, tools=tools, routes=routes, choice=choice if tools else "none")

    def new_item(self, call: ToolCall) -> CallItem | ServerCallItem:
        if not self.is_for_server(call.name):
            return CallItem(new_id("item"), call.call_id, call.name, "", "in_progress")
        route = self.route_of(call.name)
        return ServerCallItem(
            id=new_id("item"),
            call_id=call.call_id,
            server_label=route.server_label,
            name=route.name,
            offered_name=call.name,
            is_private=self.client_names is not None,
        )


class ToolOffers(Protocol):
    """What replies need to know of the server's tools."""

    @property
    def is_working(self) -> bool: ...
    def is_ready_for(self, options: ResponseOptions) -> bool: ...
    def offer(self, options: ResponseOptions, history: Sequence[HistoryEntry]) -> Offer: ...


def free_name(server_label: str, name: str, taken: Container[str]) -> str:
    """A tool's own name where that can be used, or else one that holds its server's label."""
    own, labelled = (
        _UNFIT_FOR_A_NAME.sub("_", text)[:_MAX_NAME_CHARS]
        for text in (name, f"{server_label}_{name}")
    )
    chosen, number = (labelled if own in taken else own), 1
    while chosen in taken:
        number += 1
        chosen = f"{labelled[: _MAX_NAME_CHARS - 5]}_{number}"
    return chosen
