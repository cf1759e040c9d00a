"""Decides when speech over a reply has gone on for too long to be a backchannel."""

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import FRAME_MS

# Speech interrupts after the first of these times, or after the second if it is trailing off.
_CLEAR_MS, _TRAILING_MS = 608, 736
# An echo hides the first, faint frames of the caller's speech.
_MASKED_MS = 64
# Sounds this close to a turn's onset are part of it.
_GAP_MS = 128
# 500 to 3400 Hz. A closed mouth lets little of this out, so the hum that ends "mm-hm" is faint.
_OPEN_MOUTH_BINS = slice(16, 109)
_TRAILING_SHARE = 0.01


class Insistence:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._elapsed_ms = self._gap_ms = 0
        self._power = self._peak_power = 0.0

    def hear(self, frame: Pcm) -> None:
        """Takes a frame of the caller's speech."""
        self._elapsed_ms += FRAME_MS
        self._gap_ms = 0
        band = np.fft.rfft(frame * np.hanning(len(frame)))[_OPEN_MOUTH_BINS]
        self._power = np.vdot(band, band).real
        self._peak_power = max(self._peak_power, self._power)

    def wait(self, *, in_turn: bool) -> None:
        """Takes any other frame that may lie inside an utterance."""
        self._gap_ms += FRAME_MS
        if not in_turn and self._gap_ms > _GAP_MS:
            self.restart()
        elif self._elapsed_ms:
            self._elapsed_ms += FRAME_MS

    @property
    def is_overdue(self) -> bool:
        """It has lasted as long as any speech may, so its words should not wait for a pause."""
        return self._elapsed_ms >= _TRAILING_MS

    def is_reached(self, *, line_echoes: bool) -> bool:
        is_trailing = self._power < _TRAILING_SHARE * self._peak_power
        limit_ms = (_TRAILING_MS if is_trailing else _CLEAR_MS) - line_echoes * _MASKED_MS
        return not self._gap_ms and self._elapsed_ms >= limit_ms
