"""The loudness of one frame of voice detection."""

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import FRAME_SAMPLES

_WINDOW = np.hanning(FRAME_SAMPLES)
_BIN_HZ = LISTEN_RATE_HZ / FRAME_SAMPLES
_LINE_LOW_HZ, _LINE_HIGH_HZ = 250, 3400


def line_power(frame: Pcm, from_hz: int = _LINE_LOW_HZ) -> float:
    """A frame's power in the telephone's band, which is much the same from any microphone."""
    band = np.fft.rfft(frame * _WINDOW)[round(from_hz / _BIN_HZ) : round(_LINE_HIGH_HZ / _BIN_HZ)]
    return float(np.vdot(band, band).real)
