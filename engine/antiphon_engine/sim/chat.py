"""A language model that repeats what it was told. Each word is one token."""

import asyncio
import contextlib
import itertools
import json
import re
import zlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from antiphon_engine.cascade.truncation import text_of
from antiphon_engine.contract.engine import (
    FunctionCall,
    FunctionResult,
    HistoryEntry,
    Message,
    ModelInfo,
    NamedTool,
    ReplyRequest,
    Tool,
    Usage,
)
from antiphon_engine.contract.errors import BackendError, ContextLengthExceeded
from antiphon_engine.contract.parts import Finished, Generated, GeneratedCall, ModelOutput
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.sim.words import VOCABULARY

DEFAULT_MODEL_LEN = 4096
_DIRECTIVE = re.compile(r"\bsim:(history|call|stall|fail|words|token_ms)(?:=(\d{1,6}))?\b")
_RULE = re.compile(r'\bsim:when "([^"]+)" call ([\w-]+)')
_SENTENCE_WORDS = 8
_PLACEHOLDERS: dict[str, object] = {
    "integer": 1,
    "number": 1,
    "boolean": True,
    "array": [],
    "object": {},
}


class SimChat:
    calls_tools = True

    def __init__(self, max_model_len: int | None = None, token_ms: float = 0) -> None:
        self._limit_tokens = DEFAULT_MODEL_LEN if max_model_len is None else max_model_len
        self._token_ms = token_ms
        self.info = ModelInfo("sim-chat", "language", self._limit_tokens)

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def generate(
        self, request: ReplyRequest, priority: Priority = LIVE
    ) -> AsyncGenerator[ModelOutput]:
        texts = (request.instructions, *map(text_of, request.history))
        prompt_tokens = sum(len(text.split()) for text in texts)
        if prompt_tokens >= self._limit_tokens:
            raise ContextLengthExceeded(prompt_tokens, self._limit_tokens)
        budget = self._limit_tokens - prompt_tokens
        if request.max_output_tokens is not None:
            budget = min(budget, request.max_output_tokens)

        heard = _last_user_text(request)
        directives = dict(_DIRECTIVE.findall(f"{request.instructions} {heard}"))
        order = _order_for(request.instructions, heard)
        tool = _chosen_tool(request, order, "call" in directives)
        words = _arguments(tool, order, heard) if tool else _words(request, heard, directives)
        call_id = f"call_sim_{zlib.crc32(ascii(request).encode()):08x}" if tool else ""
        token_s = float(directives.get("token_ms") or self._token_ms) / 1000
        usage = Usage(prompt_tokens)
        for count, word in enumerate(words[:budget], 1):
            await asyncio.sleep(token_s)
            usage = Usage(prompt_tokens, count)
            token = word if count == 1 else f" {word}"
            yield GeneratedCall(call_id, tool.name, token) if tool else Generated(token, usage)
            if "fail" in directives:
                raise BackendError("simulated_failure", "The simulator was told to fail.")
            if "stall" in directives:
                await asyncio.Event().wait()
        # A real model needs one more position to say that it has finished.
        yield Finished(usage, hit_limit=len(words) >= budget)


def _label(entry: HistoryEntry) -> str:
    if isinstance(entry, Message):
        return entry.role
    return "call" if isinstance(entry, FunctionCall) else "result"


def _last_user_text(request: ReplyRequest) -> str:
    return next((text_of(e) for e in reversed(request.history) if _label(e) == "user"), "")


def _words(request: ReplyRequest, heard: str, directives: Mapping[str, str]) -> list[str]:
    if "history" in directives:
        entries = [f"{_label(entry)}: {text_of(entry)}" for entry in request.history]
        return " | ".join([f"instructions: {request.instructions}", *entries]).split()
    if request.history and isinstance(newest := request.history[-1], FunctionResult):
        reply = f"The tool said: {newest.output}"
    else:
        reply = f"You said: {heard}" if heard.strip() else "Hello from the simulator"
    words = reply.split()
    if not words[-1].endswith((".", "!", "?")):
        words[-1] += "."
    if not directives.get("words"):
        return words
    filler = (
        word if count % _SENTENCE_WORDS else f"{word}."
        for count, word in enumerate(itertools.cycle(VOCABULARY), 1)
    )
    return list(itertools.islice(itertools.chain(words, filler), int(directives["words"])))


def _order_for(instructions: str, heard: str) -> str:
    """The text that may name a tool and its arguments: a rule that the user set off, or theirs."""
    for rule in _RULE.finditer(instructions):
        if rule[1].casefold() in heard.casefold():
            return rule[2] + instructions[rule.end() :].partition("\n")[0]
    return heard


def _chosen_tool(request: ReplyRequest, order: str, is_told_to_call: bool) -> Tool | None:
    choice = request.tool_choice
    if not request.tools or choice == "none":
        return None
    if isinstance(choice, NamedTool):
        return next((tool for tool in request.tools if tool.name == choice.name), None)
    mentioned = (tool for tool in request.tools if tool.name in order)
    named = max(mentioned, key=lambda tool: len(tool.name), default=None)
    if choice == "required":
        return named or request.tools[0]
    if request.history and isinstance(request.history[-1], FunctionResult):
        return None
    return named or (request.tools[0] if is_told_to_call else None)


def _arguments(tool: Tool, order: str, heard: str) -> list[str]:
    """The JSON object after the tool's name, or else a value for each parameter, as tokens."""
    if tool.name and (given := order.partition(tool.name)[2].lstrip()).startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.dumps(json.JSONDecoder().raw_decode(given)[0]).split(" ")
    # The schema is the client's, so it may have any shape.
    properties = tool.parameters.get("properties")
    schemas = properties.items() if isinstance(properties, Mapping) else ()
    return json.dumps({name: _value(schema, heard) for name, schema in schemas}).split()


def _value(schema: Any, heard: str) -> object:
    if not isinstance(schema, Mapping):
        return heard
    if isinstance(choices := schema.get("enum"), list) and choices:
        return choices[0]
    return _PLACEHOLDERS.get(str(schema.get("type")), heard)
