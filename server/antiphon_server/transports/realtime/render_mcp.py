"""The items and events of MCP tools, in OpenAI's shapes. Those of an agent's tools have none."""

from typing import assert_never

from antiphon_server.session import events
from antiphon_server.session.items import (
    ApprovalItem,
    ApprovalRequestItem,
    ListedTool,
    McpItem,
    ServerCallItem,
    ToolError,
    ToolListItem,
)
from antiphon_server.transports.common.parsing import Json

ARGUMENTS = "response.mcp_call_arguments"


def describe_mcp(event: events.ToolEvent) -> tuple[str, Json] | None:
    if isinstance(event, events.ToolListingStarted | events.ToolListingEnded):
        has_ended = isinstance(event, events.ToolListingEnded)
        kind = f"mcp_list_tools.{_stage(has_ended, event.item.error)}"
        return None if event.item.is_private else (kind, {"item_id": event.item.id})
    output, call = event.output, event.output.item
    assert isinstance(call, ServerCallItem)
    if call.is_private:
        return None
    scope = {"item_id": call.id, "output_index": output.index}
    if isinstance(event, events.ToolCallWritten):
        written = {"response_id": output.response_id, "arguments": call.arguments}
        return f"{ARGUMENTS}.done", scope | written
    return f"response.mcp_call.{_stage(isinstance(event, events.ToolCallEnded), call.error)}", scope


def mcp_item(item: McpItem) -> Json:
    match item:
        case ToolListItem():
            listing = {"server_label": item.server_label, "tools": [*map(_tool, item.tools)]}
            # OpenAI's item gives no cause for a failure, which would leave a client to guess.
            cause = {"error": _error(item.error)} if item.error else {}
            return {"id": item.id, "type": "mcp_list_tools", **listing, **cause}
        case ServerCallItem():
            return _call(item, "mcp_call") | {
                "approval_request_id": item.approval_request_id,
                "output": item.output,
                "error": item.error and _error(item.error),
            }
        case ApprovalRequestItem():
            return _call(item, "mcp_approval_request")
        case ApprovalItem():
            return {
                "id": item.id,
                "type": "mcp_approval_response",
                "approval_request_id": item.request_id,
                "approve": item.approve,
                "reason": item.reason,
            }
        case _:
            assert_never(item)


def _stage(has_ended: bool, error: ToolError | None) -> str:
    return "failed" if error else "completed" if has_ended else "in_progress"


def _call(item: ServerCallItem | ApprovalRequestItem, kind: str) -> Json:
    named = {"server_label": item.server_label, "name": item.name, "arguments": item.arguments}
    return {"id": item.id, "type": kind, **named}


def _tool(tool: ListedTool) -> Json:
    return {
        "name": tool.name,
        "description": tool.description or "",
        "input_schema": tool.input_schema,
        "annotations": tool.annotations,
    }


def _error(error: ToolError) -> Json:
    code = {} if error.code is None else {"code": error.code}
    return {"type": error.type, "message": error.message, **code}
