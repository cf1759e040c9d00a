"""Notices a recogniser that hears speech and says nothing, as Voxtral can for minutes on end."""

from collections.abc import Sequence

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_engine.contract.turn_audio import TurnInput

BLANK_LIMIT_S = 10
_LIMIT_SAMPLES = BLANK_LIMIT_S * LISTEN_RATE_HZ
# Speech is counted in half seconds, so that the gaps between words count too.
_SLICE_SAMPLES = 16 * FRAME_SAMPLES
_SPEECH_FRAMES_PER_SLICE = 4
_SPEECH_PROBABILITY = 0.5
_INAUDIBLE_PEAK = 32


class BlankWatch:
    """Counts the speech since the last text. It costs nothing until a long stretch has no text."""

    def __init__(self, detector: VoiceDetector, speech_samples: int = 0) -> None:
        self._detector = detector
        self._stream: VadStream | None = None
        self._scored_to = 0
        self.speech_samples = speech_samples
        self.due_at_samples = _LIMIT_SAMPLES - speech_samples
        """The limit cannot be reached before this much of the segment is decoded."""

    def saw_text(self, at_samples: int) -> None:
        self._stream = None
        self._scored_to = at_samples
        self.speech_samples = 0
        self.due_at_samples = at_samples + _LIMIT_SAMPLES

    async def is_over_limit(self, fed: Sequence[TurnInput], decoded_samples: int) -> bool:
        audio = _between(fed, self._scored_to, decoded_samples)
        self._stream = self._stream or VadStream()
        for start in range(0, len(audio), _SLICE_SAMPLES):
            piece = audio[start : start + _SLICE_SAMPLES]
            if piece.max() <= _INAUDIBLE_PEAK:
                continue
            scores = await self._detector.score(self._stream, piece)
            if sum(score >= _SPEECH_PROBABILITY for score in scores) >= _SPEECH_FRAMES_PER_SLICE:
                self.speech_samples += len(piece)
            if self.speech_samples >= _LIMIT_SAMPLES:
                return True
        self._scored_to += len(audio)
        missing = _LIMIT_SAMPLES - self.speech_samples
        self.due_at_samples = self._scored_to + max(missing, _SLICE_SAMPLES)
        return False


def _between(fed: Sequence[TurnInput], start: int, end: int) -> Pcm:
    pieces: list[Pcm] = []
    at = 0
    for chunk in fed:
        if isinstance(chunk, np.ndarray):
            if at < end and at + len(chunk) > start:
                pieces.append(chunk[max(start - at, 0) : end - at])
            at += len(chunk)
    return join(pieces)
