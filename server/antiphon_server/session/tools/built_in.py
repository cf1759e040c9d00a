"""The tools that end a call or transfer it, once the agent's last words have played."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from pydantic import ValidationError

from antiphon_engine.contract.engine import Tool
from antiphon_server.session import events
from antiphon_server.session.agent import TransferTarget
from antiphon_server.session.context import Context
from antiphon_server.session.items import ToolError
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.output.reply import item_id_of
from antiphon_server.session.settings import Frozen
from antiphon_server.session.tools.calls import Call, ServerCalls
from antiphon_server.session.tools.port import ToolPort

END_CALL, TRANSFER_CALL = "end_call", "transfer_call"
# Audio that counts as played is still in the network and in the caller's jitter buffer.
_TAIL_MS = 300
_END_TOOL = Tool(
    END_CALL,
    "Hang up. Use it only when the caller has nothing more to ask, and say goodbye first.",
    {"type": "object", "properties": {}},
)
_LAST_WORDS = {
    END_CALL: "The call will end after your next words. Say a short goodbye.",
    TRANSFER_CALL: "The transfer will begin after your next words. Tell the caller so, briefly.",
}
_WITHDRAWN = (
    "Not done, because the caller interrupted, and is still on the line. Answer them, and call "
    "this tool again if it is still wanted."
)


class _TransferArguments(Frozen):
    target: str


class _Stage(Enum):
    CALLED = auto()
    """The reply that made the call may not have ended."""
    LAST_WORDS = auto()
    TRANSFERRING = auto()


@dataclass(slots=True)
class _Departure:
    call: Call
    target: str | None
    """None for the end of the call."""
    interruptions: int
    stage: _Stage = _Stage.CALLED


class BuiltInTools:
    """Until the last words have played, the caller can take the floor and so stay on the line."""

    def __init__(
        self,
        context: Context,
        port: ToolPort,
        calls: ServerCalls,
        replies: Replies,
    ) -> None:
        self.can_transfer = False
        self._context = context
        self._port = port
        self._calls = calls
        self._replies = replies
        self._departure: _Departure | None = None

    @property
    def is_leaving(self) -> bool:
        return self._departure is not None

    @property
    def _targets(self) -> Mapping[str, TransferTarget]:
        agent = self._context.settings.agent
        return agent.transfer if agent and self.can_transfer else {}

    def tools(self) -> list[Tool]:
        agent = self._context.settings.agent
        tools = [_END_TOOL] if agent and agent.end_call else []
        if targets := self._targets:
            listed = "".join(f"\n- {name}: {t.description or name}" for name, t in targets.items())
            description = f"Transfer the caller, after telling them so. The targets are:{listed}"
            target = {"type": "string", "enum": list(targets)}
            schema = {"type": "object", "properties": {"target": target}, "required": ["target"]}
            tools.append(Tool(TRANSFER_CALL, description, schema))
        return tools

    def begin(self, call: Call) -> None:
        self._context.emit(events.ToolCallStarted(call.output))
        target = _target_in(call.item.arguments) if call.route.name == TRANSFER_CALL else None
        if target is not None and target not in self._targets:
            self._calls.fail(call, f"The target must be one of: {', '.join(self._targets)}.")
            return
        if earlier := self._departure:
            # A model often ends the call as it transfers it, and the transfer must not be lost.
            if target is None or earlier.target is not None:
                self._drop(call, "Not done, because the call is already ending or being moved.")
                return
            self._drop(earlier.call, "Not done, because the call is being transferred.")
        self._departure = _Departure(call, target, self._replies.interruptions)

    def withdraw(self) -> None:
        """The caller has more to say. The reply to that will see this result."""
        if (departure := self._departure) and departure.stage is not _Stage.TRANSFERRING:
            self._departure = None
            self._drop(departure.call, _WITHDRAWN)

    def on_transfer_failed(self, reason: str) -> None:
        if (departure := self._departure) and departure.stage is _Stage.TRANSFERRING:
            self._departure = None
            message = (
                f"The transfer failed: {reason.rstrip('.')}. The caller is still on the line. "
                "Tell them so, and offer other help."
            )
            self._calls.fail(departure.call, message)

    def abandon(self) -> None:
        departure, self._departure = self._departure, None
        if departure and departure.stage is _Stage.TRANSFERRING:
            self._calls.end(departure.call, "The line has taken the call.", is_spoken_of=False)
        elif departure:
            self._drop(departure.call, "The session ended first.")

    def advance(self) -> None:
        if self._departure and self._departure.interruptions != self._replies.interruptions:
            self.withdraw()
        if (departure := self._departure) is None:
            return
        call = departure.call
        if departure.stage is _Stage.LAST_WORDS and self._is_all_said():
            self._leave(departure)
        elif departure.stage is _Stage.CALLED and not self._replies.is_live(call.response_id):
            departure.stage = _Stage.LAST_WORDS
            # Many models write either words or a call, and never both.
            if not self._context.conversation.find(item_id_of(call.response_id)):
                self._calls.tell_model(call, _LAST_WORDS[call.route.name], is_spoken_of=True)

    def _is_all_said(self) -> bool:
        calls, playout, now_s = self._calls, self._context.playout, self._context.now_s
        if calls.open or calls.answered_response_ids or self._replies.busy:
            return False
        return not playout.queued(now_s) and playout.silent_ms(now_s) >= _TAIL_MS

    def _leave(self, departure: _Departure) -> None:
        if departure.target is None:
            self._departure = None
            self._calls.end(departure.call, "The call has ended.", is_spoken_of=False)
            self._port.end_session()
        else:
            departure.stage = _Stage.TRANSFERRING
            self._calls.tell_model(departure.call, "The transfer is under way.", is_spoken_of=False)
            uri = self._targets[departure.target].uri
            self._context.emit(events.TransferRequested(departure.target, uri))

    def _drop(self, call: Call, message: str) -> None:
        self._calls.end(call, ToolError("withdrawn", message), is_spoken_of=False)


def _target_in(arguments: str) -> str:
    try:
        return _TransferArguments.model_validate_json(arguments).target
    except ValidationError:
        return ""
