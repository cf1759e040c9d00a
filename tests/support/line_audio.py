"""Speech as a call brings it: at a speaking level, with echo, and down a telephone line."""

import numpy as np

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import G711_RATE_HZ, LISTEN_RATE_HZ, Pcm

_SPEECH_RMS = 0.08
_NOISE_RMS = 0.0003


def at_speaking_level(samples: Pcm) -> Pcm:
    wave = pcm.to_float(samples)
    blocks = wave[: len(wave) // 320 * 320].reshape(-1, 320).std(axis=1)
    active_rms = np.sqrt(np.mean(blocks[blocks > blocks.max() / 10] ** 2))
    return pcm.from_float(wave * (_SPEECH_RMS / active_rms))


def echo_of(reply: Pcm, gain_db: float, delay_ms: float, rng: np.random.Generator) -> Pcm:
    """Through a loudspeaker that distorts, a clock that drifts, and a room that rings."""
    wave = pcm.to_float(reply)
    driven = np.tanh(1.5 * wave / np.abs(wave).max())
    steps = np.arange(len(wave))
    drifted = np.interp(steps * (1 + rng.uniform(-1e-4, 1e-4)), steps, driven)
    ring_samples = int(rng.uniform(0.15, 0.45) * LISTEN_RATE_HZ)
    room = rng.normal(size=ring_samples) * np.logspace(0, -3, ring_samples)
    room *= 10 ** (-rng.uniform(0, 10) / 20) / np.linalg.norm(room)
    room[0] = 1
    size = 1 << (len(wave) + ring_samples).bit_length()
    heard = np.fft.irfft(np.fft.rfft(drifted, size) * np.fft.rfft(room, size))
    heard = heard[: len(wave) + ring_samples]
    heard *= 10 ** (gain_db / 20) * np.linalg.norm(wave) / np.linalg.norm(heard)
    return pcm.from_float(np.pad(heard, (int(delay_ms * LISTEN_RATE_HZ / 1000), 0)))


def down_the_line(sounds: list[tuple[int, Pcm]], length: int, rng: np.random.Generator) -> Pcm:
    """Mixes sounds, each from its own first sample, with a little hiss, through mu-law."""
    wave = rng.normal(0, _NOISE_RMS, length)
    for start, samples in sounds:
        fitting = samples[: length - start]
        wave[start : start + len(fitting)] += pcm.to_float(fitting)
    narrow = pcm.resample(pcm.from_float(wave), LISTEN_RATE_HZ, G711_RATE_HZ)
    received = pcm.decode(pcm.encode(narrow, "audio/pcmu"), "audio/pcmu")
    return pcm.resample(received, G711_RATE_HZ, LISTEN_RATE_HZ)
