"""A file's short turns are merged for a model that always encodes a whole window."""

from dataclasses import replace

import pytest

from antiphon_engine.audio.vad import FRAME_MS
from tests.support.bare_session import INFO, BareSession


def ends_s(*speech_and_silence_s, merges_short_turns):
    info = replace(INFO, reads_windows=merges_short_turns)
    bare = BareSession({"type": "server_vad"}, info=info)
    bare.update(transcription={"from_file": True})
    for index, seconds in enumerate(speech_and_silence_s):
        (bare.quiet if index % 2 else bare.sound)(round(seconds * 1000 / FRAME_MS))
    return [event["audio_end_ms"] / 1000 for event in bare.all("speech_stopped")]


def test_short_turns_are_joined_and_the_last_ends_where_it_would_have():
    first, second = ends_s(4, 1, 4, 3, merges_short_turns=False)
    assert first < second
    assert ends_s(4, 1, 4, 3, merges_short_turns=True) == [second]


def test_a_full_turn_ends_at_its_next_pause():
    assert ends_s(20, 1, 3, 0.3, 4, 3, merges_short_turns=True) == pytest.approx(
        [24.2, 28.8], abs=0.1
    )
