"""Finds the model on a vLLM-Omni server, watches that server, and opens sessions on it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import orjson

from antiphon_engine import http_client
from antiphon_engine.contract.engine import (
    Control,
    Emit,
    Engine,
    EngineInfo,
    EngineSession,
    EngineStats,
    ModelInfo,
)
from antiphon_engine.contract.errors import BackendError, StartupError
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.minicpm import media
from antiphon_engine.minicpm.context import MIN_MODEL_LEN, ContextWindow
from antiphon_engine.minicpm.dialogue import Dialogue, ServedModel
from antiphon_engine.minicpm.session import MiniCpmSession
from antiphon_engine.minicpm.upstream import OUTPUT_RATE_HZ, Address, Upstream

log = logging.getLogger(__name__)

# As in the deploy file that vLLM-Omni ships. It does not report its own.
DEFAULT_MAX_SESSIONS = 4
HEALTH_INTERVAL_S = 2.0
HTTP_TIMEOUT_S = 10.0
_IGNORED = frozenset[Control]({"temperature", "reasoning", "voice", "speed", "reply_length"})


class MiniCpmEngine:
    def __init__(
        self,
        url: str,
        model: str | None,
        max_model_len: int | None,
        max_sessions: int | None,
        transcriber: Engine,
    ) -> None:
        self._url = url
        self._wanted_model = model
        self._wanted_model_len = max_model_len
        self._max_sessions = max_sessions or DEFAULT_MAX_SESSIONS
        self._transcriber = transcriber
        self._model: ServedModel
        self._upstream_healthy = False
        self._watcher: asyncio.Task[None] | None = None
        self._dialogues: dict[Dialogue, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._context_losses = 0

    @property
    def info(self) -> EngineInfo:
        model = ModelInfo(
            self._model.name, "duplex", self._model.max_model_len, ignores=_IGNORED, provider="vllm"
        )
        return EngineInfo(
            name="minicpm",
            models=(model, *self._transcriber.info.models),
            output_rate_hz=OUTPUT_RATE_HZ,
            max_sessions=self._max_sessions,
            tools="refused",
            takes_images=True,
            simulated=self._transcriber.info.simulated,
            gives_drafts=self._transcriber.info.gives_drafts,
            can_drop_turns=False,
            reads_text=False,
            takes_own_turns=True,
        )

    @property
    def healthy(self) -> bool:
        return self._upstream_healthy and self._transcriber.healthy

    def stats(self) -> EngineStats:
        stats = self._transcriber.stats()
        waiting_s = max((d.waiting_units for d in self._dialogues), default=0)
        return replace(
            stats,
            rollovers=stats.rollovers + self._context_losses,
            lag_s=max(stats.lag_s, waiting_s),
        )

    async def start(self) -> None:
        address = Address.parse(self._url)
        name, served_len = await self._find_model(address)
        max_model_len = self._wanted_model_len or served_len
        if not MIN_MODEL_LEN <= max_model_len <= served_len:
            raise StartupError(
                f"--max-model-len {max_model_len} does not suit {name} at {address.host}. "
                f"Give {MIN_MODEL_LEN} to {served_len}."
            )
        voice = await asyncio.to_thread(media.default_voice)
        self._model = ServedModel(address, name, max_model_len, voice)
        await self._try_session()
        await self._transcriber.start()
        self._upstream_healthy = True
        self._watcher = asyncio.create_task(self._watch())

    async def _find_model(self, address: Address) -> tuple[str, int]:
        try:
            page = await http_client.get(f"{address.http_url}/v1/models", HTTP_TIMEOUT_S)
            listing = orjson.loads(page.body)["data"]
            served = {str(card["id"]): int(card["max_model_len"]) for card in listing}
            name = self._wanted_model or str(listing[0]["id"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StartupError(
                f"vLLM-Omni at {address.host} did not list its models ({type(error).__name__}). "
                "Start it as docs/minicpm.md shows, or correct --omni-url."
            ) from error
        if name not in served:
            raise StartupError(
                f"vLLM-Omni at {address.host} serves {', '.join(served)}, not {name}. "
                "Correct --model, or leave it out."
            )
        return name, served[name]

    async def _try_session(self) -> None:
        model, voice = self._model, self._model.default_voice
        upstream = Upstream(model.address)
        try:
            window = ContextWindow(model.max_model_len, "", voice.samples)
            await upstream.open(model.name, "", voice, window)
        except BackendError as error:
            if error.code != "upstream_full":
                raise StartupError(
                    f"No duplex session opens at {model.address.host}: {error.message} "
                    "Serve the model with minicpmo_4_5.yaml, as docs/minicpm.md shows."
                ) from error
        finally:
            await upstream.aclose()

    async def _watch(self) -> None:
        health_url = f"{self._model.address.http_url}/health"
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S)
            try:
                healthy = (await http_client.get(health_url, HTTP_TIMEOUT_S)).status == 200
            except OSError:
                healthy = False
            if healthy != self._upstream_healthy:
                state = "back" if healthy else "down"
                log.warning("vLLM-Omni at %s is %s", self._model.address.host, state)
            self._upstream_healthy = healthy

    async def aclose(self) -> None:
        self._upstream_healthy = False
        for dialogue in list(self._dialogues):
            self._stop(dialogue)
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher, *self._closing])
        await self._transcriber.aclose()

    @asynccontextmanager
    async def open_session(
        self, emit: Emit, priority: Priority = LIVE
    ) -> AsyncIterator[EngineSession]:
        dialogue = Dialogue(self._model, emit, self._count_context_loss)
        task = self._dialogues[dialogue] = asyncio.create_task(dialogue.run())
        try:
            async with self._transcriber.open_session(emit, priority) as transcriber:
                yield MiniCpmSession(dialogue, transcriber, emit)
        finally:
            self._stop(dialogue)
            await asyncio.wait([task])

    def _stop(self, dialogue: Dialogue) -> None:
        """End a dialogue's task.

        Cancels once only, so that the dialogue always gets to free its upstream slot.
        """
        if task := self._dialogues.pop(dialogue, None):
            task.cancel()
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _count_context_loss(self) -> None:
        self._context_losses += 1
