"""Judges from its loudness whether speech has come to an end, or has only broken off."""

from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.spectrum import line_power
from antiphon_engine.audio.vad import FRAME_MS

# A voice sinks over a sentence's last syllables, which are compared with those before them.
_ENDING_FRAMES, _SENTENCE_FRAMES = 320 // FRAME_MS, 3000 // FRAME_MS
_RISE_DB = 0.5
# Fainter frames are the gaps between syllables, and the silence that voice detection is late for.
_SYLLABLE_RANGE_DB = 20


class Cadence:
    def __init__(self) -> None:
        self._powers: deque[float] = deque(maxlen=_SENTENCE_FRAMES)

    def hear(self, frame: Pcm) -> None:
        """Takes a frame of speech."""
        self._powers.append(line_power(frame))

    @property
    def ends_without_falling(self) -> bool:
        """Whether the voice ended as if there were more to come.

        False also for speech that is too short to tell.
        """
        levels_db = 10 * np.log10(np.array(self._powers) + 1)
        levels_db = levels_db[levels_db > levels_db.max(initial=0) - _SYLLABLE_RANGE_DB]
        if len(levels_db) <= _ENDING_FRAMES:
            return False
        return bool(levels_db[-_ENDING_FRAMES:].mean() > levels_db.mean() + _RISE_DB)
