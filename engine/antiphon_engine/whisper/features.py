"""What Whisper's encoder reads."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, to_float

HOP_SAMPLES = 160
_FFT_SAMPLES = 400


def log_mel(samples: Pcm, window_samples: int, bands: int) -> NDArray[np.float32]:
    """Whisper's features, shaped (bands, frames), of the clip padded with silence."""
    frames = window_samples // (2 * HOP_SAMPLES) * 2
    sounding = min(frames, (len(samples) + _FFT_SAMPLES) // HOP_SAMPLES)
    wave = np.pad(np.pad(to_float(samples), (0, 2 * _FFT_SAMPLES)), _FFT_SAMPLES // 2, "reflect")
    slices = np.lib.stride_tricks.sliding_window_view(wave, _FFT_SAMPLES)[::HOP_SAMPLES]
    taper = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
    power = np.abs(np.fft.rfft(slices[:sounding] * taper)) ** 2
    energy = np.zeros((bands, frames), np.float32)
    # Not a matrix product: BLAS would start threads that spin against the models'.
    energy[:, :sounding] = np.einsum("bf,tf->bt", _mel_filters(bands), power)
    level = np.log10(np.maximum(energy, 1e-10))
    features: NDArray[np.float32] = (np.maximum(level, level.max() - 8) + 4) / 4
    return features


@cache
def _mel_filters(bands: int) -> NDArray[np.float32]:
    """Triangles of equal area on Slaney's scale: linear to 1 kHz (15 mel), then logarithmic."""
    log_step = np.log(6.4) / 27
    nyquist_hz = LISTEN_RATE_HZ / 2
    mels = np.linspace(0, 15 + np.log(nyquist_hz / 1000) / log_step, bands + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    bins_hz = np.linspace(0, nyquist_hz, _FFT_SAMPLES // 2 + 1)
    triangles = [
        np.interp(bins_hz, (low, centre, high), (0, 2 / (high - low), 0))
        for low, centre, high in zip(edges_hz, edges_hz[1:], edges_hz[2:], strict=False)
    ]
    return np.array(triangles, np.float32)
