"""`semantic_vad`: the judgement of a transcript, and the waits that follow from it."""

import numpy as np
import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.sim import words as sim_words
from antiphon_server.turn_taking.end_of_turn import SEMANTIC_WAITS_MS
from antiphon_server.turn_taking.sentence import last_question, sounds_finished
from tests.support.hard_sounds import steady_speech
from tests.support.server import COMPLETED, INSTANT, serving
from tests.support.sim_speech import silence, speech
from tests.support.spoken_digits import voiced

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


@pytest.mark.parametrize(
    ("asked", "text", "is_finished"),
    [
        ("", "My phone number is 555.", False),
        ("", "My phone number is five five five, zero one four.", False),
        ("", "It's (415) 555.", False),
        ("", "My account number is 4.", False),
        ("Thanks. What is your card number?", "Forty two.", False),
        ("Your number is saved. For how many people?", "4.", True),
        ("", "A table for two.", True),
        ("", "It cost $199.", True),
        ("", "Come at 7:30.", True),
        ("", "Come at 7 p.m.", True),
        ("", "I moved here in 1990.", True),
        ("", "Where is order 472915?", True),
        ("", "That's S-M-I.", False),
        ("", "B as in Bravo.", False),
        ("", "It's a dog.", True),
        ("How do you spell that?", "Kowal.", False),
        ("", "My email is Jane.", False),
        ("", "My email is jane@example.com.", True),
        ("", "Send it to 42 Baker Street.", False),
        ("Please tell me your address.", "Flat B.", False),
        ("Is that address right?", "Yes.", True),
        ("Is this address correct?", "Yes, that's right.", True),
        ("Is this address correct?", "That address is correct.", True),
        ("Shall I send it to your email?", "No, I will pick it up myself.", True),
        ("Can I have your email?", "Jane.", False),
        ("Thanks. And your address?", "Flat B.", False),
        ("What is your date of birth?", "March third.", False),
        ("What is your date of birth?", "It's the 3rd of March.", False),
        ("When were you born?", "March 23rd.", False),
        ("What is your date of birth?", "March third, nineteen eighty-four.", True),
        ("What is your date of birth?", "March 3rd, 1984.", True),
        ("When shall we come?", "March third.", True),
        ("", "I want to change my address.", True),
        ("", "Tomorrow.", False),
        ("When?", "Tomorrow.", True),
        ("", "Cancel.", True),
        ("", "If it rains tomorrow.", False),
        ("", "The second flight.", False),
        ("Which would you like?", "The second flight.", True),
    ],
)
def test_dictation_and_fragments(asked, text, is_finished):
    assert sounds_finished(text, last_question(asked)) == is_finished


@pytest.mark.long
async def test_a_phone_number_in_groups_is_one_turn():
    groups = ("My phone number is five five five,", "zero one four,", "two six seven eight.")
    said = [voiced(steady_speech(group)) for group in groups]
    audio = join([*(part for group in said for part in (group, silence(0.7))), silence(2)])
    [(_, text)] = await turns(
        {"type": "semantic_vad"}, audio, "--engine=local", "--transcribe-only"
    )
    assert text.startswith("My phone number") and text.rstrip(".").endswith(("8", "eight"))


@pytest.fixture(autouse=True)
def a_word_with_a_full_stop(monkeypatch):
    """The simulator never punctuates."""
    monkeypatch.setattr(sim_words, "VOCABULARY", ("amber.", *sim_words.VOCABULARY[1:]))


def sinking(text):
    samples = speech(text)
    return (samples * np.linspace(1, 0.5, len(samples))).astype(np.int16)


async def turns(detection, audio, *flags):
    """The end in ms and the text of each turn."""
    async with (
        serving(*(flags or INSTANT)) as server,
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
    audio = join([sinking(FINISHED), silence(1), speech(UNFINISHED), silence(4.5)])
    (first_ms, _), (second_ms, _) = await turns(
        {"type": "semantic_vad", "eagerness": eagerness}, audio
    )
    waits_ms = (first_ms - 800, second_ms - 2600)
    assert waits_ms == pytest.approx(SEMANTIC_WAITS_MS[eagerness], abs=100)


@pytest.mark.parametrize(("eagerness", "is_finished"), [("medium", False), ("high", True)])
async def test_a_full_stop_is_doubted_if_the_voice_has_not_sunk(eagerness, is_finished):
    samples = speech(FINISHED)
    swelling = (samples * np.linspace(0.5, 1, len(samples))).astype(np.int16)
    detection = {"type": "semantic_vad", "eagerness": eagerness}
    [(end_ms, _)] = await turns(detection, join([swelling, silence(2.5)]))
    assert end_ms - 800 == pytest.approx(SEMANTIC_WAITS_MS[eagerness][not is_finished], abs=100)


@pytest.mark.parametrize(
    ("text", "is_finished"), [("I want a table.", False), ("Is it open?", True), ("Yes.", True)]
)
def test_a_question_or_a_short_answer_need_not_sink(text, is_finished):
    assert sounds_finished(text, ends_without_falling=True) == is_finished


async def test_a_pause_in_mid_sentence_ends_only_a_server_vad_turn_however_slow_the_model():
    audio = join([speech(UNFINISHED), silence(1), sinking(FINISHED), silence(1)])
    [(semantic_end_ms, text)] = await turns({"type": "semantic_vad"}, audio)
    assert text == f"{UNFINISHED} {FINISHED}."
    assert await turns({"type": "semantic_vad"}, audio, "--sim-options", '{"step_ms": 8}') == [
        (semantic_end_ms, text)
    ]
    _, (server_end_ms, _) = await turns({"type": "server_vad"}, audio)
    assert semantic_end_ms < server_end_ms
