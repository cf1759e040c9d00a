"""The calls that the server has taken on, from their approval to their result."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from antiphon_engine.contract.ids import new_id
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import (
    ApprovalItem,
    ApprovalRequestItem,
    ResultItem,
    ServerCallItem,
    ToolError,
)
from antiphon_server.session.limits import MAX_APPROVAL_WAIT_S, MAX_OPEN_SERVER_CALLS
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.tools.offer import Route
from antiphon_server.session.tools.port import ToolPort
from antiphon_server.session.tools.servers import McpServers


@dataclass(slots=True, eq=False)
class Call:
    item: ServerCallItem
    response_id: str
    index: int
    route: Route
    since_s: float
    """When it began to wait for approval, or to run."""
    awaits_approval: bool = False
    result: ResultItem | None = None

    @property
    def output(self) -> events.Output:
        return events.Output(self.response_id, self.index, self.item)


class ServerCalls:
    """Only its result or the session's end closes a call, because a tool may already have acted."""

    def __init__(
        self, context: Context, port: ToolPort, servers: McpServers, replies: Replies
    ) -> None:
        self._replies = replies
        self._context = context
        self._port = port
        self._servers = servers
        self.open: dict[str, Call] = {}
        """The calls to MCP servers that have no result yet, by their item's id."""
        self.answered_response_ids: set[str] = set()
        """An agent's responses with a result that it has yet to speak of."""

    @property
    def running(self) -> list[Call]:
        return [call for call in self.open.values() if not call.awaits_approval]

    def begin(self, call: Call) -> None:
        if len(self.open) >= MAX_OPEN_SERVER_CALLS:
            self.fail(call, f"Not run: {MAX_OPEN_SERVER_CALLS} calls are already under way.")
            return
        # Before any approval, because clients parse the arguments in its request.
        if _parsed(call.item.arguments) is None:
            self.fail(call, "Not run: the arguments must be a JSON object.")
            return
        self.open[call.item.id] = call
        if not call.route.needs_approval:
            self._start(call)
            return
        item = call.item
        request = ApprovalRequestItem(new_id("item"), item.server_label, item.name, item.arguments)
        call.item, call.awaits_approval = replace(item, approval_request_id=request.id), True
        self._context.conversation.replace(call.item)
        self._context.conversation.insert(request)
        self._context.announce(request)

    def awaiting(self, approval: ApprovalItem) -> Call:
        """Raises `Refused`."""
        for call in self.open.values():
            if call.awaits_approval and call.item.approval_request_id == approval.request_id:
                return call
        message = f"No call is waiting for the approval request {approval.request_id!r}."
        raise Refused("invalid_value", message, "item.approval_request_id")

    def on_approval(self, approval: ApprovalItem) -> None:
        call = self.awaiting(approval)
        if approval.approve:
            self._start(call)
        else:
            reason = f" The user's reason: {approval.reason}" if approval.reason else ""
            self.fail(call, f"Not run: the user did not approve it.{reason}")

    def expire_approvals(self) -> None:
        for call in list(self.open.values()):
            if call.awaits_approval and self._context.now_s - call.since_s >= MAX_APPROVAL_WAIT_S:
                self.fail(call, "Not run: nobody approved it in time.")

    def on_returned(self, item_id: str, outcome: str | ToolError) -> None:
        if call := self.open.get(item_id):
            self.end(call, outcome)

    def abandon(self) -> None:
        for call in list(self.open.values()):
            fate = "It was not run." if call.awaits_approval else "It may still take effect."
            self.fail(call, f"The session ended first. {fate}")
        self.answered_response_ids.clear()

    def fail(self, call: Call, message: str) -> None:
        self.end(call, ToolError("tool_execution_error", message))

    def end(self, call: Call, outcome: str | ToolError, *, is_spoken_of: bool = True) -> None:
        self.open.pop(call.item.id, None)
        if isinstance(outcome, ToolError):
            call.item = replace(call.item, error=outcome)
        else:
            call.item = replace(call.item, output=outcome)
        self.tell_model(call, call.item.result or "", is_spoken_of=is_spoken_of)
        self._context.emit(events.ToolCallEnded(call.output))
        if call.item.is_private:
            self._context.conversation.replace(call.item)
        else:
            self._context.emit(events.OutputDone(call.output))
            self._context.finish(call.item)

    def tell_model(self, call: Call, text: str, *, is_spoken_of: bool) -> None:
        """Put a result at the end of the conversation, in place of the call's earlier one."""
        conversation = self._context.conversation
        if call.result and conversation.find(call.result.id):
            conversation.items.remove(call.result)
        if conversation.find(call.item.id):
            call.result = ResultItem(new_id("item"), call.item.call_id, text, is_private=True)
            conversation.insert(call.result)
            self._replies.on_result(call.item.call_id)
            if is_spoken_of and call.item.is_private:
                self.answered_response_ids.add(call.response_id)

    def _start(self, call: Call) -> None:
        server_id = call.route.server_id
        if not (server_id and self._servers.knows(server_id)):
            self.fail(call, "Not run: the session no longer has this tool's server.")
            return
        call.awaits_approval, call.since_s = False, self._context.now_s
        self._context.emit(events.ToolCallStarted(call.output))
        self._port.call(server_id, call.item.id, call.item.name, _parsed(call.item.arguments) or {})


def _parsed(arguments: str) -> dict[str, Any] | None:
    try:
        parsed = from_json(arguments, allow_inf_nan=False)
    except (ValueError, TypeError):
        return None
    return parsed if isinstance(parsed, dict) else None
