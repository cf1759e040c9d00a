"""Audio whose words the simulator recognises, and which Silero takes for speech.

said = words(5, start=10)       # "cherry cloud copper coral daisy"
pcm = speech(said, 24_000)      # int16, WORD_S seconds a word
"""

from functools import cache

import numpy as np
import soundfile

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, from_float, join, resample, to_float
from antiphon_engine.sim.words import LOWEST_TONE_HZ, TONE_STEP_HZ, VOCABULARY
from tests.support.paths import FIXTURES

WORD_S = 0.4
_SOUND_S = 0.34


def words(count, start=0):
    """That many words of the simulator's vocabulary, in a cycle of 64."""
    return " ".join(VOCABULARY[(start + index) % len(VOCABULARY)] for index in range(count))


def speech(text, rate_hz=16_000):
    return join([_word(VOCABULARY.index(word), rate_hz) for word in text.split()])


def silence(seconds, rate_hz=16_000):
    return np.zeros(round(seconds * rate_hz), np.int16)


@cache
def _word(index, rate_hz):
    """A scrap of speech for the voice detector, under the tone that names the word."""
    scraps = _scraps()
    t = np.arange(scraps.shape[1]) / LISTEN_RATE_HZ
    tone = np.sin(2 * np.pi * (LOWEST_TONE_HZ + index * TONE_STEP_HZ) * t)
    envelope = np.clip(np.minimum(t, _SOUND_S - t) / 0.05, 0, 1)
    word = from_float(envelope * (scraps[index % len(scraps)] + 0.07 * tone))
    return resample(word, LISTEN_RATE_HZ, rate_hz)


@cache
def _scraps():
    """Loud, unbroken speech. Silero is not fooled by synthetic vowels, or by quiet scraps."""
    wave = to_float(fixture_speech("long.wav"))
    blocks = wave[: len(wave) // 320 * 320].reshape(-1, 320)
    wave = blocks[blocks.std(axis=1) > 0.04].ravel()
    wave = 0.85 * np.tanh(2.5 * wave / np.abs(wave).max())
    size = round(WORD_S * LISTEN_RATE_HZ)
    return wave[: len(wave) // size * size].reshape(-1, size)


def fixture_speech(name):
    """A fixture at the engines' rate."""
    return resample(*soundfile.read(FIXTURES / name, dtype="int16"), LISTEN_RATE_HZ)
