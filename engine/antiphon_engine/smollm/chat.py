"""The local language model: SmolLM2 in 8 bits on onnxruntime."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Callable
from functools import partial
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from antiphon_engine.contract.engine import ModelInfo, ReplyRequest, Usage
from antiphon_engine.contract.errors import ContextLengthExceeded, StartupError
from antiphon_engine.contract.parts import Finished, Generated, ModelOutput
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.cpu_priority import SPEAKING
from antiphon_engine.onnx_kit.threads import ModelThreads, detached, threads_per_call, usable_cores
from antiphon_engine.onnx_kit.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.onnx_kit.weights import Floats
from antiphon_engine.smollm.convert import NETWORK, SETTINGS, convert_llama
from antiphon_engine.smollm.model import Llama
from antiphon_engine.smollm.prefix_cache import PrefixCache
from antiphon_engine.smollm.round_robin import RoundRobin
from antiphon_engine.text.messages import ChatMessage, chat_messages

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
# Between pieces of a prompt, a reply can be stopped or can give way to others.
_PIECE_TOKENS = 64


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

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            self._name, "language", self._limit, ignores=frozenset({"temperature", "reasoning"})
        )

    async def start(self) -> None:
        folder = await detached(lambda: store.converted(self._name, "chat", convert_llama))
        await self._threads.run(lambda _: self._load(folder))

    def _load(self, folder: Path) -> None:
        with store.loading(folder):
            self._settings = settings = json.loads((folder / SETTINGS).read_bytes())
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
            self._model = Llama(folder / NETWORK, settings)
            self._cache = PrefixCache(self._model.empty, self._cache_bytes)
            # This warms it up, and caches what every prompt begins with.
            self._decode(self._prompt(ReplyRequest()), 1, lambda _: None, threading.Event())

    async def aclose(self) -> None:
        await self._threads.aclose()
        await self._text_worker.aclose()

    async def generate(
        self, request: ReplyRequest, priority: Priority = LIVE
    ) -> AsyncGenerator[ModelOutput]:
        prompt = await self._text_worker.run(lambda _: self._prompt(request), priority)
        room = self._limit - len(prompt)
        max_tokens = min(room, request.max_output_tokens or room)
        loop = asyncio.get_running_loop()
        # Holds at most `max_tokens` ids, and then None.
        arrived: asyncio.Queue[int | None] = asyncio.Queue()

        def deliver(token_id: int) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, token_id)

        decoding = asyncio.create_task(
            self._threads.run(partial(self._decode, prompt, max_tokens, deliver), priority)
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
                    yield Generated(news, Usage(len(prompt), len(ids)))
            await decoding
        finally:
            decoding.cancel()
        # As in vLLM, the end token counts as output, and ending on the last position is no cut.
        ended = ids[-1] in self._settings["end_ids"]
        yield Finished(Usage(len(prompt), len(ids)), hit_limit=not ended)

    def _prompt(self, request: ReplyRequest) -> list[int]:
        messages = chat_messages(request, native_tools=False)
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": DEFAULT_INSTRUCTIONS})
        characters = sum(len(message["content"]) for message in messages)
        if characters > self._limit * self._tokenizer.longest_token_chars:
            raise ContextLengthExceeded(None, self._limit)
        tokens = self._tokens(messages)
        if len(tokens) >= self._limit:
            raise ContextLengthExceeded(len(tokens), self._limit)
        return tokens

    def _tokens(self, messages: list[ChatMessage]) -> list[int]:
        plain = self._tokenizer.as_plain_text
        text = self._template.render(
            messages=[{**message, "content": plain(message["content"])} for message in messages],
            add_generation_prompt=True,
            bos_token=self._settings["bos_token"],
            eos_token=self._settings["eos_token"],
        )
        return self._tokenizer.encode(text)

    def _decode(
        self,
        prompt: list[int],
        max_tokens: int,
        deliver: Callable[[int], None],
        unwanted: threading.Event,
    ) -> None:
        may_wait_s = _WAIT_FOR_VOICE_S if self._crowds_voice else 0
        with self._cpu:
            # The last token is always read, because the logits come from it.
            state = self._model.resumed(*self._cache.best(prompt[:-1]), len(prompt))
            ids = list(prompt)
            while not unwanted.is_set():
                logits = self._model.read(state, ids[len(state.ids) :][:_PIECE_TOKENS])
                if len(state.ids) == len(ids):
                    ids.append(_likeliest(logits, ids[len(prompt) :]))
                    deliver(ids[-1])
                    if ids[-1] in self._settings["end_ids"] or len(ids) == len(prompt) + max_tokens:
                        break
                    may_wait_s -= SPEAKING.give(may_wait_s)
                self._cpu.give_way()
            self._cache.keep(state)


def _likeliest(logits: Floats, said: list[int]) -> int:
    repeats = logits[said]
    logits[said] = np.minimum(repeats * _REPETITION_PENALTY, repeats / _REPETITION_PENALTY)
    return int(logits.argmax())
