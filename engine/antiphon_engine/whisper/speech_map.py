"""Where a segment's speech is. Whisper invents words for silence, and skips some after a pause."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_engine.contract.details import Gap, Word

FRAMES_PER_S = LISTEN_RATE_HZ // FRAME_SAMPLES
_FRAME_S = FRAME_SAMPLES / LISTEN_RATE_HZ
# Below the usual 0.5, because a word that is skipped here is lost.
_SPEECH_PROBABILITY = 0.35
# A cough can pass for speech, but seldom this surely.
_SURE_PROBABILITY, _SURE_FRAMES = 0.9, 3
_MARGIN_FRAMES = FRAMES_PER_S
# A phrase of at least this length ends at a gap of at least that: the longer, the readier.
_PHRASE_AND_GAP_FRAMES = ((2 * FRAMES_PER_S, 18), (8 * FRAMES_PER_S, 10))
_LEAD_IN_FRAMES = 4
# A change of language is looked for at shorter pauses. Less speech than this is too little to tell.
_STRETCH_PAUSE_FRAMES, _STRETCH_SPEECH_FRAMES = 4, FRAMES_PER_S
# No token takes this long to say, so one that is aligned with as much stands for skipped words.
_UNREAD_FRAMES = 3 * FRAMES_PER_S // 2


class SpeechMap:
    def __init__(self, detector: VoiceDetector) -> None:
        self._detector = detector
        self._stream = VadStream()
        self._scored: list[Pcm] = []
        self._unscored: list[Pcm] = []
        self._voiced: list[bool] = []
        self._sure: list[bool] = []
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
                self._sure.append(probability >= _SURE_PROBABILITY)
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

    def is_surely_speech(self, start_samples: int, end_samples: int) -> bool:
        frames = self._sure[start_samples // FRAME_SAMPLES : end_samples // FRAME_SAMPLES]
        return sum(frames) >= _SURE_FRAMES

    def clip(self, start_samples: int, end_samples: int) -> Pcm:
        """A stretch of the audio, without whatever is more than a margin away from its speech."""
        first = start_samples // FRAME_SAMPLES
        audio = join(self._scored + self._unscored)[first * FRAME_SAMPLES : end_samples]
        return audio[self._kept(start_samples, end_samples).repeat(FRAME_SAMPLES)[: len(audio)]]

    def place(self, pieces: Iterable[Word], start_samples: int, end_samples: int) -> list[Word]:
        """Move pieces from the clock of that stretch's `clip` to the segment's.

        Whisper's alignment leaves no gaps, so a piece is cut down to its longest run of speech.
        """
        kept = self._kept(start_samples, end_samples)
        frames = np.flatnonzero(kept) + start_samples // FRAME_SAMPLES
        voiced = [*self._voiced, False]
        placed = []
        for piece in pieces:
            start_s, end_s = (_unclipped_s(frames, s) for s in (piece.start_s, piece.end_s))
            span = range(int(start_s / _FRAME_S), min(int(end_s / _FRAME_S) + 1, len(voiced)))
            runs = [list(run) for is_voiced, run in groupby(span, voiced.__getitem__) if is_voiced]
            if run := max(runs, key=len, default=None):
                start_s = max(start_s, run[0] * _FRAME_S)
                end_s = max(start_s, min(end_s, (run[-1] + 1) * _FRAME_S))
            placed.append(replace(piece, start_s=start_s, end_s=end_s))
        return _with_tails([p for p in placed if any(map(str.isalnum, p.text))], voiced)

    def stretch_edges(self, start_samples: int, end_samples: int) -> list[int]:
        """The two ends, and between them the middle of each pause with enough speech around it."""
        voiced = np.flatnonzero(self._voiced)
        voiced = voiced[
            (start_samples <= voiced * FRAME_SAMPLES) & (voiced * FRAME_SAMPLES < end_samples)
        ]
        edges, taken = [start_samples], 0
        for after in (np.flatnonzero(np.diff(voiced) > _STRETCH_PAUSE_FRAMES) + 1).tolist():
            if min(after - taken, len(voiced) - after) >= _STRETCH_SPEECH_FRAMES:
                edges.append(int(voiced[after - 1] + voiced[after]) // 2 * FRAME_SAMPLES)
                taken = after
        return [*edges, end_samples]

    def in_clip(self, start_samples: int, end_samples: int, at_samples: int) -> int:
        """Where a place is in that stretch's `clip`."""
        frames = at_samples // FRAME_SAMPLES - start_samples // FRAME_SAMPLES
        return int(self._kept(start_samples, end_samples)[:frames].sum()) * FRAME_SAMPLES

    def unread(
        self, start_samples: int, end_samples: int, pieces: Sequence[Word]
    ) -> tuple[Gap, ...]:
        """The speech that a pass over that stretch's `clip` left out, given its aligned pieces."""
        frames = np.flatnonzero(self._kept(start_samples, end_samples))
        frames += start_samples // FRAME_SAMPLES
        is_voiced = np.array([*self._voiced, False])
        parts = np.split(frames, [int(piece.end_s / _FRAME_S) for piece in pieces])
        return tuple(
            Gap(int(speech[0]) * _FRAME_S, int(speech[-1] + 1) * _FRAME_S)
            for speech in (part[is_voiced[part]] for part in parts)
            if len(speech) >= _UNREAD_FRAMES
        )

    def _kept(self, start_samples: int, end_samples: int) -> NDArray[np.bool_]:
        first, last = start_samples // FRAME_SAMPLES, end_samples // FRAME_SAMPLES
        keep = np.zeros(last - first + 1, bool)
        for frame in np.flatnonzero(self._voiced[first : last + 1]).tolist():
            keep[max(0, frame - _MARGIN_FRAMES) : frame + _MARGIN_FRAMES + 1] = True
        return keep


def _with_tails(pieces: list[Word], voiced: list[bool]) -> list[Word]:
    """The pieces, with each word lasting to the end of its sound.

    The alignment gives the end of a word's sound to the punctuation after it. Give it back.
    """
    limits_s = [piece.start_s for piece in pieces[1:]] + [math.inf]
    whole = []
    for piece, limit_s in zip(pieces, limits_s, strict=False):
        quiet_s = voiced.index(False, min(int(piece.end_s / _FRAME_S), len(voiced) - 1)) * _FRAME_S
        whole.append(replace(piece, end_s=max(piece.end_s, min(quiet_s, limit_s))))
    return whole


def _unclipped_s(kept_frames: NDArray[np.intp], clip_s: float) -> float:
    index = min(int(clip_s / _FRAME_S), len(kept_frames) - 1)
    return clip_s + int(kept_frames[index] - index) * _FRAME_S
