"""`noise_reduction: near_field`: far quieter voices neither start nor hold a turn."""

import numpy as np
import pytest

from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES
from tests.support.bare_session import BareSession

NEAR_FIELD = {"type": "near_field"}
TELEVISION_DB = -18


def talk(bare, seconds, level_db=0):
    wave = 16_000 * 10 ** (level_db / 20) * np.cos(2 * np.pi * np.arange(FRAME_SAMPLES) / 16)
    bare.append(np.tile(wave.astype(np.int16), round(seconds * 1000 / FRAME_MS)))


def call(noise_reduction=NEAR_FIELD):
    bare = BareSession({"type": "server_vad"})
    bare.update(noise_reduction=noise_reduction)
    talk(bare, 3.3)
    return bare


def ends_s(bare):
    bare.quiet(20)
    return [event["audio_end_ms"] / 1000 for event in bare.all("speech_stopped")]


@pytest.mark.parametrize(
    ("noise_reduction", "expected_s"),
    [(NEAR_FIELD, [3.9]), (None, [6.2, 9.3]), ({"type": "far_field"}, [6.2, 9.3])],
)
def test_a_request_over_a_television_is_one_prompt_turn(noise_reduction, expected_s):
    bare = call(noise_reduction)
    for _ in range(2):
        talk(bare, 2.4, TELEVISION_DB)
        bare.quiet(20)
    assert ends_s(bare) == pytest.approx(expected_s, abs=0.1)


def test_a_caller_who_is_a_little_quieter_is_still_heard():
    bare = call()
    bare.quiet(20)
    talk(bare, 1, -9)
    assert len(ends_s(bare)) == 2


def test_a_caller_who_has_moved_away_is_not_shut_out_for_good():
    bare = call()
    bare.quiet(21_000 // FRAME_MS)
    talk(bare, 1, TELEVISION_DB)
    assert len(ends_s(bare)) == 2


def test_a_short_shout_does_not_set_the_level():
    bare = call()
    talk(bare, 0.2, 6)
    bare.quiet(20)
    talk(bare, 1, -9)
    assert len(ends_s(bare)) == 2
