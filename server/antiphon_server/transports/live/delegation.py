"""A reply's tool calls, told as work that the voice has delegated."""

import time
from collections import deque
from collections.abc import Iterator

from antiphon_engine.contract.engine import Usage
from antiphon_engine.contract.ids import new_id
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import CallItem, ResultItem
from antiphon_server.session.response import Response
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.live.config import Backend

_MAX_REMEMBERED = 256
_HANDED_OVER = "The application has the request. Its answer will come later."


class Delegations:
    def __init__(self) -> None:
        self._unanswered_call_ids: deque[str] = deque(maxlen=_MAX_REMEMBERED)
        self._client_delegation_ids: deque[str] = deque(maxlen=_MAX_REMEMBERED)
        self._waiting_id: str | None = None
        self._is_response_asked_for = False

    def to_client(self, call: CallItem, at_ms: int) -> tuple[Json, ResultItem]:
        """The event, and a result for the model, since the client answers with commentary."""
        delegation_id = new_id("del")
        self._client_delegation_ids.append(delegation_id)
        created = _created(delegation_id, at_ms, target="client")
        return created, ResultItem(new_id("item"), call.call_id, _HANDED_OVER)

    def check_client_delegation(self, delegation_id: str | None) -> None:
        if delegation_id is not None and delegation_id not in self._client_delegation_ids:
            message = f"There is no recent client delegation with id {delegation_id!r}."
            raise Refused("delegation_not_found", message, "delegation_id")

    def answer(self, call_id: str, output: str) -> ResultItem:
        if call_id not in self._unanswered_call_ids:
            message = f"No function call with id {call_id!r} is waiting for its output."
            raise Refused("function_call_not_found", message, "item.call_id")
        self._unanswered_call_ids.remove(call_id)
        return ResultItem(new_id("item"), call_id, output)

    def ask_for_response(self) -> None:
        self._is_response_asked_for = True

    def to_backend(self, response: Response, backend: Backend, at_ms: int) -> Iterator[Json]:
        """Only a reply that calls a tool, or that the client asked for, counts as the backend's."""
        calls = response.completed_calls
        was_asked_for, self._is_response_asked_for = self._is_response_asked_for, False
        if not (calls or was_asked_for):
            return
        delegation_id = self._waiting_id if was_asked_for else new_id("del")
        if delegation_id and not was_asked_for:
            yield _created(delegation_id, at_ms, target="responses", response_id=response.id)
        if calls or not self._unanswered_call_ids:
            self._waiting_id = delegation_id if calls else None
        self._unanswered_call_ids += (call.call_id for call in calls)
        for number, event in enumerate(_stream(response, backend, calls)):
            inner = event | {"sequence_number": number}
            yield {"type": "response.event", "delegation_id": delegation_id, "event": inner}


def _created(delegation_id: str, at_ms: int, **fields: str) -> Json:
    delegation = {"id": delegation_id, "type": "delegation", **fields}
    return {"type": "session.delegation.created", "offset_ms": at_ms, "delegation": delegation}


def _stream(response: Response, backend: Backend, calls: list[CallItem]) -> Iterator[Json]:
    """The Responses API's events. A reply that was talked over still completes: it is no fault."""
    shared = {
        "id": response.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": backend.model,
        "parallel_tool_calls": backend.parallel_tool_calls is not False,
        **backend.model_dump(include={"tools", "tool_choice"}),
    }
    yield {"type": "response.created", "response": shared | {"status": "in_progress", "output": []}}
    items = [_item(call) for call in calls]
    for index, item in enumerate(items):
        begun = item | {"status": "in_progress", "arguments": ""}
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    ended = shared | {"status": "completed", "output": items, "usage": _usage(response.usage)}
    if response.failure and not calls:
        error = {"code": "server_error", "message": response.failure.message}
        ended |= {"status": "failed", "error": error}
    yield {"type": f"response.{ended['status']}", "response": ended}


def _item(call: CallItem) -> Json:
    return {
        "type": "function_call",
        "id": call.id,
        "status": "completed",
        "call_id": call.call_id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage()
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
