"""The shapes of the client's events that hold more than audio or a `session`."""

from typing import Literal

from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import Frozen, Name, Text
from antiphon_server.transports.common.parsing import Json, missing, validate
from antiphon_server.transports.live.config import Message

_UNSUPPORTED = {
    "session.start": "The session has started already.",
    **dict.fromkeys(
        ("decision.create", "decision.item.create", "decision.item.delete"),
        "Decisions are not supported.",
    ),
    "transport.dtmf.send": "Key presses need a SIP call, and Live is served only on a WebSocket.",
    "session.output_audio.fixture.play": "Audio fixtures are not supported.",
}


class ContextAppend(Frozen):
    content: Text
    delegation_id: Name | None = None


class FunctionOutput(Frozen):
    type: Literal["function_call_output"]
    call_id: Name
    output: Text


def backend_item(event: Json) -> FunctionOutput | Message:
    item = event.get("item")
    if item is None:
        raise missing("item")
    kind = item.get("type", "message") if isinstance(item, dict) else "message"
    if kind == "message":
        return validate(Message, item, "item")
    return validate(FunctionOutput, item, "item")


def unsupported(kind: object) -> Refused:
    if kind is None:
        return missing("type")
    name = str(kind)[:100]
    reason = _UNSUPPORTED.get(name, "It is not an event of the Live protocol.")
    return Refused("unsupported_event", f"Cannot take {name!r}. {reason}", "type")
