import re

import numpy as np
import pytest

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_engine.contract.details import Word
from antiphon_engine.whisper.counting import recounted

PAUSE_S = 0.2


def mended(text, sounds_s):
    """Each word is timed at the sound of its number, except that the last has the last sound."""
    rng, parts, starts_s = np.random.default_rng(0), [], []
    for seconds in sounds_s:
        starts_s.append(sum(map(len, parts)) / LISTEN_RATE_HZ)
        for level, length_s in (3000, seconds), (30, PAUSE_S):
            parts.append(rng.normal(0, level, int(length_s * LISTEN_RATE_HZ)).astype(np.int16))
    words = re.findall(r"\W*\w+|\W+", text)
    times_s = [*(starts_s + starts_s[-1:] * len(words))[: len(words) - 1], starts_s[-1]]
    pieces = [Word(word, at_s, at_s, 1) for word, at_s in zip(words, times_s, strict=True)]
    return recounted(pieces, join(parts))


@pytest.mark.parametrize(
    ("heard", "sounds", "written"),
    [
        (" 4 0 0 0 0 7", 5, " 4 0 0 0 7"),
        (" 8-2-2-2-1.", 7, " 8-2-2-2-2-2-1."),
        (" Six, six, six, two.", 5, " Six, six, six, six, two."),
        (" 9, 0, 0, 0, 0, 0, 4.", 5, " 9, 0, 0, 0, 4."),
        (" 81110.", 6, " 811110."),
        (" Dial 4 0 0 0 7 now", 8, " Dial 4 0 0 0 0 7 now"),
    ],
)
def test_a_run_has_a_digit_for_each_sound(heard, sounds, written):
    assert mended(heard, [0.4] * sounds) == written


@pytest.mark.parametrize(
    ("heard", "sounds_s"),
    [
        pytest.param(" 4 0 0 0 7", [0.4] * 5, id="right already"),
        pytest.param(" Dial 4 0 0 0 7 now", [0.4] * 7, id="words around it"),
        pytest.param(" 4 0 0 0 0 7", [0.4, 0.8, 0.4, 0.4, 0.4], id="two in one breath"),
        pytest.param(" 4 0 0 0 0 7", [0.8, 0.4, 0.4, 0.4, 0.4], id="joined to the one before"),
        pytest.param(" 4 0 0 0 0 7", [0.4] * 3, id="in groups"),
        pytest.param(" 4 0 0 0 7", [0.4, 0.4, 0.2, 0.4, 0.4, 0.4], id="a breath"),
        pytest.param(" 4 4 0 0 0 7", [0.4] * 7, id="either run may be short"),
        pytest.param(" 3 4 4 4 4 2", [0.3, 0.5, 0.5, 0.3], id="in pairs"),
        pytest.param(" 210000", [0.4] * 5, id="an amount"),
        pytest.param(" 7000", [0.4] * 5, id="a short amount"),
        pytest.param(" $21000", [0.4] * 6, id="a price, with a sound for its currency"),
        pytest.param(" 21000%", [0.4] * 6, id="a share, with a sound for its sign"),
        pytest.param(" 21000.5", [0.4] * 7, id="a fraction"),
        pytest.param(" 81110 42", [0.4] * 7, id="one group of several"),
        pytest.param(" 2,000,000", [0.4] * 2, id="an amount with commas"),
    ],
)
def test_a_number_stands_unless_the_pauses_are_plain(heard, sounds_s):
    assert mended(heard, sounds_s) == heard
