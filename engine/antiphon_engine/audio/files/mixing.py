"""Mixes channels to one."""

import numpy as np
from numpy.typing import NDArray

_MEMORY_FRAMES = 100_000
_OPPOSED_CORRELATION = -0.5


class Mixer:
    """Averages channels. One that is wired in opposite phase is inverted, or it would cancel."""

    def __init__(self) -> None:
        self._energies = self._products = np.zeros(0)

    def mix(self, block: NDArray[np.floating]) -> NDArray[np.floating]:
        frames, channels = block.shape
        if channels == 1:
            return block[:, 0]
        if channels != len(self._energies):
            self._energies = self._products = np.zeros(channels)
        fade = np.exp(-frames / _MEMORY_FRAMES)
        before = self._energies.argmax()
        self._energies = fade * self._energies + np.einsum("fc,fc->c", block, block)
        loudest = self._energies.argmax()
        if loudest != before:
            self._products = self._products * np.sign(self._products[loudest])
        self._products = fade * self._products + np.einsum("fc,f->c", block, block[:, loudest])
        scales = np.sqrt(self._energies * self._energies[loudest])
        is_opposed = self._products < _OPPOSED_CORRELATION * scales
        weights = np.where(is_opposed == is_opposed[0], 1, -1).astype(block.dtype) / channels
        mixed: NDArray[np.floating] = np.einsum("fc,c->f", block, weights)
        return mixed
