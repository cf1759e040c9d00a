"""Times speech over a reply, and says when it has gone on too long to wait for its pause."""

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.spectrum import line_power
from antiphon_engine.audio.vad import FRAME_MS

# That is after the first of these times, or after the second if the speech is trailing off.
_CLEAR_MS, _TRAILING_MS = 640, 736
# Sooner by this much if its words are then read, which takes about as long.
_READING_MS = 128
# An echo hides the first, faint frames of the caller's speech.
_MASKED_MS = 64
# Sounds this close to a turn's onset are part of it.
_GAP_MS = 128
# A closed mouth lets out little above this, so the hum that ends "mm-hm" counts as trailing off.
_OPEN_MOUTH_HZ = 500
_TRAILING_SHARE = 0.003


class BargeInTimer:
    def __init__(self, *, words_are_read: bool) -> None:
        self._lead_ms = _READING_MS if words_are_read else 0
        self.restart()

    def restart(self) -> None:
        self._elapsed_ms = self._gap_ms = 0
        self._power = self._peak_power = 0.0

    def hear(self, frame: Pcm) -> None:
        """Takes a frame of the caller's speech."""
        self._elapsed_ms += FRAME_MS
        self._gap_ms = 0
        self._power = line_power(frame, _OPEN_MOUTH_HZ)
        self._peak_power = max(self._peak_power, self._power)

    def wait(self, *, has_begun: bool) -> None:
        """Takes any other frame. Once the turn `has_begun`, only a verdict restarts the count."""
        self._gap_ms += FRAME_MS
        if not has_begun and self._gap_ms > _GAP_MS:
            self.restart()
        elif self._elapsed_ms:
            self._elapsed_ms += FRAME_MS

    @property
    def is_overdue(self) -> bool:
        """It has lasted as long as any speech may, so its words should not wait for a pause."""
        return self._elapsed_ms + self._lead_ms >= _TRAILING_MS

    def is_reached(self, *, line_echoes: bool) -> bool:
        is_trailing = self._power < _TRAILING_SHARE * self._peak_power
        limit_ms = (_TRAILING_MS if is_trailing else _CLEAR_MS) - line_echoes * _MASKED_MS
        return not self._gap_ms and self._elapsed_ms + self._lead_ms >= limit_ms
