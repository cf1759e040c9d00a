"""Silences a channel where it holds only another channel's sound, so no word is written twice."""

import itertools
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.files.likeness import Span
from antiphon_engine.audio.vad import FRAME_SAMPLES, Floats

_FAINTER_DB, _MUCH_FAINTER_DB = 6, 10
_REMEMBERED_SPANS = 15
# Energy is a channel's own once it is this many times what bleed and noise would give.
_HEADROOM = 4
_OWN_SHARE = 0.2
# Bleed rings on in a room. These are its shares in the frames around the sound that caused it.
_RINGING = {-1: 1.0, **{frames: 0.7 ** max(0, frames - 1) for frames in range(12)}}
# The soft start and end of a word are kept with its vowel.
_KEPT_FRAMES = 9


class BleedGate:
    """Silences a channel while it holds only another's bleed.

    Learns how much of each channel reaches each other. Without bleed it changes nothing.
    """

    def __init__(self) -> None:
        self._measured: dict[tuple[int, int], deque[tuple[int, Floats]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_SPANS)
        )

    def learn(self, span: Span, channels: list[int]) -> None:
        for channel, other in itertools.permutations(channels, 2):
            if not (span.is_active(other) and span.is_louder(other, channel, _FAINTER_DB)):
                continue
            # A room blurs bleed, so one that is much fainter need not be a close copy.
            likeness, is_faint = (
                span.likeness(channel, other),
                span.is_louder(other, channel, _MUCH_FAINTER_DB),
            )
            if likeness.is_same or (is_faint and likeness.is_related):
                self._measured[channel, other].append(_measure(span, channel, other))

    def own_sound(self, span: Span, channel: int, channels: list[int]) -> Floats:
        others = (other for other in channels if other != channel)
        bleeds = [b for other in others if (b := self._bleed(span, channel, other)) is not None]
        wave: Floats = span.waves[channel]
        if not bleeds:
            return wave
        bands = span.bands[channel]
        noise = np.percentile(bands[bands.any(axis=1)], 10, axis=0) if bands.any() else 0
        expected = sum(bleeds) + noise
        own = np.maximum(bands - _HEADROOM * expected, 0).sum(axis=1)
        is_own = own > _OWN_SHARE * bands.sum(axis=1)
        is_kept = np.convolve(is_own, np.ones(2 * _KEPT_FRAMES + 1), "same") > 0
        return wave * _ramps(is_kept)

    def _bleed(self, span: Span, channel: int, other: int) -> Floats | None:
        """The energy that `other` is expected to leave in the channel's bands."""
        measured, source = list(self._measured[channel, other]), span.bands[other]
        if other < channel and _is_in_the_middle(span, channel, other):
            # A voice in the middle belongs to the first channel.
            measured = [_measure(span, channel, other)]
        if not measured:
            return None
        delays, all_gains = zip(*measured, strict=True)
        expected: Floats = _spread(source, int(np.median(delays))) * np.median(all_gains, axis=0)
        return expected


def _is_in_the_middle(span: Span, channel: int, other: int) -> bool:
    if span.is_louder(channel, other, _FAINTER_DB) or span.is_louder(other, channel, _FAINTER_DB):
        return False
    return span.is_active(other) and span.likeness(channel, other).is_same


def _measure(span: Span, channel: int, other: int) -> tuple[int, Floats]:
    """The copy's delay in frames, and its gain in each band."""
    gains = span.bands[channel].sum(axis=0) / (span.bands[other].sum(axis=0) + 1e-12)
    return span.likeness(channel, other).delay_frames, gains


def _spread(bands: Floats, delay_frames: int) -> Floats:
    frames = np.arange(len(bands)) - delay_frames
    echoes = [share * bands.take(frames - n, axis=0, mode="clip") for n, share in _RINGING.items()]
    loudest: Floats = np.max(echoes, axis=0)
    return loudest


def _ramps(is_kept: NDArray[np.bool_]) -> Floats:
    """A gain for each sample, with no steps that would click."""
    frames = np.arange(len(is_kept) * FRAME_SAMPLES) / FRAME_SAMPLES - 0.5
    return np.interp(frames, np.arange(len(is_kept)), is_kept).astype(np.float32)
