"""What Kokoro says in one pass, and what every way of running it has in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.kokoro import RATE_HZ

Wave: TypeAlias = NDArray[np.float32]

STYLE_SIZE = 256
# About 7 s of speech. The process is taken for hung if a phrase takes 20 s.
CPU_MAX_PHONEMES = 110
CPU_STRAINED_S = 2.0
_EDGE_ID = 0
# Kokoro puts a third of a second of silence at each end. A caller would wait through the first.
_SILENCE_LEVEL = 0.004
_LEAD_S = 0.04
_PAUSE_S = 0.2
_PEAK = 32_000 / 32_768


class Phrase(NamedTuple):
    ids: list[int]
    style: NDArray[np.float32]
    speed: float

    @classmethod
    def of(cls, phonemes: Sequence[int], styles: NDArray[np.float32], speed: float) -> "Phrase":
        """A voice has a style for each number of phonemes."""
        return cls([_EDGE_ID, *phonemes, _EDGE_ID], styles[len(phonemes)], speed)


class Lane(Protocol):
    """Says one phrase at a time. A GPU has several, which run side by side."""

    def start(self, phrase: Phrase) -> None: ...

    def wave(self) -> Wave | None:
        """The phrase's sound, or None while the GPU works on it. Asking moves the work on."""


class PhraseRunner(Protocol):
    name: str
    max_phonemes: int
    """In one phrase at normal speed, so that no phrase holds up the others for long."""
    strained_s: float
    """A wait that it should not keep exceeding."""

    @property
    def lanes(self) -> Sequence[Lane]: ...


def finished(wave: Wave, speed: float) -> NDArray[np.int16]:
    """The samples, with no silence before them and a short pause after."""
    level = np.abs(wave)
    if not np.isfinite(peak := float(level.max())):
        raise FloatingPointError("The wave is not finite.")
    is_loud = level > _SILENCE_LEVEL
    start = max(0, int(is_loud.argmax()) - int(_LEAD_S * RATE_HZ))
    end = len(wave) - int(is_loud[::-1].argmax()) + int(_PAUSE_S * RATE_HZ / speed)
    return (wave[start:end] * (32_768 * _PEAK / max(peak, _PEAK))).astype(np.int16)
