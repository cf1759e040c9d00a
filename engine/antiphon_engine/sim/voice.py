"""A voice that gives each word a tone of a known length."""

import asyncio
import zlib
from collections.abc import AsyncGenerator
from functools import lru_cache

import numpy as np

from antiphon_engine.audio.pcm import Pcm, from_float
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.contract.priority import LIVE, Priority

RATE_HZ = 24_000
WORD_MS = 200
_NOTES_HZ = (262, 294, 330, 392, 440, 523, 587, 659)
_FADE_SAMPLES = RATE_HZ // 100


class SimVoice:
    info = ModelInfo("sim-voice", "voice")
    rate_hz = RATE_HZ
    restarts = 0
    strained = False

    def __init__(self, pace: float = 0) -> None:
        self._pace = pace

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def speak(
        self, text: str, voice: str, speed: float, priority: Priority = LIVE
    ) -> AsyncGenerator[Pcm]:
        samples = round(RATE_HZ * WORD_MS / 1000 / speed)
        for word in text.split():
            await asyncio.sleep(self._pace * samples / RATE_HZ)
            note = zlib.crc32(word.encode(errors="replace")) % len(_NOTES_HZ)
            yield _tone(_NOTES_HZ[note], samples)


@lru_cache(maxsize=64)
def _tone(pitch_hz: int, samples: int) -> Pcm:
    at = np.arange(samples)
    fade = np.minimum(np.minimum(at, at[::-1]) / _FADE_SAMPLES, 1)
    return from_float(0.2 * fade * np.sin(2 * np.pi * pitch_hz * at / RATE_HZ))
