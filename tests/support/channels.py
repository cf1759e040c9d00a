"""Recordings with several channels, as arrays shaped (samples, channels) at 16 kHz."""

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ


def laid_out(*channels):
    """Each channel is {start_s: samples}."""
    placed = [
        (index, round(start_s * LISTEN_RATE_HZ), clip)
        for index, clips in enumerate(channels)
        for start_s, clip in clips.items()
    ]
    end = max(start + len(clip) for _, start, clip in placed)
    audio = np.zeros((end + LISTEN_RATE_HZ, len(channels)), np.int16)
    for index, start, clip in placed:
        audio[start : start + len(clip), index] = clip
    return audio


def delayed(samples, delay_s):
    return np.pad(samples, (round(delay_s * LISTEN_RATE_HZ), 0))[: len(samples)]


def in_a_room(samples, seed, reverberant_share=0.5):
    """As a microphone across a room hears it, at much the same level."""
    rng, t = np.random.default_rng(seed), np.arange(LISTEN_RATE_HZ * 2 // 5) / LISTEN_RATE_HZ
    response = rng.normal(size=len(t)) * np.exp(-t * 17) * (t > 0.012)
    response *= np.sqrt(reverberant_share) / np.linalg.norm(response)
    response[rng.integers(30, 150)] = np.sqrt(1 - reverberant_share)
    size = 1 << (len(samples) + len(t)).bit_length()
    heard = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))
    return heard[: len(samples)]


def with_bleed(stereo, level_db):
    """Each channel also hears the other across a room, over a little noise."""
    bleed = np.stack([in_a_room(stereo[:, 1 - c], c) for c in range(2)], axis=1)
    noise = np.random.default_rng(0).normal(0, 8, stereo.shape)
    return (stereo + bleed * 10 ** (level_db / 20) + noise).clip(-32768, 32767).astype(np.int16)
