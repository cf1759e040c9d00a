"""Where a turn that outgrows the context is cut. Only the audio decides, never its chunking."""

import math
from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm

# A cut is looked for in the second half of a segment, but no further from its end than this.
_PAUSE_REACH_SAMPLES = 30 * LISTEN_RATE_HZ
_SEARCH_REACH_SAMPLES = 6 * LISTEN_RATE_HZ

_BLOCK_SAMPLES = LISTEN_RATE_HZ // 50
# Longer than the closure of a stop consonant, which is silent too.
_WINDOW_BLOCKS = 10
# A window this far below the loudest block (35 dB) is a pause, and no better one is awaited.
_CLEAR_PAUSE_RATIO = 10**-3.5


class Cutter:
    """Passes one segment's audio through, and ends the segment at its best late pause.

    Near the limit, the audio after the quietest place so far is held back, since it may turn out
    to belong to the next segment.
    """

    def __init__(self, limit_samples: int, *, fill: bool = False) -> None:
        """With `fill`, it passes over early pauses to make the segment nearly full."""
        self._limit = limit_samples
        pause_reach_samples = _SEARCH_REACH_SAMPLES if fill else _PAUSE_REACH_SAMPLES
        self._pause_from = max(limit_samples // 2, limit_samples - pause_reach_samples)
        self._search_from = max(limit_samples // 2, limit_samples - _SEARCH_REACH_SAMPLES)
        self._scanned = self._search_from
        self._window: deque[float] = deque(maxlen=_WINDOW_BLOCKS)
        self._loudest = 0.0
        self._best_score = math.inf
        self._best_at = self._search_from
        self._at_late_pause = False
        self.passed_samples = 0
        self.held = NO_SAMPLES
        """Once `is_cut`, the start of the next segment, which is never empty."""
        self.is_cut = False

    def shorten(self, limit_samples: int) -> None:
        """Cut as if the limit were this, or as soon after it as a quiet place can be found."""
        search_from = max(limit_samples // 2, self.passed_samples)
        if search_from < self._search_from:
            self._limit = min(self._limit, search_from + limit_samples // 2)
            self._pause_from = min(self._pause_from, search_from)
            self._search_from = self._scanned = self._best_at = search_from

    def push(self, samples: Pcm) -> Pcm:
        """Take a chunk that is not empty, and give the audio that is now sure to be ours."""
        if self._at_late_pause:
            self.held, self.is_cut = samples, True
            return NO_SAMPLES
        received = self.passed_samples + len(self.held) + len(samples)
        if received <= self._search_from:
            self.passed_samples = received
            return samples
        self.held = np.concatenate((self.held, samples)) if len(self.held) else samples
        found_pause = self._scan(min(received, self._limit))
        self.is_cut = found_pause or received > self._limit
        return self._pass(self._best_at - self.passed_samples)

    def pause(self) -> Pcm:
        """The speaker has stopped: give all that is held, and cut here if it is late enough."""
        samples = self.release()
        self._at_late_pause = self.passed_samples >= self._pause_from
        return samples

    def release(self) -> Pcm:
        return self._pass(len(self.held))

    def _pass(self, count: int) -> Pcm:
        samples, self.held = self.held[:count], self.held[count:]
        self.passed_samples += len(samples)
        return samples

    def _scan(self, until: int) -> bool:
        """Score each new place, and stop early at a clear pause."""
        start = self._scanned - self.passed_samples
        count = (until - self._scanned) // _BLOCK_SAMPLES
        blocks = self.held[start : start + count * _BLOCK_SAMPLES].reshape(count, _BLOCK_SAMPLES)
        for energy in np.square(blocks, dtype=np.int64).sum(axis=1).tolist():
            self._scanned += _BLOCK_SAMPLES
            self._window.append(energy)
            self._loudest = max(self._loudest, energy)
            if len(self._window) < _WINDOW_BLOCKS:
                continue
            middle = _WINDOW_BLOCKS // 2
            around = sum(self._window) / _WINDOW_BLOCKS
            score = around + (self._window[middle - 1] + self._window[middle]) / 2
            is_clear = around <= self._loudest * _CLEAR_PAUSE_RATIO
            if is_clear or score <= self._best_score:
                self._best_score = score
                self._best_at = self._scanned - middle * _BLOCK_SAMPLES
            if is_clear:
                return True
        return False


def quietest_place(samples: Pcm) -> int:
    """The middle of the quietest block."""
    blocks = samples[: len(samples) // _BLOCK_SAMPLES * _BLOCK_SAMPLES].reshape(-1, _BLOCK_SAMPLES)
    energies = np.square(blocks, dtype=np.int64).sum(axis=1)
    return int((energies.argmin() + 0.5) * _BLOCK_SAMPLES) if len(blocks) else 0
