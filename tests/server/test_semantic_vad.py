"""`semantic_vad`: the judgement of a transcript, and the waits that follow from it."""

import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.sim import words as sim_words
from antiphon_server.session.sentence import sounds_finished
from antiphon_server.session.turn_detector import SEMANTIC_WAITS_MS
from tests.support.server import COMPLETED, serving
from tests.support.sim_speech import silence, speech

UNFINISHED, FINISHED = "apple arrow", "apple amber"


@pytest.mark.parametrize(
    "text",
    [
        "What is the capital of France?",
        'He said "stop."',
        "Where are you from?",
        "Go with plan A.",
        "yes",
        " Thank you",
        "\u4eca\u65e5\u306f\u6674\u308c\u3067\u3059\u3002",
        "",
    ],
)
def test_finished(text):
    assert sounds_finished(text)


@pytest.mark.parametrize(
    "text",
    [
        "I would like to talk about",
        "I would like to talk about the.",
        "I need a flight to.",
        "What is the?",
        "First of all,",
        "Well...",
        "Ask Dr.",
        "It is, umm.",
        "I think I\u2019m.",
    ],
)
def test_unfinished(text):
    assert not sounds_finished(text)


@pytest.fixture(autouse=True)
def a_word_with_a_full_stop(monkeypatch):
    """The simulator never punctuates."""
    monkeypatch.setattr(sim_words, "VOCABULARY", ("amber.", *sim_words.VOCABULARY[1:]))


async def turns(detection, audio, step_ms=0):
    """The end in ms and the text of each turn."""
    async with (
        serving("--sim-options", f'{{"step_ms": {step_ms}}}') as server,
        server.connect(intent="transcription", turn_detection=detection, rate_hz=16_000) as caller,
    ):
        await caller.say(audio, chunk_bytes=16_000)
        await caller.sync()
        ends_ms = [e["audio_end_ms"] for e in caller.all("input_audio_buffer.speech_stopped")]
        while len(caller.all(COMPLETED)) < len(ends_ms):
            await caller.until(COMPLETED)
        return list(zip(ends_ms, [e["transcript"] for e in caller.all(COMPLETED)], strict=True))


@pytest.mark.parametrize("eagerness", ["high", "medium", "low"])
async def test_the_wait_follows_the_sentence_and_the_eagerness(eagerness):
    audio = join([speech(FINISHED), silence(1), speech(UNFINISHED), silence(4.5)])
    (first_ms, _), (second_ms, _) = await turns(
        {"type": "semantic_vad", "eagerness": eagerness}, audio
    )
    waits_ms = (first_ms - 800, second_ms - 2600)
    assert waits_ms == pytest.approx(SEMANTIC_WAITS_MS[eagerness], abs=100)


async def test_a_pause_in_mid_sentence_ends_only_a_server_vad_turn_however_slow_the_model():
    audio = join([speech(UNFINISHED), silence(1), speech(FINISHED), silence(1)])
    [(semantic_end_ms, text)] = await turns({"type": "semantic_vad"}, audio)
    assert text == f"{UNFINISHED} {FINISHED}."
    assert await turns({"type": "semantic_vad"}, audio, step_ms=8) == [(semantic_end_ms, text)]
    _, (server_end_ms, _) = await turns({"type": "server_vad"}, audio)
    assert semantic_end_ms < server_end_ms
