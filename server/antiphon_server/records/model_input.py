"""What a model was given for each reply. Requests repeat their history, so a part is stored once.

A line's `input` has `new`, the parts that no earlier line had, which are numbered on from those.
Its `messages` are ranges of such numbers, and its `options` is one of them.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace

import orjson

from antiphon_engine.contract.engine import EngineInfo, FunctionCall, Message, ReplyRequest
from antiphon_engine.text.messages import chat_messages
from antiphon_server.records.layout import Json


class InputTable:
    def __init__(self, engine: EngineInfo) -> None:
        self._engine = engine
        self._numbers: dict[tuple[int, int], int] = {}

    def describe(self, request: ReplyRequest) -> Json:
        new: list[Json] = []
        # Equal messages stay apart, since one "four" may be part of a card number and another not.
        seen: Counter[int] = Counter()

        def number_of(part: Json) -> int:
            digest = hash(orjson.dumps(part))
            seen[digest] += 1
            if (key := (digest, seen[digest])) not in self._numbers:
                self._numbers[key] = len(self._numbers)
                new.append(part)
            return self._numbers[key]

        options = number_of(self._options(request))
        ranges: list[list[int]] = []
        for number in map(number_of, self._messages(request)):
            if ranges and ranges[-1][1] == number:
                ranges[-1][1] += 1
            else:
                ranges.append([number, number + 1])
        return {"new": new, "messages": ranges, "options": options}

    def _messages(self, request: ReplyRequest) -> list[Json]:
        if self._engine.takes_own_turns:
            # It has heard the rest as audio.
            typed = (e for e in request.history if isinstance(e, Message) and e.typed)
            given = [Message("system", request.instructions), *typed]
            readable = given if self._engine.reads_text else given[:1]
            return [{"role": each.role, "content": each.text} for each in readable if each.text]
        history = tuple(
            replace(entry, attachment="") if isinstance(entry, FunctionCall) else entry
            for entry in request.history
        )
        native_tools = self._engine.tools == "called"
        return chat_messages(replace(request, history=history), native_tools=native_tools)

    def _options(self, request: ReplyRequest) -> Json:
        choice = request.tool_choice
        return {
            "tools": [asdict(tool) for tool in request.tools if self._engine.tools == "called"],
            "tool_choice": choice if isinstance(choice, str) else asdict(choice),
            "parallel_tool_calls": request.parallel_tool_calls,
            "max_output_tokens": request.max_output_tokens,
            "reasoning_effort": request.reasoning_effort,
        }


def read_model_input(events: Iterable[Json], response_id: str) -> Json | None:
    """Where history had to be dropped, the last line for the response has what was left."""
    parts: list[Json] = []
    found = None
    for event in events:
        if event["type"] in ("model_asked", "model_answered") and (given := event.get("input")):
            parts += given["new"]
            found = given if event["response_id"] == response_id else found
    if found is None:
        return None
    messages = [part for start, end in found["messages"] for part in parts[start:end]]
    return {"response_id": response_id, "messages": messages, **parts[found["options"]]}
