"""Whisper loses count in a run of one digit, in any window. A dictation's pauses keep the count."""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.details import Word

_DIGIT = r"(?:\d|zero|one|two|three|four|five|six|seven|eight|nine)"
_GAP = r"(?:[,.]? |-)"
# Digits written apart, or so many together that an amount would have commas. Those must end the
# text, since what follows them, such as "%", may have been a sound of its own.
_NUMBER = re.compile(rf"\b{_DIGIT}(?:{_GAP}{_DIGIT}\b)+|(?<!\S)\d{{5,}}(?=[.,?!]?$)", re.IGNORECASE)
_RUN = re.compile(rf"({_DIGIT})({_GAP}?\1)+", re.IGNORECASE)
_MIN_RUN_DIGITS = 3
# Far fewer sounds than digits mean only that the digits were said in one breath.
_MOST_MENDED_DIGITS = 2

_BLOCK_SAMPLES = LISTEN_RATE_HZ // 50
_QUIET_DB = 22
_MIN_PAUSE_BLOCKS = 4
# Anything shorter is the end of a word such as "six".
_MIN_WORD_BLOCKS = 6
# A sound that differs from the run's by this factor may be two digits, or a part of one.
_UNEVEN = 1.6


def has_run(text: str) -> bool:
    runs = (run for number in _NUMBER.findall(text) for run in _RUN.finditer(number))
    return any(_digits(run[0]) >= _MIN_RUN_DIGITS for run in runs)


def recounted(pieces: Sequence[Word], samples: Pcm) -> str:
    """The text of the aligned pieces. A run gains or loses digits where the pauses show it."""
    starts = list(accumulate((len(piece.text) for piece in pieces), initial=0))
    sounds = _sounds_s(samples)

    def time_s(character: int) -> float:
        index = int(np.searchsorted(starts, character, "right")) - 1
        return pieces[index].start_s

    def mended(number: re.Match[str]) -> str:
        text, runs = number[0], list(_RUN.finditer(number[0]))
        if len(runs) != 1 or not has_run(text):
            return text
        # Where the count is wrong, so are the times. Only those of the words around it are sure.
        earlier, later = number.string[: number.start()], number.string[number.end() :]
        from_s = time_s(number.start()) if re.search(r"\w", earlier) else 0
        following = re.search(r"\w", later)
        until_s = time_s(number.end() + following.start()) if following else np.inf
        middles_s = sounds.mean(axis=1)
        lengths_s = np.diff(sounds[(from_s <= middles_s) & (middles_s < until_s)]).ravel()
        return _with_count(runs[0], lengths_s)

    return _NUMBER.sub(mended, "".join(piece.text for piece in pieces))


def _with_count(run: re.Match[str], lengths_s: NDArray[np.float64]) -> str:
    """The number that holds the run, with a digit for each sound if those are plainly digits."""
    text, missing = run.string, len(lengths_s) - _digits(run.string)
    count = _digits(run[0]) + missing
    if not 0 < abs(missing) <= _MOST_MENDED_DIGITS or count < _MIN_RUN_DIGITS:
        return text
    own_s = lengths_s[_digits(text[: run.start()]) :][:count]
    if missing > 0:
        is_plain = max(own_s) / _UNEVEN <= np.median(own_s) <= min(own_s) * _UNEVEN
    else:
        # Too few sounds may well be two digits with no pause, or "21000" said as three words.
        is_plain = max(lengths_s) <= min(own_s) * _UNEVEN and not text.isdigit()
    return text[: run.end(1)] + run[2] * (count - 1) + text[run.end() :] if is_plain else text


def _digits(text: str) -> int:
    return len(re.findall(_DIGIT, text, re.IGNORECASE))


def _sounds_s(samples: Pcm) -> NDArray[np.float64]:
    """The start and end of each stretch between pauses."""
    blocks = samples[: len(samples) // _BLOCK_SAMPLES * _BLOCK_SAMPLES].reshape(-1, _BLOCK_SAMPLES)
    energy = np.square(blocks, dtype=np.float64).sum(axis=1)
    loud = np.flatnonzero(energy >= np.percentile(energy, 90) / 10 ** (_QUIET_DB / 10))
    parts = np.split(loud, np.flatnonzero(np.diff(loud) > _MIN_PAUSE_BLOCKS) + 1)
    edges = [(part[0], part[-1] + 1) for part in parts if len(part) >= _MIN_WORD_BLOCKS]
    return np.array(edges, np.float64).reshape(-1, 2) * (_BLOCK_SAMPLES / LISTEN_RATE_HZ)
