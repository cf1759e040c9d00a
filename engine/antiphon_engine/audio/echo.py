"""Tells a reply's echo in the microphone from the caller's own voice. Samples are the only clock.

A frame is echo if its harmonics are those that the reply had a moment before. Such frames show how
late and how loud the echo is, and from then on any frame that is no louder than that is echo too.
Nothing is subtracted, so the caller's audio reaches the recogniser as it came.
"""

from collections import deque
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES

Floats: TypeAlias = NDArray[np.float32]

_MAX_DELAY_MS = 1536
# The reply is described twice a frame, since its echo may begin anywhere in one.
_STEP_MS = FRAME_MS // 2
_DELAYS = _MAX_DELAY_MS // _STEP_MS
_MAX_QUEUED_STEPS = 600_000 // _STEP_MS
# A client plays on until it hears that it should stop.
_STOPPING_STEPS = 256 // _STEP_MS

# 250 to 3250 Hz, which every telephone line carries.
_FIRST_BIN, _BINS, _BANDS = 8, 96, 12
_BAND_SUMS = np.repeat(np.eye(_BANDS, dtype=np.float32), _BINS // _BANDS, axis=0)
_NEIGHBOURS = np.abs(np.subtract.outer(np.arange(_BINS), np.arange(_BINS))) <= 4
_RIPPLE = (np.eye(_BINS) - _NEIGHBOURS / _NEIGHBOURS.sum(axis=0)).astype(np.float32)
# Ripple this far below a frame's mean power is the line's noise.
_FLOOR = 0.02
# A voice rises above that floor in more bins than this. A plain tone does not, and its one peak
# would match any voice that has a harmonic there.
_TONE_BINS = 10

# Likeness is a cosine, averaged over about 100 ms and about 600 ms.
_BRIEF_RATE, _LASTING_RATE = 0.3, 0.05
_BRIEF_LIKENESS = 0.38
# An echo is alike at one delay, and a voice that only has the reply's pitch is alike at many. So
# the best delay must lead all those that are not its neighbours by this much.
_LASTING_LEAD = 0.15
# An echo seldom has more than this share of its source's power, so a louder frame proves less.
_USUAL_GAIN, _LOUD_WEIGHT = 0.3, 0.6
# A reply that sounds and does not come back is evidence that a later likeness is chance.
_UNHEARD_LIKENESS = -0.3
_SOUNDING_POWER = 1e9
_JITTER_STEPS = 6
_LEARNING_RATE = 0.05
# The share of a step's power that may be heard at each later step: a room rings for a while.
_EARLY_STEPS = 2
_RINGING = np.concatenate((np.ones(2 * _EARLY_STEPS), 0.75 ** np.arange(20)))[::-1, None]
_HEADROOM = 2.5
_EXPLAINED_SHARE = 0.7
_WINDOW_STEPS = _DELAYS + len(_RINGING)


class EchoDetector:
    """A reply plays from the frame at which it is given, or after what is already queued."""

    def __init__(self, reply_rate_hz: int) -> None:
        self.discoveries = 0
        """How often an echo has been found at a new delay. Its first frames passed as speech."""
        self._rate_hz = reply_rate_hz
        self._undescribed = NO_SAMPLES
        self._queue: deque[Floats] = deque()
        self._played: Floats | None = None
        """The reply's latest steps, oldest first. None once they can no longer come back."""
        self._silent_steps = 0
        self._brief = np.zeros(_DELAYS, np.float32)
        self._lasting = np.zeros(_DELAYS, np.float32)
        self._place: int | None = None
        """Which of the last `_DELAYS` steps is heard now."""
        self._heard_power = np.zeros(_BANDS, np.float32)
        self._played_power = np.zeros(_BANDS, np.float32)

    @property
    def unplayed_ms(self) -> int:
        return len(self._queue) * _STEP_MS

    @property
    def expects_echo(self) -> bool:
        """This line has an echo, and some of a reply is still on its way back."""
        if self._place is None or self._played is None:
            return False
        return self._silent_steps < _WINDOW_STEPS - self._place

    def play(self, samples: Pcm) -> None:
        samples = np.concatenate((self._undescribed, samples))
        size, step = self._rate_hz * FRAME_MS // 1000, round(self._rate_hz * _STEP_MS / 1000)
        starts = np.arange(0, len(samples) - size + 1, step)
        self._undescribed = samples[len(starts) * step :]
        if len(starts) and len(self._queue) < _MAX_QUEUED_STEPS:
            self._queue.extend(_describe(samples[starts[:, None] + np.arange(size)]))

    def stop(self) -> None:
        while len(self._queue) > _STOPPING_STEPS:
            self._queue.pop()
        self._undescribed = NO_SAMPLES

    def forget_reply(self) -> None:
        """What has been learnt of the line is kept."""
        self._queue.clear()
        self._played = None

    def hears_echo(self, frame: Pcm, *, is_speech: bool) -> bool:
        """Takes every frame of the microphone, in order."""
        played = self._play_one_frame()
        if played is None or not is_speech:
            self._brief.fill(0)
        if played is None:
            return False
        if not is_speech and self._place is None:
            is_sounding = played[-_DELAYS:, _BINS] > _SOUNDING_POWER
            self._lasting += _LASTING_RATE * is_sounding * (_UNHEARD_LIKENESS - self._lasting)
            return False
        heard = _describe(frame)
        is_alike = is_speech and self._compare(heard, played[-_DELAYS:])
        if self._place is None:
            return is_alike
        end = len(_RINGING) + self._place + 1 + _EARLY_STEPS
        sources = played[end - len(_RINGING) : end, _BINS:]
        source, power = (sources * _RINGING[: len(sources)]).max(axis=0), heard[_BINS:]
        allowed = source * self._heard_power * _HEADROOM / (self._played_power + 1)
        if not is_alike and np.minimum(power, allowed).sum() < _EXPLAINED_SHARE * power.sum():
            return False
        self._heard_power += _LEARNING_RATE * (power - self._heard_power)
        self._played_power += _LEARNING_RATE * (source - self._played_power)
        return True

    def _compare(self, heard: Floats, played: Floats) -> bool:
        """Takes a frame and the reply at each delay, and says if they are alike enough."""
        likeness = played[:, :_BINS] @ heard[:_BINS]
        is_loud = heard[_BINS:].sum() > _USUAL_GAIN * played[:, _BINS:].sum(axis=1)
        evidence = np.where(is_loud, _LOUD_WEIGHT * likeness, likeness)
        self._brief += _BRIEF_RATE * (likeness - self._brief)
        self._lasting += _LASTING_RATE * (evidence - self._lasting)
        best = int(self._lasting.argmax())
        rivals = self._lasting[np.abs(np.arange(_DELAYS) - best) > _JITTER_STEPS]
        if self._lasting[best] - rivals.max(initial=0) > _LASTING_LEAD:
            self.discoveries += self._place is None or abs(best - self._place) > _JITTER_STEPS
            self._place = best
        if self._place is None:
            return bool((self._brief + np.minimum(self._lasting, 0)).max() > _BRIEF_LIKENESS)
        near = slice(max(0, self._place - _JITTER_STEPS), self._place + _JITTER_STEPS + 1)
        return bool(self._brief[near].max() > _BRIEF_LIKENESS)

    def _play_one_frame(self) -> Floats | None:
        self._silent_steps = 0 if self._queue else self._silent_steps + 2
        if self._queue and self._played is None:
            self._played = np.zeros((_WINDOW_STEPS, _BINS + _BANDS), np.float32)
        if self._played is None or self._silent_steps > _DELAYS:
            self._played = None
            return None
        self._played[:-2] = self._played[2:]
        for row in (-2, -1):
            self._played[row] = self._queue.popleft() if self._queue else 0
        return self._played


def _describe(frames: Pcm) -> Floats:
    """For each frame, its harmonics as a unit vector, and then its power in each band."""
    spectrum = np.fft.rfft(frames * _window(frames.shape[-1]))
    power = np.square(np.abs(spectrum[..., _FIRST_BIN : _FIRST_BIN + _BINS]))
    bands = power @ _BAND_SUMS
    floor = bands.sum(axis=-1, keepdims=True) * (_FLOOR / _BINS) + 1
    ripple = np.log(power + floor) @ _RIPPLE
    has_harmonics = (power > floor).sum(axis=-1, keepdims=True) > _TONE_BINS
    ripple *= has_harmonics / (np.sqrt(np.square(ripple).sum(axis=-1, keepdims=True)) + 1e-3)
    return np.concatenate((ripple, bands), axis=-1)


@cache
def _window(size: int) -> Floats:
    """Scaled so that a sound has the same power at every sample rate."""
    return (np.hanning(size) * FRAME_SAMPLES / size).astype(np.float32)
