"""Sounds that Whisper is apt to get wrong. All are synthetic."""

import functools

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, from_float, join, resample
from tests.support.sim_speech import silence

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def cough(seed):
    """One or two bursts of breath and rough voice, through three formants."""
    rng, parts = np.random.default_rng(seed), [silence(0.3)]
    for _ in range(rng.integers(1, 3)):
        count = int(rng.uniform(0.25, 0.45) * LISTEN_RATE_HZ)
        t = np.arange(count) / LISTEN_RATE_HZ
        pitch_hz = rng.uniform(150, 300) * (1 - t) * (1 + 0.1 * rng.normal(size=count))
        pulses = np.diff(np.floor(np.cumsum(pitch_hz) / LISTEN_RATE_HZ), prepend=0)
        source = pulses * rng.uniform(2, 12) + rng.normal(size=count) * np.exp(-8 * t)
        bins_hz = np.fft.rfftfreq(count, 1 / LISTEN_RATE_HZ)
        throat = sum(
            gain / (1 + ((bins_hz - centre_hz * rng.uniform(0.85, 1.15)) / width_hz) ** 2)
            for centre_hz, width_hz, gain in ((600, 90, 1), (1300, 130, 0.6), (2500, 200, 0.25))
        )
        burst = np.fft.irfft(np.fft.rfft(source) * throat, count)
        burst *= np.minimum(t / 0.01, 1) * np.exp(-t * rng.uniform(5, 10))
        parts += [from_float(0.6 * burst / np.abs(burst).max()), silence(0.08)]
    return join([*parts, silence(0.2)])


@functools.cache
def _voice():
    files = (hf_hub_download("rhasspy/piper-voices", name) for name in (_VOICE, f"{_VOICE}.json"))
    return PiperVoice.load(*files)


def steady_speech(text, espeak_voice="en-us"):
    """The same take on every run. The voice is English, so other languages get a strong accent."""
    voice = _voice()
    voice.config.espeak_voice = espeak_voice
    config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, volume=0.7)
    chunks = [from_float(chunk.audio_float_array) for chunk in voice.synthesize(text, config)]
    return resample(join(chunks), voice.config.sample_rate, LISTEN_RATE_HZ)
