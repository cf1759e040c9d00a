"""Word times on the socket. The simulator marks where words end, as Voxtral does."""

import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.cascade.details import DetailsRecord
from antiphon_engine.contract.details import TranscriptDetails, Word
from antiphon_engine.text.spacing import separator, split_words
from tests.support.server import COMPLETED
from tests.support.sim_server import simulating
from tests.support.sim_speech import WORD_S, silence, speech, words

TIMED = {"input": {"transcription": {"word_times": True}}}


def assert_timed(completed, said, start_s):
    timed = completed["words"]
    assert "".join(word["word"] for word in timed) == completed["transcript"] == said
    starts_s = [start_s + index * WORD_S for index in range(len(timed))]
    assert [w["end"] for w in timed] == pytest.approx([s + 0.34 for s in starts_s], abs=0.08)
    assert [w["start"] for w in timed] == pytest.approx(starts_s, abs=0.25)
    assert {word["probability"] for word in timed} == {None}


@pytest.mark.parametrize(
    ("max_model_len", "fault", "counter"),
    [
        (100, None, "rollovers"),
        (200, "die", "engine_restarts"),
        (1024, "blanks", "blank_restarts"),
        (100, "blanks", "blank_restarts"),
    ],
)
async def test_words_keep_the_sessions_clock(max_model_len, fault, counter):
    faults = {"fault": fault, "fault_after_s": 2, "fault_count": 1, "restart_s": 0.01}
    async with (
        simulating("--max-model-len", str(max_model_len), **faults) as server,
        server.connect(intent="transcription", turn_detection=None, rate_hz=16_000) as caller,
    ):
        await caller.transcribe(speech(words(2)))
        assert "words" not in caller.all(COMPLETED)[0]
        await caller.update(audio=TIMED)
        await caller.transcribe(join([silence(0.5), speech(words(40))]))
        assert_timed(caller.all(COMPLETED)[1], words(40), 2 * WORD_S + 0.5)
        assert getattr(server.service.engine.stats(), counter) > 0


async def test_the_silence_that_turn_detection_drops_still_counts():
    async with (
        simulating() as server,
        server.connect(intent="transcription", rate_hz=16_000) as caller,
    ):
        await caller.update(audio=TIMED)
        said = speech(words(5))
        await caller.say(join([silence(7), said, silence(3), said, silence(1)]))
        assert_timed(await caller.until(COMPLETED), words(5), 7)
        assert_timed(await caller.until(COMPLETED), words(5), 12)


def test_words_that_share_a_marker_share_its_time_and_punctuation_takes_none():
    record = DetailsRecord()
    for text, end_s in [("La", 0.64), (" cig", 1.12), ("ale", 1.12), (" et la", 1.44), (".", 3)]:
        record.add_marked(text, end_s)
    timed = record.of("La cigale et la.").words
    assert [word.text for word in timed] == ["La", " cigale", " et", " la."]
    assert [word.start_s for word in timed] == pytest.approx([0.44, 0.64, 1.12, 1.28])
    assert [word.end_s for word in timed] == pytest.approx([0.64, 1.12, 1.28, 1.44])


def test_a_replayed_phrase_is_timed_and_scored_once():
    record = DetailsRecord()
    first = TranscriptDetails((Word("你好", 0, 1, 0.5), Word("。", 1, 2, 0.1)), ("zh",), -1.0, 0.0)
    second = TranscriptDetails((Word("再", 2, 2.5, 1.0),), ("zh",), -0.4, 0.3)
    for details, until_s in [(first, 2), (first, 2), (second, 3)]:
        record.add_phrase(details, until_s)
    timed = Word("你", 0, 0.5, 0.5), Word("好。", 0.5, 1, 0.5), Word("再", 2, 2.5, 1.0)
    assert record.of("你好。再") == TranscriptDetails(
        timed, ("zh",), pytest.approx(-0.8), pytest.approx(0.1)
    )


@pytest.mark.parametrize(
    "parts", [["Well,", " it's", " $3.50."], ["Quoi ?", " Oui. "], ["我", "用", "GPU。", "好"]]
)
def test_words_join_into_their_text(parts):
    assert split_words("".join(parts)) == parts


@pytest.mark.parametrize(
    ("before", "after", "space"),
    [("One.", "Two", " "), ("你好。", "世界", ""), ("你好.", "世界", ""), ("ok", "世界", " ")],
)
def test_turns_are_spaced_as_their_script_demands(before, after, space):
    assert separator(before, after) == space
