"""Joins a session's MCP servers, its calls and its built-in tools to its replies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from antiphon_engine.contract.engine import FunctionCall, HistoryEntry, Message, NamedTool, Tool
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import history_of
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import (
    ApprovalItem,
    CallItem,
    Item,
    MessageItem,
    ResultItem,
    ServerCallItem,
)
from antiphon_server.session.limits import MAX_TOOL_ROUNDS
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.response import ResponseOptions
from antiphon_server.session.settings import FunctionTool, NamedMcp, SessionSettings
from antiphon_server.session.tools.built_in import BuiltInTools
from antiphon_server.session.tools.calls import Call, ServerCalls
from antiphon_server.session.tools.offer import NO_SUCH_TOOL, Offer, Route, free_name
from antiphon_server.session.tools.port import ToolNews, ToolPort, ToolReturned, ToolsListed
from antiphon_server.session.tools.servers import McpServers

_NO_PARAMETERS = {"type": "object", "properties": {}}
# A reply without its tools would be a wrong one, so it is worth a short wait.
_LISTING_WAIT_S = 2.0
_RETRY_LISTING_S = 5.0
_HOLD_AFTER_S = 1.0
_HOLD_AGAIN_S = 10.0
_UNREACHABLE = "(The tools of {} cannot be reached at present. If they are needed, say so.)"


class ServerTools:
    """A client's MCP tools are in its items and events. An agent's are private, and the agent
    itself speaks of their results.
    """

    def __init__(self, context: Context, port: ToolPort, replies: Replies) -> None:
        self._context = context
        self._port = port
        self._replies = replies
        self.servers = McpServers(context, port)
        self._calls = ServerCalls(context, port, self.servers, replies)
        self.built_in = BuiltInTools(context, port, self._calls, replies)
        self._held_at_s = -math.inf

    @property
    def is_working(self) -> bool:
        return bool(self._calls.open and self._calls.running) or self.built_in.is_leaving

    def is_ready_for(self, options: ResponseOptions) -> bool:
        """False while a reply should wait for a server to list its tools."""
        choice, now_s = options.settings.tool_choice, self._context.now_s
        if options.recite or choice == "none":
            return True
        is_needed = choice == "required" or isinstance(choice, NamedMcp)
        is_waiting = any(
            is_needed or (now_s - server.asked_at_s < _LISTING_WAIT_S and not server.has_failed)
            for server in self.servers.named_by(options.settings)
            if server.is_listing
        )
        if is_waiting:
            self._port.tick_soon()
        return not is_waiting

    def offer(self, options: ResponseOptions, history: Sequence[HistoryEntry]) -> Offer:
        settings = options.settings
        functions = [
            Tool(tool.name, tool.description or "", tool.parameters or _NO_PARAMETERS)
            for tool in settings.tools
            if isinstance(tool, FunctionTool)
        ]
        if settings.agent is None:
            return self._offer(settings, functions, [])
        client_names = {tool.name for tool in functions}
        if options.out_of_band:
            # Nobody hears such a reply out, so it must not act for the agent.
            return Offer(tuple(functions), client_names=client_names)
        built_in = [tool for tool in self.built_in.tools() if tool.name not in client_names]
        offer = self._offer(settings, functions, built_in)
        rounds = _rounds_of_calls(history)
        if rounds >= MAX_TOOL_ROUNDS or self.built_in.is_leaving:
            offer = replace(offer, choice="none")
        elif rounds and offer.choice != "none":
            offer = replace(offer, choice="auto")  # A forced call would never give way to words.
        routes = {} if offer.choice == "none" else offer.routes
        return replace(offer, routes=routes, client_names=client_names)

    def check_from_client(self, items: Sequence[Item], param: str) -> None:
        """Refuse what would pass for the work of the server's tools. Raises `Refused`."""
        settings = self._context.settings
        for item in items:
            if isinstance(item, ApprovalItem) and param == "item":
                self._calls.awaiting(item)
            if not isinstance(item, CallItem | ResultItem):
                continue
            is_forged = any(
                isinstance(known, ServerCallItem) and known.call_id == item.call_id
                for known in self._context.conversation.items
            )
            if isinstance(item, CallItem) and (settings.agent or settings.mcp_tools):
                offer = self.offer(ResponseOptions(settings), ())
                is_forged |= offer.is_for_server(item.name)
            if is_forged:
                message = "A client may add calls and outputs only for its own function tools."
                raise Refused("invalid_value", message, param)

    def on_item_created(self, item: Item) -> None:
        if isinstance(item, ApprovalItem):
            self._calls.on_approval(item)
        elif isinstance(item, MessageItem) and item.role == "user":
            self.built_in.withdraw()

    def on_news(self, news: ToolNews) -> None:
        if isinstance(news, ToolsListed):
            self.servers.on_listed(news.server_id, news.outcome)
        elif isinstance(news, ToolReturned):
            self._calls.on_returned(news.item_id, news.outcome)

    def abandon(self) -> None:
        self.built_in.abandon()
        self._calls.abandon()

    def advance(self) -> None:
        """Do whatever has become due."""
        if self._calls.open:
            self._calls.expire_approvals()
        if (agent := self._context.settings.agent) is None:
            return
        if self.servers.has_failures:
            self.servers.connect(self._context.settings, _RETRY_LISTING_S)
        self.built_in.advance()
        self._speak_of_results()
        if self._calls.open or self.built_in.is_leaving:
            self._hold(agent.holding_phrase)
            self._port.tick_soon()

    def _offer(
        self, settings: SessionSettings, functions: list[Tool], built_in: list[Tool]
    ) -> Offer:
        tools = [*functions, *built_in]
        taken = {tool.name for tool in tools}
        routes = {tool.name: Route(tool.name) for tool in built_in}
        notes = []
        for server in self.servers.named_by(settings):
            definition, label = server.definition, server.definition.server_label
            if server.listing.status != "completed":
                notes.append(_UNREACHABLE.format(label))
            elif definition.server_description:
                notes.append(f"(About the tools of {label}: {definition.server_description})")
            for listed in server.listing.tools:
                name = free_name(label, listed.name, taken)
                taken.add(name)
                tools.append(Tool(name, listed.description or "", listed.input_schema))
                asks = definition.needs_approval(listed.name, listed.is_read_only)
                routes[name] = Route(listed.name, label, server.id, asks)
        offer = Offer(tuple(tools), "auto", "\n".join(notes), routes, run=self._run)
        choice = settings.tool_choice
        if isinstance(choice, NamedMcp):
            return offer.narrowed_to(choice.server_label, choice.name)
        return replace(offer, choice=choice if isinstance(choice, str) else NamedTool(choice.name))

    def _run(self, output: events.Output, route: Route) -> None:
        assert isinstance(output.item, ServerCallItem)
        call = Call(output.item, output.response_id, output.index, route, self._context.now_s)
        if route is NO_SUCH_TOOL:
            self._calls.fail(call, "No such tool can be called now. Answer in words.")
        elif route.server_id is None:
            self.built_in.begin(call)
        else:
            self._calls.begin(call)

    def _speak_of_results(self) -> None:
        """One reply follows all the calls of a response."""
        answered = self._calls.answered_response_ids
        if not answered:
            return
        unfinished = {call.response_id for call in self._calls.open.values()}
        if ready := {r for r in answered - unfinished if not self._replies.is_live(r)}:
            answered -= ready
            history = history_of(self._context.conversation.items)
            if _rounds_of_calls(history) <= MAX_TOOL_ROUNDS and not self._awaits_client():
                self._replies.create_when_free()

    def _awaits_client(self) -> bool:
        """The latest calls include one of the client's, which will ask for the next reply."""
        items = reversed(self._context.conversation.items)
        latest = list(takewhile(lambda item: not isinstance(item, MessageItem), items))
        answered = {item.call_id for item in latest if isinstance(item, ResultItem)}
        calls = (item for item in latest if isinstance(item, CallItem))
        return any(call.status == "completed" and call.call_id not in answered for call in calls)

    def _hold(self, phrase: str) -> None:
        """Say the holding phrase into a silence that a slow tool has left."""
        context, now_s = self._context, self._context.now_s
        is_slow = any(now_s - call.since_s >= _HOLD_AFTER_S for call in self._calls.running)
        if not (phrase and is_slow and now_s - self._held_at_s >= _HOLD_AGAIN_S):
            return
        is_free = not (self._replies.busy or context.caller_has_floor)
        is_silent = not context.playout.queued(now_s)
        if is_free and is_silent and context.playout.silent_ms(now_s) >= _HOLD_AFTER_S * 1000:
            self._held_at_s = now_s
            self._replies.recitals.say(phrase)


def _rounds_of_calls(history: Sequence[HistoryEntry]) -> int:
    """How many times in a row the model has called tools since the user last spoke."""
    since = takewhile(lambda e: not (isinstance(e, Message) and e.role == "user"), history[::-1])
    return sum(is_call for is_call, _ in groupby(isinstance(e, FunctionCall) for e in since))
