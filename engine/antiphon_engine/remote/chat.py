"""A language model behind an OpenAI-compatible chat completions API."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import orjson

from antiphon_engine.contract.engine import Message, ModelInfo, NamedTool, ReplyRequest
from antiphon_engine.contract.errors import BackendError, ContextLengthExceeded, StartupError
from antiphon_engine.contract.parts import Finished, Generated, ModelOutput
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.remote.chat_stream import ChatStream
from antiphon_engine.remote.http import Answer, Api, HttpRefusal
from antiphon_engine.text.messages import chat_messages
from antiphon_engine.text.reasoning import missing_opener

logger = logging.getLogger(__name__)

# Just short of the cascade's own deadline, whose error could not name the cause.
THINKING_TIMEOUT_S = 55.0
TRIAL_PROMPT = "Reply with the one word OK."
_TRIAL_TOKENS = 1024
_TRIAL_S = 20.0
_MAX_LINE_BYTES = 4 << 20
_OWN_FIELDS = {"model", "messages", "stream", "n", "tools", "tool_choice"}
_BAD_REQUEST = (400, 413, 422)
_CAP_FIELDS = ("max_tokens", "max_completion_tokens")
# A session's wishes that a reply can do without, and how a server's refusal names each.
_OPTIONAL_FIELDS = {
    "reasoning_effort": re.compile(r"reasoning|effort|think", re.IGNORECASE),
    "temperature": re.compile(r"temperature", re.IGNORECASE),
}
_MAX_REFUSED_VALUES = 64
# How vLLM, OpenAI, llama.cpp, SGLang and others say that a prompt does not fit.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len"
    r"|(prompt|input) is too long|max_tokens must be at least 1, got",
    re.IGNORECASE,
)
_UNFINISHED_TRIAL_WARNING = (
    "%s did not finish a one-word trial reply, so its reasoning may not be recognised. If it "
    "thinks, give the chat server a reasoning parser."
)
_THINKING_WARNING = (
    "%s thinks before it answers, and callers hear nothing meanwhile. To turn that off, give "
    """--llm-extra-body '{"chat_template_kwargs": {"enable_thinking": false}}' for vLLM or """
    """llama.cpp, or '{"reasoning_effort": "none"}' for Ollama or a hosted model."""
)


class RemoteChat:
    calls_tools = True

    def __init__(
        self,
        url: str,
        model: str | None,
        max_model_len: int | None,
        api_key: str | None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._api = Api("llm", url, api_key)
        self._model = model or ""
        self._limit = max_model_len
        self._served_limit: int | None = None
        self._server = ""
        self._extra = extra = dict(extra_body or {})
        self._cap_field = next((name for name in _CAP_FIELDS if name in extra), "max_tokens")
        self._extra_cap: int | None = extra.pop(self._cap_field, None)
        self._refused: deque[tuple[str, object]] = deque(maxlen=_MAX_REFUSED_VALUES)
        self._opener_of_effort: dict[str | None, str] = {}
        self._has_noted_thinking = False

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._model, "language", self._limit, provider="openai")

    async def start(self) -> None:
        if clash := ", ".join(sorted(_OWN_FIELDS & self._extra.keys())):
            raise StartupError(f"Antiphon sets {clash} itself. Take that out of --llm-extra-body.")
        if not isinstance(self._extra_cap, int | None):
            raise StartupError(f"In --llm-extra-body, {self._cap_field} must be a whole number.")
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
        self._server = (entry or next(iter(listed.values()), {})).get("owned_by", "")
        if not entry and self._server == "vllm":
            raise StartupError(
                f"The server at --llm-url has no model {self._model!r}. "
                f"Give --llm-model one of: {', '.join(listed)}."
            )
        if isinstance(served := entry.get("max_model_len"), int) and served > 0:
            self._served_limit = served
            self._limit = min(self._limit or served, served)
        try:
            await self._opener(None)
        except BackendError as error:
            # The first reply tries again.
            logger.warning("A trial request failed: %s %s", error.message, error.detail)

    async def aclose(self) -> None:
        await self._api.aclose()

    async def generate(
        self, request: ReplyRequest, priority: Priority = LIVE
    ) -> AsyncGenerator[ModelOutput]:
        opener = await self._opener(request.reasoning_effort)
        body = self._body(request)
        caps = [request.max_output_tokens, self._extra_cap]
        if self._limit and self._limit != self._served_limit:
            caps.append(await self._room(body, self._limit, priority))
        cap = min(filter(None, caps), default=None)
        async with aclosing(self._complete(body, cap, priority, opener)) as outputs:
            async for output in outputs:
                yield output

    async def _opener(self, effort: str | None) -> str:
        """The tag of reasoning, if any, that the chat template leaves open at this effort.

        Such a reply looks like an answer until its closing tag, so a trial request finds out.
        """
        if effort not in self._opener_of_effort:
            self._opener_of_effort[effort] = missing_opener(await self._trial_reply(effort))
            if self._opener_of_effort[effort]:
                self._note_thinking()
        return self._opener_of_effort[effort]

    async def _trial_reply(self, effort: str | None) -> str:
        request = ReplyRequest(history=(Message("user", TRIAL_PROMPT),), reasoning_effort=effort)
        trial = self._complete(self._body(request), _TRIAL_TOKENS, LIVE)
        now_s = asyncio.get_running_loop().time
        # A slow trial is cut short and does not fail, or no reply could follow it.
        due_s = now_s() + _TRIAL_S
        texts, has_ended = [], False
        try:
            async with aclosing(trial) as outputs:
                async for output in outputs:
                    if isinstance(output, Generated):
                        texts.append(output.text)
                    has_ended = isinstance(output, Finished) and not output.hit_limit
                    if now_s() > due_s:
                        break
        except HttpRefusal as refusal:
            refusal.detail = refusal.reason  # The trial holds nobody's words.
            if refusal.status not in _BAD_REQUEST:
                raise
            logger.warning("--llm-url refused a trial request: %s", refusal.reason)
        reply = "".join(texts)
        if reply and not has_ended and not missing_opener(reply):
            logger.warning(_UNFINISHED_TRIAL_WARNING, self._model)
        return reply

    async def _room(self, body: dict[str, Any], limit: int, priority: Priority) -> int:
        """Output positions under a limit that the server does not enforce itself.

        Only the server can count the prompt, and a one-token reply is the way that all of them
        have. It also fills the server's prefix cache for the real request.
        """
        counted = [output async for output in self._complete(body, 1, priority)][-1]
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
        if self._server == "vllm":
            # Gives true usage for a cancelled reply. Others refuse the option.
            body["stream_options"]["continuous_usage_stats"] = True
        if request.tools:
            body |= _tool_fields(request, takes_name=self._server != "llamacpp")
        for name in _OPTIONAL_FIELDS:
            value = getattr(request, name)
            if value is not None and (name, value) not in self._refused:
                body[name] = value
        return body

    async def _complete(
        self, body: dict[str, Any], max_tokens: int | None, priority: Priority, opener: str = ""
    ) -> AsyncGenerator[ModelOutput]:
        cap = {self._cap_field: max_tokens} if max_tokens else {}
        call_ids = [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
        read = partial(self._read, opener, call_ids)
        while True:
            stream = self._api.stream(
                "chat/completions", self._with_extra(body | cap), read, priority
            )
            try:
                async with aclosing(stream) as outputs:
                    async for output in outputs:
                        yield output
                return
            except HttpRefusal as refusal:
                if refusal.status not in _BAD_REQUEST:
                    raise
                if _TOO_LONG.search(refusal.account):
                    if not cap:
                        raise ContextLengthExceeded(None, self._limit) from None
                    # If the prompt fits and the cap does not, the context ends the reply first.
                    cap = {}
                elif "max_tokens" in cap and "max_completion_tokens" in refusal.account:
                    # OpenAI's newer models refuse the field that every other server knows.
                    self._cap_field = "max_completion_tokens"
                    cap = {self._cap_field: cap["max_tokens"]}
                elif not self._leave_out_refused_field(body, refusal.reason):
                    raise

    def _leave_out_refused_field(self, body: dict[str, Any], reason: str) -> bool:
        for name, mention in _OPTIONAL_FIELDS.items():
            if name in body and mention.search(reason):
                value = body.pop(name)
                self._refused.append((name, value))
                logger.warning("--llm-url refused the %s %r, so it is left out.", name, value)
                return True
        return False

    def _with_extra(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request's body, with --llm-extra-body.

        What a session asks for wins, but the operator's null takes any field out.
        """
        merged = self._extra | body
        return {key: value for key, value in merged.items() if self._extra.get(key, "") is not None}

    async def _read(
        self, opener: str, call_ids: list[str], answer: Answer
    ) -> AsyncGenerator[ModelOutput]:
        reply = ChatStream(self._api, opener, call_ids)
        now_s = asyncio.get_running_loop().time
        answer_due_s = now_s() + THINKING_TIMEOUT_S
        has_output = False
        async with aclosing(self._data_lines(answer)) as lines:
            async for data in lines:
                if data == b"[DONE]":
                    reply.finish_reason = reply.finish_reason or "stop"
                    await answer.skip_rest()
                    break
                tokens_before = reply.usage.output_tokens
                outputs = self._parse(data, reply, has_output)
                if reply.has_thought:
                    self._note_thinking()
                    if not reply.has_answered and now_s() > answer_due_s:
                        what = f"let its model think for {THINKING_TIMEOUT_S:g} s without an answer"
                        raise self._api.fault(what, "timeout")
                for output in outputs:
                    has_output = True
                    yield output
                if outputs or reply.usage.output_tokens > tokens_before:
                    answer.note_output()
        for output in reply.finish():
            yield output

    def _note_thinking(self) -> None:
        if not self._has_noted_thinking:
            self._has_noted_thinking = True
            logger.warning(_THINKING_WARNING, self._model)

    def _parse(self, data: bytes, reply: ChatStream, has_output: bool) -> list[ModelOutput]:
        try:
            chunk = orjson.loads(data)
            if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
                status = error.get("code") if isinstance(error, dict) else None
                # Once there is output, no status may lead to a second request.
                is_usable = not has_output and isinstance(status, int) and 400 <= status < 600
                raise HttpRefusal("llm", status if is_usable and status else 500, error)
            return list(reply.take(chunk))
        except (ValueError, TypeError, AttributeError) as error:
            raise self._api.fault("sent something that is not a chat completion chunk") from error

    async def _data_lines(self, answer: Answer) -> AsyncGenerator[bytes]:
        unfinished = b""
        while chunk := await answer.read():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(unfinished) > _MAX_LINE_BYTES:
                raise self._api.fault(f"sent a line of more than {_MAX_LINE_BYTES} bytes")
            for line in lines:
                # llama.cpp has sent its errors as a field of their own.
                if line.startswith(b"error:"):
                    yield b'{"error":%b}' % line[6:]
                elif line.startswith(b"data:") and (data := line[5:].strip()):
                    yield data


def _tool_fields(request: ReplyRequest, *, takes_name: bool) -> dict[str, Any]:
    tools = request.tools
    choice: object = request.tool_choice
    if isinstance(choice, NamedTool):
        # llama.cpp and Ollama ignore a name, but no server can call a tool that it is not offered.
        tools = tuple(tool for tool in tools if tool.name == choice.name)
        if not tools:
            message = f"tool_choice names {choice.name!r}, which is not one of the tools."
            raise BackendError("invalid_value", message)
        choice = _function(name=choice.name) if takes_name else "required"
    fields: dict[str, Any] = {
        "tools": [
            _function(name=tool.name, description=tool.description, parameters={**tool.parameters})
            for tool in tools
        ],
        "tool_choice": choice,
    }
    if request.parallel_tool_calls is not None:
        fields["parallel_tool_calls"] = request.parallel_tool_calls
    return fields


def _function(**fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in fields.items() if value}}
