import numpy as np
import pytest

from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES
from antiphon_server.session.input.detector import Ended, TurnDetector
from antiphon_server.session.settings import ServerVad


def ends_s(*speech_and_silence_s, merges_short_turns):
    detector = TurnDetector(ServerVad(), 0, in_turn=False, gets_verdicts=True, echo=None)
    detector.merges_short_turns = merges_short_turns
    frames = [round(seconds * 1000 / FRAME_MS) for seconds in speech_and_silence_s]
    scores = [float(index % 2 == 0) for index, count in enumerate(frames) for _ in range(count)]
    detector.push(np.zeros(len(scores) * FRAME_SAMPLES, np.int16))
    detector.add_scores(scores)
    return [cut.at_samples / 16_000 for cut in detector.cuts() if isinstance(cut, Ended)]


def test_short_turns_are_joined_and_the_last_ends_where_it_would_have():
    first, second = ends_s(4, 1, 4, 3, merges_short_turns=False)
    assert first < second
    assert ends_s(4, 1, 4, 3, merges_short_turns=True) == [second]


def test_a_full_turn_ends_at_its_next_pause():
    assert ends_s(20, 1, 3, 0.3, 4, 3, merges_short_turns=True) == pytest.approx(
        [24.2, 28.8], abs=0.1
    )
