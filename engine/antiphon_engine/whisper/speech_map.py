"""Where a segment's speech is. Whisper invents words for silence, and skips some after a pause."""

from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector

FRAMES_PER_S = LISTEN_RATE_HZ // FRAME_SAMPLES
# Below the usual 0.5, because a word that is skipped here is lost.
_SPEECH_PROBABILITY = 0.35
_MARGIN_FRAMES = FRAMES_PER_S
# A phrase of at least this length ends at a gap of at least that: the longer, the readier.
_PHRASE_AND_GAP_FRAMES = ((2 * FRAMES_PER_S, 18), (8 * FRAMES_PER_S, 10))
_LEAD_IN_FRAMES = 4


class SpeechMap:
    def __init__(self, detector: VoiceDetector) -> None:
        self._detector = detector
        self._stream = VadStream()
        self._scored: list[Pcm] = []
        self._unscored: list[Pcm] = []
        self._voiced: list[bool] = []
        self._phrase_start_frame: int | None = None
        self.samples = 0
        self.speech_end_samples = 0
        self.phrase_ends: deque[int] = deque()
        """In samples. They depend on the audio alone, never on how it arrived."""

    def add(self, samples: Pcm) -> None:
        self._unscored.append(samples)
        self.samples += len(samples)

    async def score(self) -> None:
        while frames := self.samples // FRAME_SAMPLES - len(self._voiced):
            whole, rest = np.split(join(self._unscored), [frames * FRAME_SAMPLES])
            self._scored.append(whole)
            self._unscored = [rest]
            for probability in await self._detector.score(self._stream, whole):
                self._add_frame(probability >= _SPEECH_PROBABILITY)

    def _add_frame(self, is_voiced: bool) -> None:
        self._voiced.append(is_voiced)
        frames, start = len(self._voiced), self._phrase_start_frame
        if is_voiced:
            self.speech_end_samples = frames * FRAME_SAMPLES
            self._phrase_start_frame = frames if start is None else start
        elif start is not None:
            end = self.speech_end_samples // FRAME_SAMPLES
            if any(end - start >= p and frames - end >= g for p, g in _PHRASE_AND_GAP_FRAMES):
                self.phrase_ends.append((frames - _LEAD_IN_FRAMES) * FRAME_SAMPLES)
                self._phrase_start_frame = None

    def voiced_frames(self, start_samples: int, end_samples: int) -> int:
        return sum(self._voiced[start_samples // FRAME_SAMPLES : end_samples // FRAME_SAMPLES])

    def clip(self, start_samples: int, end_samples: int) -> Pcm:
        """A stretch of the audio, without whatever is more than a margin away from its speech."""
        first, last = start_samples // FRAME_SAMPLES, end_samples // FRAME_SAMPLES
        keep = np.zeros(last - first + 1, bool)
        for frame in np.flatnonzero(self._voiced[first : last + 1]).tolist():
            keep[max(0, frame - _MARGIN_FRAMES) : frame + _MARGIN_FRAMES + 1] = True
        audio = join(self._scored + self._unscored)[first * FRAME_SAMPLES : end_samples]
        return audio[keep.repeat(FRAME_SAMPLES)[: len(audio)]]
