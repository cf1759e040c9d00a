"""The local language model: SmolLM2 in int8 on CTranslate2."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ctranslate2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from antiphon_engine.cascade.messages import ChatMessage, chat_messages
from antiphon_engine.contract.engine import ModelInfo, ReplyRequest, Usage
from antiphon_engine.contract.errors import BackendError, ContextLengthExceeded, StartupError
from antiphon_engine.contract.parts import Finished, Generated, ModelOutput
from antiphon_engine.local import store
from antiphon_engine.local.convert import CHAT_SETTINGS, convert_llama
from antiphon_engine.local.right_of_way import SPEAKING
from antiphon_engine.local.threads import ModelThreads, detached, threads_per_call, usable_cores
from antiphon_engine.local.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.smollm.prefix_cache import PrefixCache
from antiphon_engine.smollm.round_robin import RoundRobin

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Once old items are being dropped, each reply reads the whole context again, on a CPU.
DEFAULT_MAX_MODEL_LEN = 2048
# Left to its template's own, SmolLM2 tends to refuse plain questions, or to talk at length.
DEFAULT_INSTRUCTIONS = "You are a helpful voice assistant. Keep your answers short."
# An open reply keeps a thread and its part of the model's state, also while it waits for the CPU.
_OPEN_REPLIES = 16
_COMPUTING_REPLIES = 4
# Enough for its own first clause. Without a bound, another caller's speech could hold it up.
_WAIT_FOR_VOICE_S = 1.0
_CACHE_BYTES = 256 << 20
# Decoding is greedy, so that equal requests get equal replies; small models then tend to loop.
_REPETITION_PENALTY = 1.1


@dataclass(frozen=True, slots=True)
class _Prompt:
    messages: list[ChatMessage]
    tokens: list[str]
    stable_tokens: int
    """How many come before the last message."""


class LocalChat:
    calls_tools = False

    def __init__(
        self, model: str | None, max_model_len: int | None, cache_bytes: int = _CACHE_BYTES
    ) -> None:
        self._cache_bytes = cache_bytes
        self._name = model or DEFAULT_MODEL
        self._asked_limit = max_model_len
        self._limit = max_model_len or DEFAULT_MAX_MODEL_LEN
        self._threads = ModelThreads("language model", _OPEN_REPLIES)
        self._cpu = RoundRobin(_COMPUTING_REPLIES)
        self._crowds_voice = 2 * threads_per_call() > usable_cores()
        self._text_worker = ModelThreads("language model", 1)
        self._reading_ahead: asyncio.Task[None] | None = None

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._name, "language", self._limit)

    async def start(self) -> None:
        folder = await detached(lambda: store.converted(self._name, "chat", convert_llama))
        await self._threads.run(lambda _: self._load(folder))

    def _load(self, folder: Path) -> None:
        def load_generator() -> Any:
            return ctranslate2.Generator(
                str(folder), inter_threads=_OPEN_REPLIES, intra_threads=threads_per_call()
            )

        with store.loading(folder):
            self._settings = settings = json.loads((folder / CHAT_SETTINGS).read_bytes())
            positions = settings["max_positions"]
            if (self._asked_limit or 0) > positions:
                raise StartupError(
                    f"{self._name} has a context of {positions} tokens. "
                    f"Set --llm-max-model-len to {positions} or less."
                )
            self._limit = min(self._limit, positions)
            self._tokenizer = Tokenizer(folder)
            templates = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            self._template = templates.from_string(settings["template"])
            budget_tokens = self._cache_bytes // settings["kv_bytes_per_token"]
            self._cache = PrefixCache(load_generator, budget_tokens)
            warm_up = self._tokens([{"role": "user", "content": "Hello."}], for_reply=True)
            self._cache.generate(warm_up, 0, max_length=2)

    async def aclose(self) -> None:
        if self._reading_ahead:
            self._reading_ahead.cancel()
            await asyncio.wait([self._reading_ahead])
        await self._threads.aclose()
        await self._text_worker.aclose()
        # CTranslate2's threads let go of a callback after their call has returned, and abort the
        # process if it is ending by then. Dropping the model waits for them.
        await asyncio.to_thread(vars(self).pop, "_cache", None)

    async def generate(self, request: ReplyRequest) -> AsyncGenerator[ModelOutput]:
        prompt = await self._text_worker.run(lambda _: self._prompt(request))
        room = self._limit - len(prompt.tokens)
        max_tokens = min(room, request.max_output_tokens or room)
        loop = asyncio.get_running_loop()
        # Holds at most `max_tokens` ids, and then None.
        arrived: asyncio.Queue[int | None] = asyncio.Queue()

        def deliver(token_id: int) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, token_id)

        decoding = asyncio.create_task(
            self._threads.run(lambda unwanted: self._decode(prompt, max_tokens, deliver, unwanted))
        )
        decoding.add_done_callback(lambda _: arrived.put_nowait(None))
        ids: list[int] = []
        said = ""
        try:
            while (token_id := await arrived.get()) is not None:
                ids.append(token_id)
                text = self._tokenizer.decode(ids).rstrip(UNFINISHED_CHARACTER)
                if news := text[len(said) :]:
                    said = text
                    yield Generated(news, Usage(len(prompt.tokens), len(ids)))
            await decoding
        finally:
            decoding.cancel()
        if not request.out_of_band:
            self._read_ahead([*prompt.messages, {"role": "assistant", "content": said.strip()}])
        # As in vLLM, the end token counts as output, and ending on the last position is no cut.
        ended = ids[-1] in self._settings["end_ids"]
        yield Finished(Usage(len(prompt.tokens), len(ids)), hit_limit=not ended)

    def _prompt(self, request: ReplyRequest) -> _Prompt:
        messages = chat_messages(request, native_tools=False)
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": DEFAULT_INSTRUCTIONS})
        characters = sum(len(message["content"]) for message in messages)
        if characters > self._limit * self._tokenizer.longest_token_chars:
            raise ContextLengthExceeded(None, self._limit)
        tokens = self._tokens(messages, for_reply=True)
        if len(tokens) >= self._limit:
            raise ContextLengthExceeded(len(tokens), self._limit)
        earlier = self._tokens(messages[:-1], for_reply=False) if messages[:-1] else []
        return _Prompt(messages, tokens, len(earlier) if tokens[: len(earlier)] == earlier else 0)

    def _tokens(self, messages: list[ChatMessage], *, for_reply: bool) -> list[str]:
        plain = self._tokenizer.as_plain_text
        text = self._template.render(
            messages=[{**message, "content": plain(message["content"])} for message in messages],
            add_generation_prompt=for_reply,
            bos_token=self._settings["bos_token"],
            eos_token=self._settings["eos_token"],
        )
        return self._tokenizer.names(self._tokenizer.encode(text))

    def _decode(
        self,
        prompt: _Prompt,
        max_tokens: int,
        deliver: Callable[[int], None],
        unwanted: threading.Event,
    ) -> None:
        may_wait_s = _WAIT_FOR_VOICE_S if self._crowds_voice else 0

        def on_step(step: Any) -> bool:
            nonlocal may_wait_s
            if not unwanted.is_set():
                deliver(step.token_id)
                may_wait_s -= SPEAKING.give(may_wait_s)
                self._cpu.give_way()
            return unwanted.is_set()

        with self._cpu:
            if not unwanted.is_set():
                self._cache.generate(
                    prompt.tokens,
                    prompt.stable_tokens,
                    max_length=max_tokens,
                    end_token=self._settings["end_ids"],
                    repetition_penalty=_REPETITION_PENALTY,
                    callback=on_step,
                )

    def _read_ahead(self, messages: list[ChatMessage]) -> None:
        """Read the conversation so far while the reply is played, ready for the next turn."""

        def remember(_: threading.Event) -> None:
            tokens = self._tokens(messages, for_reply=False)
            if len(tokens) < self._limit:
                with self._cpu:
                    self._cache.remember(tokens)

        async def read() -> None:
            # The next reply does the same work, and reports the fault if it recurs.
            with suppress(BackendError):
                await self._threads.run(remember)

        if not self._reading_ahead or self._reading_ahead.done():
            self._reading_ahead = asyncio.create_task(read())
