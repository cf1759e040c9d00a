"""Measures how alike a recording's channels are, over two seconds at a time."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, from_float
from antiphon_engine.audio.vad import FRAME_SAMPLES, Floats, VoiceDetector

STEP_SAMPLES = 32 * FRAME_SAMPLES
MARGIN_SAMPLES = 16 * FRAME_SAMPLES
"""A span has this much on each side of its step. It is also the longest delay that is found."""
SPAN_SAMPLES = STEP_SAMPLES + 2 * MARGIN_SAMPLES

# What a telephone carries, in 16 bands.
_LOW_HZ, _HIGH_HZ, _BANDS = 250, 3250, 16
# Of the whitened cross-correlation, which is 1 for a copy and near 0 for unrelated voices.
_RELATED_PEAK = 0.15
_SAME_CORRELATION = 0.75
_AUDIBLE_PEAK = 1 / 2000
_MODULATION = 4
# A note of music may pass for speech for a frame or two. A word lasts longer.
_SPEECH_FRAMES = 5
_SPEECH_PEAK = 0.5


@dataclass(frozen=True, slots=True)
class Likeness:
    delay_frames: int
    """By how much the first channel trails the second."""
    is_same: bool
    """They rise and fall together, as one sound does at any level, delay or phase."""
    is_related: bool
    """They share some sound, though each may have more."""


class Span:
    """`SPAN_SAMPLES` of every channel, shaped (channels, samples) with full scale at 1."""

    def __init__(self, waves: Floats) -> None:
        self.waves = waves
        self._compared: dict[tuple[int, int], Likeness] = {}
        self._has_speech: dict[int, bool] = {}

    @cached_property
    def bands(self) -> Floats:
        """Energy, shaped (channels, frames, bands)."""
        frames = self.waves.reshape(len(self.waves), -1, FRAME_SAMPLES)
        bins = _voice_bins(frames * np.hanning(FRAME_SAMPLES).astype(np.float32))
        energy: Floats = np.square(abs(bins)).reshape(*frames.shape[:2], _BANDS, -1).sum(axis=3)
        return energy

    @cached_property
    def _phases(self) -> NDArray[np.complex64]:
        # Tapered, since the span's own edges would be a sound that every channel shares.
        bins = _voice_bins(self.waves * _taper())
        return bins / (abs(bins) + np.float32(1e-12))

    def is_louder(self, channel: int, other: int, by_db: float) -> bool:
        return bool(self.bands[channel].sum() > self.bands[other].sum() * 10 ** (by_db / 10))

    def is_active(self, channel: int) -> bool:
        """Whether the channel holds more than silence or steady noise."""
        levels = np.sort(self.bands[channel].sum(axis=1))
        is_modulated = levels[-_SPEECH_FRAMES] > _MODULATION * levels[len(levels) // 10]
        return bool(is_modulated and abs(self.waves[channel]).max() > _AUDIBLE_PEAK)

    def has_speech(self, channel: int) -> bool:
        if channel not in self._has_speech:
            wave = self.waves[channel]
            scores = _detector().score_blocking(from_float(wave * _SPEECH_PEAK / abs(wave).max()))
            runs = (list(run) for is_on, run in groupby(scores, lambda s: s > 0.5) if is_on)
            self._has_speech[channel] = any(len(run) >= _SPEECH_FRAMES for run in runs)
        return self._has_speech[channel]

    def is_related(self, channel: int, other: int) -> bool:
        """Whether one channel carries the other's sound.

        As `likeness` says, but most stereo is settled without the search for a delay.
        """
        is_same = self._correlation(channel, other, 0) >= _SAME_CORRELATION
        return is_same or self.likeness(channel, other).is_related

    def likeness(self, channel: int, other: int) -> Likeness:
        if (channel, other) not in self._compared:
            delay_samples, peak = self._delay(channel, other)
            delay = round(delay_samples / FRAME_SAMPLES)
            correlation = max(self._correlation(channel, other, d) for d in {0, delay})
            is_same = correlation >= _SAME_CORRELATION
            is_related = is_same or peak >= _RELATED_PEAK
            delay *= peak >= _RELATED_PEAK
            self._compared[channel, other] = Likeness(delay, is_same, is_related)
            self._compared[other, channel] = Likeness(-delay, is_same, is_related)
        return self._compared[channel, other]

    def _delay(self, channel: int, other: int) -> tuple[int, float]:
        """The likeliest delay by GCC-PHAT, and its peak, which is 1 for an exact copy."""
        cross = self._phases[channel] * self._phases[other].conj()
        # Only the envelope matters, so a short transform of the band alone will do.
        size, stride = SPAN_SAMPLES // 4, 4
        reach = MARGIN_SAMPLES // stride
        peaks = np.roll(abs(np.fft.ifft(cross, size)), reach)[: 2 * reach + 1]
        return (int(peaks.argmax()) - reach) * stride, float(peaks.max()) * size / len(cross)

    def _correlation(self, channel: int, other: int, delay_frames: int) -> float:
        """The correlation over time of two channels' amplitudes in each band."""
        late, early = self.bands[channel], self.bands[other]
        if delay_frames < 0:
            late, early, delay_frames = early, late, -delay_frames
        a, b = np.sqrt(late[delay_frames:]), np.sqrt(early[: len(early) - delay_frames])
        a, b = a - a.mean(axis=0), b - b.mean(axis=0)
        return float((a * b).sum()) / (float(np.sqrt((a * a).sum()) * np.sqrt((b * b).sum())) or 1)


def _voice_bins(waves: Floats) -> NDArray[np.complex64]:
    low, high = (hz * waves.shape[-1] // LISTEN_RATE_HZ for hz in (_LOW_HZ, _HIGH_HZ))
    return np.fft.rfft(waves)[..., low:high].astype(np.complex64)


@cache
def _taper() -> Floats:
    return np.minimum(1, 8 * np.hanning(SPAN_SAMPLES)).astype(np.float32)


@cache
def _detector() -> VoiceDetector:
    return VoiceDetector()
