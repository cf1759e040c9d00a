"""Strings of real spoken digits, from the Free Spoken Digit Dataset's `recordings` folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEST_TAKES = range(5)
_BLOCK_SAMPLES = 160
_VOICED_RATIO = 1e-3


@dataclass(frozen=True)
class Recording:
    digit: int
    speaker: str
    samples: Pcm


@dataclass(frozen=True)
class DigitString:
    text: str
    samples: Pcm


def read_recordings(folder: Path, takes: range = TEST_TAKES) -> list[Recording]:
    paths = sorted(path for take in takes for path in folder.glob(f"?_*_{take}.wav"))
    if not paths:
        raise SystemExit(f"{folder} has no recordings named like 7_george_{takes[0]}.wav.")
    return [Recording(int(p.name[0]), p.name.split("_")[1], read_audio(p)) for p in paths]


def digit_strings(recordings: list[Recording], digits: int, seed: int = 0) -> list[DigitString]:
    """Each recording once, in strings of one speaker with 0.1 to 0.3 s between the digits."""
    rng, strings = np.random.default_rng(seed), []
    for speaker in sorted({recording.speaker for recording in recordings}):
        own = [recording for recording in recordings if recording.speaker == speaker]
        own = [own[index] for index in rng.permutation(len(own))]
        for start in range(0, len(own), digits):
            said = own[start : start + digits]
            gaps = [np.zeros(int(rng.uniform(0.1, 0.3) * LISTEN_RATE_HZ), np.int16) for _ in said]
            parts = [part for gap, r in zip(gaps, said, strict=True) for part in (gap, r.samples)]
            strings.append(DigitString(" ".join(WORDS[r.digit] for r in said), join(parts)))
    return strings


def voiced(samples: Pcm) -> Pcm:
    """Up to the last 10 ms that is within 30 dB of the loudest."""
    blocks = samples[: len(samples) // _BLOCK_SAMPLES * _BLOCK_SAMPLES].reshape(-1, _BLOCK_SAMPLES)
    energy = np.square(blocks, dtype=np.float64).sum(axis=1)
    return samples[
        : (np.flatnonzero(energy >= _VOICED_RATIO * energy.max())[-1] + 1) * _BLOCK_SAMPLES
    ]
