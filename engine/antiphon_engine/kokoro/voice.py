"""Kokoro as a `Voice`. Each worker makes its own phonemes, and one process makes the sound."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator

import numpy as np
import orjson

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.host.supervisor import ModelHosts, ModelProgram
from antiphon_engine.kokoro import DEFAULT_MODEL, RATE_HZ
from antiphon_engine.kokoro.messages import KokoroKind, KokoroOptions, Order, Runtime
from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.voices import listed
from antiphon_engine.onnx_kit.threads import ModelThreads

logger = logging.getLogger(__name__)


class _Answer(asyncio.Queue[Pcm | BackendError]):
    def take(self, kind: int, payload: bytes) -> None:
        if kind == KokoroKind.SAMPLES:
            self.put_nowait(np.frombuffer(payload, np.int16))
        else:
            self.put_nowait(BackendError("model_error", "The local voice failed on a phrase."))

    def lose(self) -> None:
        # A restart takes longer than a caller would wait in the middle of a reply.
        message = "The voice has stopped and is restarting."
        self.put_nowait(BackendError("engine_restarting", message))


class KokoroVoice:
    rate_hz = RATE_HZ

    def __init__(
        self, model: str | None, default_voice: str | None, runtime: Runtime, hosts: ModelHosts
    ) -> None:
        options = KokoroOptions(model=model or DEFAULT_MODEL, runtime=runtime)
        self.info = ModelInfo("kokoro", "voice")
        self.link = hosts.link(ModelProgram("Kokoro", __package__, options))
        self._default_voice = default_voice
        self._is_quiet = hosts.in_worker
        self._threads = ModelThreads("voice", 1)

    @property
    def strained(self) -> bool:
        return self.link.strained

    @property
    def restarts(self) -> int:
        return self.link.restarts

    async def start(self) -> None:
        await self.link.start()
        described = self.link.description
        voices = listed(described["voices"], self._default_voice)
        self.info = ModelInfo(self.info.name, "voice", voices=voices)
        self._by_name = {v.alias: v for v in voices if v.alias} | {v.name: v for v in voices}
        self._phonemiser = await self._threads.run(lambda _: Phonemiser(described["vocabulary"]))
        if not self._is_quiet:
            logger.info("Kokoro has %d voices, and runs in %s.", len(voices), described["runner"])

    async def aclose(self) -> None:
        await self.link.aclose()
        await self._threads.aclose()

    async def speak(
        self, text: str, voice: str, speed: float, priority: Priority = LIVE
    ) -> AsyncGenerator[Pcm]:
        chosen = self._by_name.get(voice, self.info.voices[0])
        # Slow speech is more work for each phoneme.
        limit = int(self.link.description["max_phonemes"] * min(speed, 1))
        phrases = await self._threads.run(
            lambda _: self._phonemiser.phrases(text, chosen.locale, limit), priority
        )
        for phonemes in phrases:
            samples = await self._say(phonemes, chosen.name, speed, priority)
            priority = priority.after(len(samples) / RATE_HZ, time.monotonic())
            yield samples

    async def _say(self, phonemes: list[int], voice: str, speed: float, priority: Priority) -> Pcm:
        """A silent process is ended by its supervisor, and that ends this wait."""
        order = Order(
            phonemes=phonemes,
            voice=voice,
            speed=speed,
            is_background=priority.is_background,
            due_s=priority.due_s,
        )
        answer = _Answer()
        with self.link.open_stream(answer) as send:
            send(KokoroKind.SAY, orjson.dumps(order))
            outcome = await answer.get()
        if isinstance(outcome, BackendError):
            raise outcome
        return outcome
