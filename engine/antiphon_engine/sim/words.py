"""The simulator's ear. A burst of sound is a word, and its strongest high tone says which."""

import copy
from dataclasses import dataclass

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join

_WORDS = """
    amber apple arrow autumn basket berry bridge candle canyon cedar cherry cloud copper coral
    daisy desert eagle ember falcon feather forest garden ginger glacier harbour hazel honey island
    ivory jasmine kettle lantern lemon maple marble meadow mirror needle ocean olive orchard otter
    pebble pepper pillow planet quartz rabbit raven river saddle silver spider summer thunder tiger
    timber tulip valley velvet walnut willow window winter
"""
VOCABULARY = tuple(_WORDS.split())
# All the tones survive a telephone line.
LOWEST_TONE_HZ = 1200
TONE_STEP_HZ = 32

_BLOCK_SAMPLES = LISTEN_RATE_HZ // 50
_LOUD_RMS = 150
_MIN_WORD_BLOCKS = 3
_MAX_WORD_BLOCKS = 24
_FFT_SAMPLES = 4000
_HZ_PER_BIN = LISTEN_RATE_HZ // _FFT_SAMPLES


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    end_samples: int


class WordFinder:
    """Finds the simulator's words in audio, however the stream is chunked."""

    def __init__(self) -> None:
        # The open word's blocks, then less than a block that has not been looked at.
        self._audio = NO_SAMPLES
        self._open_blocks = 0
        self._start_samples = 0

    @property
    def is_in_word(self) -> bool:
        return self._open_blocks > 0

    def push(self, samples: Pcm) -> list[Word]:
        audio = join((self._audio, samples))
        count = len(audio) // _BLOCK_SAMPLES
        blocks = audio[: count * _BLOCK_SAMPLES].reshape(count, _BLOCK_SAMPLES)
        energies = np.square(blocks[self._open_blocks :], dtype=np.int64).sum(axis=1)
        loud = (energies > _LOUD_RMS**2 * _BLOCK_SAMPLES).tolist()
        words = []
        first = 0
        for end, is_loud in enumerate(loud, self._open_blocks + 1):
            if is_loud and end - first < _MAX_WORD_BLOCKS:
                continue
            if end - first > _MIN_WORD_BLOCKS:
                end_samples = self._start_samples + end * _BLOCK_SAMPLES
                words.append(Word(_name(blocks[first:end].ravel()), end_samples))
            first = end
        self._audio = audio[first * _BLOCK_SAMPLES :]
        self._open_blocks = count - first
        self._start_samples += first * _BLOCK_SAMPLES
        return words

    def ending(self, tail: Pcm = NO_SAMPLES) -> list[Word]:
        """The words still to come if the stream ended with `tail`. Changes nothing."""
        return copy.copy(self).push(join((tail, np.zeros(2 * _BLOCK_SAMPLES, np.int16))))


def _name(samples: Pcm) -> str:
    first_bin = (LOWEST_TONE_HZ - TONE_STEP_HZ // 2) // _HZ_PER_BIN
    bins_per_word = TONE_STEP_HZ // _HZ_PER_BIN
    spectrum = np.fft.rfft(samples, _FFT_SAMPLES)
    band = np.abs(spectrum[first_bin : first_bin + len(VOCABULARY) * bins_per_word])
    return VOCABULARY[int(band.argmax()) // bins_per_word]
