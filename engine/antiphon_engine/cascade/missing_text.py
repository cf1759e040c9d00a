"""Notices a recogniser that hears speech and says nothing, as Voxtral can for minutes on end.

Places here are samples from the start of the turn.
"""

from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_engine.contract.turn_audio import TurnInput

# Speech is counted in half seconds, so that the gaps between words count too.
SLICE_SAMPLES = 16 * FRAME_SAMPLES
_SPEECH_FRAMES_PER_SLICE = 4
_SPEECH_PROBABILITY = 0.5
_INAUDIBLE_PEAK = 32


class KeptInput:
    """What the recogniser has been given, for as long as it may have to be given again."""

    def __init__(self) -> None:
        self.items: deque[TurnInput] = deque()
        self.end_samples = 0

    def add(self, item: TurnInput) -> None:
        self.items.append(item)
        self.end_samples += _length(item)

    def between(self, start: int, end: int) -> Pcm:
        pieces, at = [], self.end_samples
        for item in reversed(self.items):
            if at <= start:
                break
            at -= _length(item)
            if isinstance(item, np.ndarray) and at < end:
                pieces.append(item[max(start - at, 0) : end - at])
        return join(pieces[::-1])

    def forget_before(self, start: int) -> None:
        at = self.end_samples - sum(map(_length, self.items))
        while self.items and (at := at + _length(self.items[0])) <= start:
            self.items.popleft()

    def take_from(self, start: int) -> list[TurnInput]:
        taken: list[TurnInput] = []
        while self.end_samples > start and self.items:
            item = self.items.pop()
            self.end_samples -= _length(item)
            if isinstance(item, np.ndarray) and self.end_samples < start:
                head, item = np.split(item, [start - self.end_samples])
                self.add(head)
            taken.append(item)
        return taken[::-1]


def _length(item: TurnInput) -> int:
    return len(item) if isinstance(item, np.ndarray) else 0


class BlankWatch:
    """Counts the speech since the last text. It costs nothing until a stretch has no text."""

    def __init__(self, detector: VoiceDetector, kept: KeptInput) -> None:
        self._detector = detector
        self._kept = kept
        self.count_from(0)

    def count_from(self, at_samples: int) -> None:
        self.speech_samples = 0
        self.speech_start: int | None = None
        self._scored_to = at_samples
        self._stream: VadStream | None = None

    def may_reach(self, limit_s: float, until_samples: int) -> bool:
        unscored = until_samples - self._scored_to
        return self.speech_samples + unscored >= limit_s * LISTEN_RATE_HZ

    async def reaches(self, limit_s: float, until_samples: int) -> bool:
        """Whether there is that much speech up to `until_samples`."""
        self._stream = self._stream or VadStream()
        audio = self._kept.between(self._scored_to, until_samples)
        for start in range(0, len(audio) - SLICE_SAMPLES + 1, SLICE_SAMPLES):
            if self.speech_samples >= limit_s * LISTEN_RATE_HZ:
                break
            piece = audio[start : start + SLICE_SAMPLES]
            if piece.max() > _INAUDIBLE_PEAK:
                scores = await self._detector.score(self._stream, piece)
                if (
                    sum(score >= _SPEECH_PROBABILITY for score in scores)
                    >= _SPEECH_FRAMES_PER_SLICE
                ):
                    if not self.speech_samples:
                        self.speech_start = self._scored_to
                    self.speech_samples += SLICE_SAMPLES
            self._scored_to += SLICE_SAMPLES
        return self.speech_samples >= limit_s * LISTEN_RATE_HZ
