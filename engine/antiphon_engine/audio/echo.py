"""Tells a reply's echo in the microphone from the caller's own voice. Samples are the only clock.

An echo keeps in phase with the reply at one delay, which another voice does not, whatever its
pitch. Frames that do so show how late and how loud the echo is, and from then on any frame that is
no louder than that is echo. Nothing is subtracted, so the recogniser gets the audio as it came.
"""

import math
from collections import deque
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES, Floats

Phases: TypeAlias = NDArray[np.complex64]

_MAX_DELAY_MS = 1536
# The reply is described twice a frame, since its echo may begin anywhere in one.
_STEP_MS = FRAME_MS // 2
_DELAYS = _MAX_DELAY_MS // _STEP_MS
_MAX_QUEUED_STEPS = 600_000 // _STEP_MS
# A client plays on until it hears that it should stop.
_STOPPING_STEPS = 256 // _STEP_MS
# A delay that moves by less than this is the same echo.
_JITTER_STEPS = 6

# 250 to 3250 Hz, which every telephone line carries.
_FIRST_BIN, _BINS, _BANDS = 8, 96, 12
_BAND_SUMS = np.repeat(np.eye(_BANDS, dtype=np.float32), _BINS // _BANDS, axis=0)
# A bin's phase means little below this share of its frame's mean power, or below the line's noise.
_PHASE_FLOOR, _NOISE_POWER = 0.001, 1e4
_SOUNDING_POWER = 1e9

# The search is a cross-correlation of phases (GCC-PHAT) that remembers about ten frames.
_MEMORY = 0.9
_CANDIDATE_DELAYS, _LAGS = 16, 2 * _BINS
# Voice detection is late for a faint sound, so the frames before it count too.
_LEAD_IN_FRAMES = 3
# Sharpness is the correlation's peak over its mean. Chance gives about 3, and a perfect echo 9.
_SURE_SHARPNESS, _AGAIN_SHARPNESS = 5.2, 3.9
# Two voices can keep in phase by chance. So it takes this much more to find an echo that is nearly
# as loud as the reply, in the tail of a far louder sound, or where the reply has not come back.
_UNLIKELY_SHARPNESS, _LIKELY_DB, _TAIL_SHARE = 1.3, 8, 0.03
# About half of what one frame brings, so that one frame alone proves less.
_CHANCE_ENERGY = 30
# A caller may be talking over the echo. A frame shows its level only if its loud bands agree.
_FIRST_AGREEMENT, _AGAIN_AGREEMENT = 0.2, 0.3
_AGREEMENT_RATE, _AGREEMENT_FADE = 0.5, 0.8
# Until an echo is found, speech this far below the reply is suspect, and more so with each dB.
_FAINT_DB, _FAINT_SHARPNESS, _SHARPNESS_PER_DB = 10, 4.7, 0.06
# Frames of the reply that may fail to come back before a suspicion, or a found echo, is given up.
_SUSPECT_FRAMES, _FOUND_FRAMES = 8, 90

# The share of a step's power that is heard in each step around it: a room rings for a while.
_EARLY_STEPS = 2
_RINGING = np.array([0.3, 0.7, 1, 0.7, *(0.4 * 0.75 ** np.arange(20))], np.float32)[::-1]
_WINDOW_STEPS = _DELAYS + len(_RINGING)
# The window slides along this much room, so that it is not copied for every frame.
_SPARE_STEPS = 64
# A loudspeaker that distorts moves some power into other bands.
_SPREAD = (sum(np.eye(_BANDS, k=k) for k in (-1, 1)) / 20 + np.eye(_BANDS) + 0.002).astype("f4")
_HISS_POWER = 1e6
_HEADROOM = 2.5
_EXPLAINED_SHARE = 0.7
# An echo's first frames have not rung yet, and fill few bands. So it may at first be this many
# times louder than they were, which fades with each frame that is learnt from.
_FIRST_MARGIN, _LAST_MARGIN, _MARGIN_FADE = 5.0, 0.1, 0.8
_IN_PHASE_RATE, _EXPLAINED_RATE = 0.2, 0.05
_MAX_RISE = 4


class _Match(NamedTuple):
    place: int
    sharpness: float
    agreement: float
    """Of the latest frames with the peak: 1 if they are all echo, and about 0 if none of it is."""


class _Search:
    """Finds which of the reply's last `_DELAYS` steps the microphone hears."""

    def __init__(self) -> None:
        self._cross = np.zeros((_DELAYS, _BINS), np.complex64)
        self._skipped: deque[Pcm] = deque(maxlen=_LEAD_IN_FRAMES)
        self._fade = 1.0
        self._agreement = 0.0

    def skip(self, frame: Pcm) -> None:
        if len(self._skipped) == _LEAD_IN_FRAMES:
            self._fade *= _MEMORY
        self._skipped.append(frame.copy())
        self._agreement *= _AGREEMENT_FADE

    def match(self, heard: Floats, played: Floats) -> _Match:
        while self._skipped:
            self._add(played[: -2 * len(self._skipped)], _describe(self._skipped.popleft()))
        products = self._add(played, heard)
        parts = self._cross.view(np.float32)
        energies = np.einsum("ij,ij->i", parts, parts)
        places = np.argpartition(energies, -_CANDIDATE_DELAYS)[-_CANDIDATE_DELAYS:]
        peaks = np.fft.fft(self._cross[places], _LAGS)
        sharpness = np.abs(peaks) / np.sqrt(energies[places, None] + _CHANCE_ENERGY)
        row, lag = divmod(int(sharpness.argmax()), _LAGS)
        path = np.angle(peaks[row, lag]) + 2 * np.pi * lag / _LAGS * np.arange(_BINS)
        aligned, power = products[places[row]] * np.exp(-1j * path), heard[-_BANDS:]
        by_band = aligned.real @ _BAND_SUMS / (np.abs(aligned) @ _BAND_SUMS + 0.1)
        self._agreement += _AGREEMENT_RATE * (by_band @ power / (power.sum() + 1) - self._agreement)
        return _Match(int(places[row]), sharpness[row, lag], self._agreement)

    def _add(self, played: Floats, heard: Floats) -> Phases:
        products = _phases(played[-_DELAYS:]) * _phases(heard).conj()
        self._cross *= self._fade * _MEMORY
        self._cross += products
        self._fade = 1.0
        return products


class _Level:
    """How loud the echo is in each band, for the power of its source."""

    def __init__(self, power: Floats, source: Floats) -> None:
        self._power, self._source = _IN_PHASE_RATE * power, _IN_PHASE_RATE * source + 1
        self._margin = _FIRST_MARGIN

    def allowed(self, source: Floats) -> Floats:
        margin = (self._margin + _LAST_MARGIN) * self._power.sum() / self._source.sum()
        power: Floats = source * (self._power / self._source + margin) * _HEADROOM + _HISS_POWER
        return power

    def learn(self, power: Floats, source: Floats, rate: float) -> None:
        self._power += rate * (power - self._power)
        self._source += rate * (source + 1 - self._source)
        self._margin *= _MARGIN_FADE


class EchoDetector:
    """Tells whether a frame of the microphone is an echo of a reply.

    A reply plays from the frame at which it is given, or after what is already queued.
    """

    def __init__(self, reply_rate_hz: int) -> None:
        self.retractions = 0
        """How often the frames that had just passed as speech have turned out to be echo."""
        self._rate_hz = reply_rate_hz
        self._undescribed = NO_SAMPLES
        self._start_samples = 0.0
        """A step is not whole samples at every rate, and phases would show the drift."""
        self._queue: deque[Floats] = deque()
        self._played: Floats | None = None
        self._first_step = 0
        """The reply's latest steps, oldest first. None once they can no longer come back."""
        self._silent_steps = 0
        self._search = _Search()
        self._place = 0
        self._level: _Level | None = None
        self._unheard_frames = np.zeros(_DELAYS, int)
        self._passed_power = 0.0
        """Of the loudest frame that has lately passed as speech."""

    @property
    def line_echoes(self) -> bool:
        return self._level is not None

    @property
    def expects_echo(self) -> bool:
        """Whether an echo may be heard now.

        This line has an echo, and some of a reply is still on its way back.
        """
        is_due = self._played is not None and self._silent_steps < _WINDOW_STEPS - self._place
        return self.line_echoes and is_due

    def play(self, samples: Pcm) -> None:
        samples = np.concatenate((self._undescribed, samples))
        size, step = self._rate_hz * FRAME_MS // 1000, self._rate_hz * _STEP_MS / 1000
        starts = np.arange(self._start_samples, len(samples) - size, step).astype(int)
        used, self._start_samples = divmod(self._start_samples + len(starts) * step, 1)
        self._undescribed = samples[int(used) :]
        if len(starts) and len(self._queue) < _MAX_QUEUED_STEPS:
            self._queue.extend(_describe(samples[starts[:, None] + np.arange(size)]))

    def stop(self) -> None:
        while len(self._queue) > _STOPPING_STEPS:
            self._queue.pop()
        self._undescribed = NO_SAMPLES

    def forget_reply(self) -> None:
        """Drop a reply that the microphone has fallen behind. What is known of the line stays."""
        if self._queue:
            self._queue.clear()
            self._played = None

    def hears_echo(self, frame: Pcm, *, is_speech: bool) -> bool:
        """Whether this frame is an echo. Takes every frame of the microphone, in order."""
        played = self._play_one_frame()
        if played is None:
            return False
        self._passed_power *= _MEMORY
        if not is_speech:
            self._unheard_frames += played[-_DELAYS:, -_BANDS] > _SOUNDING_POWER
            if self._unheard_frames[self._place] > _FOUND_FRAMES:
                self._level = None
            self._search.skip(frame)
            return False
        heard = _describe(frame)
        power = heard[-_BANDS:]
        if self._is_explained(power, played):
            self._search.skip(frame)
        elif not self._is_in_phase(self._search.match(heard, played), power, played):
            self._passed_power = max(self._passed_power, power.sum())
            return False
        if self._level:
            self._unheard_frames.fill(0)
        return True

    def _is_explained(self, power: Floats, played: Floats) -> bool:
        if self._level is None:
            return False
        source = _source(played, self._place)
        if np.minimum(power, self._level.allowed(source)).sum() < _EXPLAINED_SHARE * power.sum():
            return False
        self._level.learn(power, source, _EXPLAINED_RATE)
        return True

    def _is_in_phase(self, match: _Match, power: Floats, played: Floats) -> bool:
        source, level = _source(played, match.place), self._level
        is_known = level is not None and abs(match.place - self._place) <= _JITTER_STEPS
        below_db = 10 * math.log10((source.sum() + 1) / (power.sum() + 1))
        has_not_come_back = self._unheard_frames[match.place] >= _SUSPECT_FRAMES
        is_tail = power.sum() < _TAIL_SHARE * self._passed_power
        is_unlikely = has_not_come_back or is_tail or below_db < _LIKELY_DB
        sure = _SURE_SHARPNESS + _UNLIKELY_SHARPNESS * is_unlikely
        # A sound far louder than the known echo has to prove itself as a new one does.
        is_louder = level is not None and power.sum() > _MAX_RISE * level.allowed(source).sum()
        is_sharp = match.sharpness > (_AGAIN_SHARPNESS if is_known and not is_louder else sure)
        if is_sharp and is_known:
            self._place = match.place
        if not (is_sharp and match.agreement > (_AGAIN_AGREEMENT if level else _FIRST_AGREEMENT)):
            return not (level or has_not_come_back or is_tail) and _is_suspect(match, below_db)
        if level:
            rise = _MAX_RISE * level.allowed(source)
            level.learn(np.minimum(power, rise), source, _IN_PHASE_RATE)
        self._place, self._level = match.place, level or _Level(power, source)
        if not is_known:
            loudest = self._level.allowed(played[:, -_BANDS:].max(axis=0)).sum()
            self.retractions += bool(self._passed_power < loudest)
        return True

    def _play_one_frame(self) -> Floats | None:
        self._silent_steps = 0 if self._queue else self._silent_steps + 2
        if self._queue and self._played is None:
            self._played = np.zeros((_WINDOW_STEPS + _SPARE_STEPS, 2 * _BINS + _BANDS), np.float32)
            self._first_step = 0
            self._search = _Search()
        if self._played is None or self._silent_steps > _DELAYS:
            self._played = None
            return None
        if self._first_step == _SPARE_STEPS:
            self._played[:_WINDOW_STEPS], self._first_step = self._played[_SPARE_STEPS:], 0
        self._first_step += 2
        window = self._played[self._first_step : self._first_step + _WINDOW_STEPS]
        for row in (-2, -1):
            window[row] = self._queue.popleft() if self._queue else 0
        return window


def _is_suspect(match: _Match, below_db: float) -> bool:
    fainter_db = below_db - _FAINT_DB
    return fainter_db > 0 and match.sharpness > _FAINT_SHARPNESS - _SHARPNESS_PER_DB * fainter_db


def _source(played: Floats, place: int) -> Floats:
    """The power of the reply in each band that may be heard now, if its echo is at `place`."""
    start = place + 1 + _EARLY_STEPS
    steps = played[start : start + len(_RINGING), -_BANDS:]
    power: Floats = _RINGING[: len(steps)] @ steps @ _SPREAD
    return power


def _describe(frames: Pcm) -> Floats:
    """For each frame, the phase of each bin as two floats, and then its power in each band."""
    spectrum = np.fft.rfft(frames * _window(frames.shape[-1]))[..., _FIRST_BIN : _FIRST_BIN + _BINS]
    power = np.square(np.abs(spectrum))
    bands = power @ _BAND_SUMS
    floor = bands.sum(axis=-1, keepdims=True) * (_PHASE_FLOOR / _BINS) + _NOISE_POWER
    return np.concatenate(((spectrum / np.sqrt(power + floor)).view(np.float32), bands), axis=-1)


def _phases(described: Floats) -> Phases:
    return described[..., :-_BANDS].view(np.complex64)


@cache
def _window(size: int) -> Floats:
    """The analysis window, scaled so that a sound has the same power at every sample rate."""
    return (np.hanning(size) * FRAME_SAMPLES / size).astype(np.float32)
