"""Turns a conversation into chat messages of a shape that strict chat templates accept.

That shape is one system message at the start, then user and assistant in turn, beginning and
ending with the user, with each tool call directly followed by its result.
"""

import json
from typing import Any, TypeAlias, assert_never

from antiphon_engine.contract.engine import FunctionCall, FunctionResult, Message, ReplyRequest

ChatMessage: TypeAlias = dict[str, Any]

# What the user is taken to have said where the assistant is asked to speak unprompted.
OPENING = "(The conversation begins.)"
GO_ON = "(Go on.)"
RESULT_HAS_COME = "(The result of {}, above, has only now come. Go on from it.)"
NO_RESULT = "(No result yet.)"


def chat_messages(request: ReplyRequest, *, native_tools: bool) -> list[ChatMessage]:
    """A request's instructions and history as chat messages.

    Without `native_tools`, calls are left out and their results are told as plain text.
    """
    history = request.history
    calls = {entry.call_id: entry for entry in history if isinstance(entry, FunctionCall)}
    results = {entry.call_id: entry for entry in history if isinstance(entry, FunctionResult)}
    messages: list[ChatMessage] = []
    # Results of the calls in the last message, which may yet gain more calls.
    owed: list[ChatMessage] = []
    _add_text(messages, "system", request.instructions)
    for entry in history:
        if owed and not isinstance(entry, FunctionCall):
            messages += owed
            owed.clear()
        match entry:
            case Message(role="system") if messages and messages[-1]["role"] != "system":
                _add_text(messages, "user", entry.text.strip() and f"(Note: {entry.text})")
            case Message():
                _add_text(messages, entry.role, entry.text)
            case FunctionCall() if native_tools:
                _add_call(messages, entry)
                result = results.get(entry.call_id)
                output = result.output if result else NO_RESULT
                owed.append({"role": "tool", "tool_call_id": entry.call_id, "content": output})
            case FunctionCall():
                pass
            case FunctionResult():
                call = calls.get(entry.call_id)
                if not (native_tools and call):
                    name = call.name if call else "a tool"
                    _add_text(messages, "user", f"(Result of {name}: {entry.output})")
            case _:
                assert_never(entry)
    messages += owed
    if not messages or messages[-1]["role"] == "system":
        _add_text(messages, "user", OPENING)
    elif messages[-1]["role"] == "assistant":
        # A late result stands beside its call, where the model would not see that it is news.
        late = history[-1] if isinstance(history[-1], FunctionResult) else None
        call = calls.get(late.call_id) if late else None
        _add_text(messages, "user", RESULT_HAS_COME.format(call.name) if call else GO_ON)
    return messages


def _add_text(messages: list[ChatMessage], role: str, text: str) -> None:
    if text := text.strip():
        message = _last_message(messages, role)
        message["content"] = f"{message['content']}\n{text}" if message["content"] else text


def _add_call(messages: list[ChatMessage], call: FunctionCall) -> None:
    # Servers parse the arguments of past calls, and a client can add a call that has half of them.
    arguments = call.arguments if is_json_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    calls = _last_message(messages, "assistant").setdefault("tool_calls", [])
    attached = json.loads(call.attachment or "{}")
    calls.append({"id": call.call_id, "type": "function", "function": function, **attached})


def _last_message(messages: list[ChatMessage], role: str) -> ChatMessage:
    """The last message if it has this role, or else a new and empty one."""
    previous = messages[-1]["role"] if messages else None
    if role == "assistant" and previous in (None, "system"):
        messages.append({"role": "user", "content": OPENING})
    if role != previous:
        messages.append({"role": role, "content": ""})
    return messages[-1]


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
