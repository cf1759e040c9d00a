"""The caller's audio on its way to the session, as one unbroken stream.

It waits here while the session is behind, so that the marks and keys behind it are still read.
"""

import asyncio

import numpy as np

from antiphon_engine.audio import pcm
from antiphon_server.session.settings import AudioFormat

_MAX_WAITING_S = 60
# Ticks are counted, and not time, so that a stall of this process is not taken for silence.
_TICK_S = 0.25


class CallerAudio:
    def __init__(self, audio_format: AudioFormat, max_gap_s: float) -> None:
        silence = np.zeros(round(_TICK_S * audio_format.rate_hz), np.int16)
        self._silent_tick = pcm.encode(silence, audio_format.type)
        self._max_waiting_bytes = len(self._silent_tick) * _MAX_WAITING_S / _TICK_S
        self._ticks_before_silence = round(max_gap_s / _TICK_S)
        self._quiet_ticks = 0
        self._waiting = bytearray()
        self._arrived = asyncio.Event()
        self._taken = asyncio.Event()
        self.has_begun = asyncio.Event()
        """Set by the first audio, or by the silence that stands in for it."""

    async def put(self, audio: bytes) -> None:
        self._quiet_ticks = 0
        self._add(audio)
        while len(self._waiting) > self._max_waiting_bytes:
            self._taken.clear()
            await self._taken.wait()

    async def take(self) -> bytes:
        await self._arrived.wait()
        self._arrived.clear()
        audio = bytes(self._waiting)
        self._waiting.clear()
        self._taken.set()
        return audio

    async def fill_gaps(self) -> None:
        """A line that sends nothing must not leave a turn open for ever."""
        while True:
            await asyncio.sleep(_TICK_S)
            self._quiet_ticks = 0 if self._waiting else self._quiet_ticks + 1
            if self._quiet_ticks > self._ticks_before_silence:
                self._add(self._silent_tick)

    def _add(self, audio: bytes) -> None:
        self._waiting += audio
        self._arrived.set()
        self.has_begun.set()
