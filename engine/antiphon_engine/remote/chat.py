"""A language model behind an OpenAI-compatible chat completions API."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import orjson

from antiphon_engine.cascade.messages import chat_messages
from antiphon_engine.contract.engine import ModelInfo, NamedTool, ReplyRequest, Usage
from antiphon_engine.contract.errors import ContextLengthExceeded, StartupError
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.parts import Finished, Generated, GeneratedCall, ModelOutput
from antiphon_engine.remote.http import DEFAULT_TIMEOUTS, Answer, Api, HttpRefusal, HttpTimeouts

_MAX_LINE_BYTES = 4 << 20
_MAX_CALLS = 128
# How vLLM, OpenAI, llama.cpp, SGLang and others say that a prompt does not fit.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len"
    r"|(prompt|input) is too long|max_tokens must be at least 1, got",
    re.IGNORECASE,
)


class RemoteChat:
    calls_tools = True

    def __init__(
        self,
        url: str,
        model: str | None,
        max_model_len: int | None,
        api_key: str | None,
        timeouts: HttpTimeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self._api = Api("llm", url, api_key, timeouts)
        self._model = model or ""
        self._limit = max_model_len
        self._served_limit: int | None = None
        self._is_vllm = False
        self._cap_field = "max_tokens"

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._model, "language", self._limit)

    async def start(self) -> None:
        await self._api.open()
        listed = {entry["id"]: entry for entry in await self._api.models()}
        if not self._model:
            if len(listed) != 1:
                some = ", ".join(list(listed)[:5])
                raise StartupError(
                    f"The server at --llm-url lists {len(listed)} models{some and f' ({some})'}. "
                    "Name one with --llm-model, and check that the URL ends in /v1."
                )
            [self._model] = listed
        entry = listed.get(self._model, {})
        self._is_vllm = entry.get("owned_by") == "vllm"
        if not entry and any(other.get("owned_by") == "vllm" for other in listed.values()):
            raise StartupError(
                f"The server at --llm-url has no model {self._model!r}. "
                f"Give --llm-model one of: {', '.join(listed)}."
            )
        if isinstance(served := entry.get("max_model_len"), int) and served > 0:
            self._served_limit = served
            self._limit = min(self._limit or served, served)

    async def aclose(self) -> None:
        await self._api.aclose()

    async def generate(self, request: ReplyRequest) -> AsyncGenerator[ModelOutput]:
        body = self._body(request)
        caps = [request.max_output_tokens]
        if self._limit and self._limit != self._served_limit:
            caps.append(await self._room(body, self._limit))
        async with aclosing(self._complete(body, min(filter(None, caps), default=None))) as outputs:
            async for output in outputs:
                yield output

    async def _room(self, body: dict[str, Any], limit: int) -> int:
        """Output positions under a limit that the server does not enforce itself.

        Only the server can count the prompt, and a one-token reply is the way that all of them
        have. It also fills the server's prefix cache for the real request.
        """
        counted = [output async for output in self._complete(body, 1)][-1]
        assert isinstance(counted, Finished)
        prompt_tokens = counted.usage.input_tokens
        if not prompt_tokens:
            raise self._api.fault("reports no usage, which --llm-max-model-len needs")
        if prompt_tokens >= limit:
            raise ContextLengthExceeded(prompt_tokens, limit)
        return limit - prompt_tokens

    def _body(self, request: ReplyRequest) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._model,
            "messages": chat_messages(request, native_tools=True),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._is_vllm:
            # Gives true usage for a cancelled reply. Others refuse the option.
            body["stream_options"]["continuous_usage_stats"] = True
        if request.tools:
            body["tools"] = [
                _function(name=t.name, description=t.description, parameters=dict(t.parameters))
                for t in request.tools
            ]
            choice = request.tool_choice
            body["tool_choice"] = (
                _function(name=choice.name) if isinstance(choice, NamedTool) else choice
            )
            if request.parallel_tool_calls is not None:
                body["parallel_tool_calls"] = request.parallel_tool_calls
        return body

    async def _complete(
        self, body: dict[str, Any], max_tokens: int | None
    ) -> AsyncGenerator[ModelOutput]:
        cap = {self._cap_field: max_tokens} if max_tokens else {}
        while True:
            try:
                async with (
                    self._api.request("POST", "chat/completions", body | cap) as answer,
                    aclosing(self._read(answer)) as outputs,
                ):
                    async for output in outputs:
                        yield output
                return
            except HttpRefusal as refusal:
                if refusal.status not in (400, 413, 422):
                    raise
                if _TOO_LONG.search(refusal.detail):
                    if not cap:
                        raise ContextLengthExceeded(None, self._limit) from refusal
                    # If the prompt fits and the cap does not, the context ends the reply first.
                    cap = {}
                elif "max_tokens" in cap and "max_completion_tokens" in refusal.detail:
                    # OpenAI's newer models refuse the field that every other server knows.
                    self._cap_field = "max_completion_tokens"
                    cap = {self._cap_field: cap["max_tokens"]}
                else:
                    raise

    async def _read(self, answer: Answer) -> AsyncGenerator[ModelOutput]:
        reply = _ChatStream()
        async with aclosing(self._data_lines(answer)) as lines:
            async for data in lines:
                if data == b"[DONE]":
                    reply.is_finished = True
                    break
                tokens_before = reply.usage.output_tokens
                outputs = self._parse(data, reply)
                for output in outputs:
                    yield output
                if outputs or reply.usage.output_tokens > tokens_before:
                    answer.note_output()
        if not reply.is_finished:
            raise self._api.fault("ended its stream before the reply was finished")
        for output in reply.finish():
            yield output

    def _parse(self, data: bytes, reply: "_ChatStream") -> list[ModelOutput]:
        try:
            chunk = orjson.loads(data)
            if error := chunk.get("error"):
                status = error.get("code") if isinstance(error, dict) else None
                is_early = not reply.has_begun and isinstance(status, int)
                raise HttpRefusal("llm", status if is_early and status else 500, error)
            return list(reply.take(chunk))
        except (ValueError, TypeError, AttributeError) as error:
            raise self._api.fault("sent something that is not a chat completion chunk") from error

    async def _data_lines(self, answer: Answer) -> AsyncGenerator[bytes]:
        unfinished = b""
        while (chunk := await answer.read()) is not None:
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(unfinished) > _MAX_LINE_BYTES:
                raise self._api.fault(f"sent a line of more than {_MAX_LINE_BYTES} bytes")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    yield data


def _function(**fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in fields.items() if value}}


@dataclass(slots=True)
class _PartialCall:
    index: int | None
    upstream_id: str | None
    name: str = ""
    arguments: str = ""


class _ChatStream:
    """Reads chunks. The first call streams; later ones wait, since servers may interleave them."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.has_begun = self.is_finished = False
        self._hit_limit = False
        self._calls: list[_PartialCall] = []
        self._streamed_id: str | None = None
        self._streamed_chars = 0

    def take(self, chunk: Any) -> Iterator[ModelOutput]:
        choice: dict[str, Any] = next(iter(chunk.get("choices") or ()), {})
        delta = choice.get("delta") or {}
        has_content = any(value for key, value in delta.items() if key != "role")
        self.has_begun |= has_content
        if counts := chunk.get("usage"):
            prompt, output = counts.get("prompt_tokens"), counts.get("completion_tokens")
            self.usage = Usage(int(prompt or 0), int(output or 0))
        elif has_content:
            # Until the server counts, a chunk is taken for a token. Reasoning counts, unspoken.
            self.usage = Usage(self.usage.input_tokens, self.usage.output_tokens + 1)
        if text := _text(delta.get("content")):
            yield Generated(text, self.usage)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        if self._calls and len(self._calls[0].arguments) > self._streamed_chars:
            yield self._stream_first_call()
        if reason := choice.get("finish_reason"):
            self.is_finished, self._hit_limit = True, reason == "length"

    def finish(self) -> Iterator[ModelOutput]:
        for call in self._calls[1 if self._streamed_id else 0 :]:
            yield GeneratedCall(
                call.upstream_id or new_id("call"), call.name, call.arguments or "{}"
            )
        yield Finished(self.usage, self._hit_limit)

    def _stream_first_call(self) -> GeneratedCall:
        call = self._calls[0]
        self._streamed_id = self._streamed_id or call.upstream_id or new_id("call")
        news, self._streamed_chars = call.arguments[self._streamed_chars :], len(call.arguments)
        return GeneratedCall(self._streamed_id, call.name, news)

    def _add_to_call(self, piece: Any) -> None:
        """Some servers give every call the same index, and others give a call no id."""
        index, upstream_id = piece.get("index"), _text(piece.get("id")) or None
        function = piece.get("function") or {}
        name = _text(function.get("name"))
        call = next((call for call in reversed(self._calls) if call.index == index), None)
        if not call or (name and upstream_id and upstream_id != call.upstream_id):
            if len(self._calls) == _MAX_CALLS:
                raise ValueError("too many calls")
            call = _PartialCall(index, upstream_id)
            self._calls.append(call)
        call.name = call.name or name
        arguments = function.get("arguments")
        is_parsed = isinstance(arguments, dict)
        call.arguments += orjson.dumps(arguments).decode() if is_parsed else _text(arguments)


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("not text")
