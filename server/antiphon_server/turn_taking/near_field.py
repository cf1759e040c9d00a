"""`noise_reduction: near_field`: tells the caller's voice from far quieter ones, by its level."""

from collections import deque

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.spectrum import line_power
from antiphon_engine.audio.vad import FRAME_MS

# The caller's level is that of the loud syllables in their last few seconds of speech.
_LEVEL_FRAMES, _LEVEL_PERCENTILE = 5000 // FRAME_MS, 90
_QUIETER_DB = 12
# A syllable's faint end counts as loud as its vowel.
_SYLLABLE_FRAMES = 4
# A caller who has moved away from the microphone must not be shut out for good.
_FORGET_FRAMES = 20_000 // FRAME_MS


class NearField:
    def __init__(self) -> None:
        self._powers: deque[float] = deque(maxlen=_LEVEL_FRAMES)
        self._recent: deque[float] = deque(maxlen=_SYLLABLE_FRAMES)
        self._floor = 0.0
        self._frames_since_caller = 0

    def is_background(self, frame: Pcm, *, is_voiced: bool) -> bool:
        """Whether a frame is far quieter than the caller.

        Takes every frame, in order. Nothing is background until the caller has spoken.
        """
        self._recent.append(line_power(frame) if is_voiced else 0)
        self._frames_since_caller += 1
        if self._frames_since_caller == _FORGET_FRAMES:
            self._powers.clear()
            self._floor = 0
        return is_voiced and max(self._recent) < self._floor

    def learn(self) -> None:
        """The last frame was the caller's speech."""
        self._frames_since_caller = 0
        self._powers.append(self._recent[-1])
        level = sorted(self._powers)[len(self._powers) * _LEVEL_PERCENTILE // 100]
        self._floor = level / 10 ** (_QUIETER_DB / 10)
