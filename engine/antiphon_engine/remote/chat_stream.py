"""Reads the chunks of a streamed chat completion, as the servers in use really send them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from antiphon_engine.contract.engine import Usage
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.parts import Finished, Generated, GeneratedCall, ModelOutput
from antiphon_engine.remote.http import Api
from antiphon_engine.text.messages import is_json_object
from antiphon_engine.text.reasoning import ReasoningFilter

_MAX_CALLS = 128
_MAX_TOKENS = 1 << 31
# OpenAI's names, and those that gateways and other servers pass on.
_ENDED = {"stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn"}
_HIT_LIMIT = {"length", "max_tokens", "model_length"}
_CALL_FIELDS = ("index", "id", "type", "function")


@dataclass(slots=True)
class _PartialCall:
    index: int | None
    upstream_id: str | None
    call_id: str
    name: str = ""
    arguments: str = ""
    given_chars: int = 0
    attached: dict[str, Any] = field(default_factory=dict)

    def take_news(self, attachment: str = "") -> GeneratedCall:
        news, self.given_chars = self.arguments[self.given_chars :], len(self.arguments)
        return GeneratedCall(self.call_id, self.name, news, attachment)


class ChatStream:
    """Turns a chat server's chunks into text, tool calls and usage.

    The first call streams. Later ones wait, since servers may interleave them.
    """

    def __init__(self, api: Api, opener: str = "", call_ids: Iterable[str] = ()) -> None:
        """`opener` is a tag of reasoning that the prompt ends with. It is put before the text.

        `call_ids` are those in the prompt. A result finds its call by id, so none is used again.
        """
        self._call_ids = set(call_ids)
        self._opener = opener
        self.usage = Usage()
        self.finish_reason = ""
        self.has_thought = False
        self.has_answered = False
        self._api = api
        self._inline = ReasoningFilter()
        self._calls: list[_PartialCall] = []

    def take(self, chunk: Any) -> Iterator[ModelOutput]:
        """The outputs in one chunk.

        Raises `ValueError`, `TypeError` or `AttributeError` for what is not a chunk.
        """
        choice: dict[str, Any] = next(iter(chunk.get("choices") or ()), {})
        delta = choice.get("delta") or {}
        self._count(chunk.get("usage") or {}, any(v for k, v in delta.items() if k != "role"))
        text = _text(delta.get("content")) or _text(delta.get("refusal"))
        self.has_thought |= bool(delta.get("reasoning_content") or delta.get("reasoning"))
        if text and self._opener:
            # Reasoning in a field of its own shows that the server has taken it out already.
            text, self._opener = ("" if self.has_thought else self._opener) + text, ""
        if not self.has_answered:
            self._look_for_answer(text)
        if text:
            yield Generated(text, self.usage)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        first = self._calls[0] if self._calls else None
        if first and first.name and len(first.arguments) > first.given_chars:
            yield first.take_news()
        self.has_answered |= bool(first)
        self.finish_reason = _text(choice.get("finish_reason")).lower() or self.finish_reason

    def finish(self) -> Iterator[ModelOutput]:
        """The reply's last outputs.

        Raises `BackendError` unless the model ended its reply or met its limit.
        """
        reason = self.finish_reason
        hit_limit = reason in _HIT_LIMIT
        if reason == "content_filter":
            raise BackendError(reason, "The language model's content filter stopped the reply.")
        if not (hit_limit or reason in _ENDED):
            # The field is the server's to fill, so only a name is logged.
            detail = f"finish reason: {reason if reason.isidentifier() else 'none'}"
            raise self._api.lost("ended its stream before the reply was finished", detail=detail)
        if self.has_thought and not (self.has_answered or hit_limit):
            raise self._api.fault("gave the model's reasoning and no answer")
        for call in self._calls:
            if not hit_limit:
                call.arguments = call.arguments or "{}"
            is_whole = call.name and is_json_object(call.arguments)
            if not (is_whole or hit_limit):
                raise self._api.fault("sent a tool call that is cut off or is not JSON")
            yield call.take_news(orjson.dumps(call.attached).decode() if call.attached else "")
            if not is_whole:
                break  # At a limit, the session holds back the last call alone.
        yield Finished(self.usage, hit_limit)

    def _look_for_answer(self, text: str) -> None:
        """Note whether the answer has begun.

        A server with no parser for reasoning sends it as text, which the cascade hides.
        """
        was_reasoning = self._inline.is_reasoning
        self.has_answered = bool(self._inline.push(text).strip())
        self.has_thought |= was_reasoning and self._inline.is_reasoning and bool(text.strip())

    def _count(self, counts: Any, has_content: bool) -> None:
        """Update the usage.

        Until the server counts, a chunk is taken for a token. Reasoning counts, unspoken.
        """
        self.usage = Usage(
            _tokens(counts.get("prompt_tokens")) or self.usage.input_tokens,
            _tokens(counts.get("completion_tokens")) or self.usage.output_tokens + has_content,
        )

    def _add_to_call(self, piece: Any) -> None:
        """Add a piece to the tool call that it belongs to.

        Some servers give every call the same index or the same id, and others give no id.
        """
        index, upstream_id = piece.get("index"), _text(piece.get("id")) or None
        function = piece.get("function") or {}
        name = _text(function.get("name"))
        call = next((call for call in reversed(self._calls) if call.index == index), None)
        if not call or (name and upstream_id and upstream_id != call.upstream_id):
            if len(self._calls) == _MAX_CALLS:
                raise ValueError("too many calls")
            is_taken = upstream_id in self._call_ids
            call_id = upstream_id if upstream_id and not is_taken else new_id("call")
            self._call_ids.add(call_id)
            call = _PartialCall(index, upstream_id, call_id)
            self._calls.append(call)
        call.name = call.name or name
        call.attached |= {k: v for k, v in piece.items() if v and k not in _CALL_FIELDS}
        arguments = function.get("arguments")
        is_parsed = isinstance(arguments, dict)
        call.arguments += orjson.dumps(arguments).decode() if is_parsed else _text(arguments)


def _tokens(count: object) -> int:
    """A count of tokens from the server. Zero for a count that cannot be true."""
    return int(count) if isinstance(count, int | float) and 0 < count < _MAX_TOKENS else 0


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("not text")
