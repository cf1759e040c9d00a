"""Speech over a reply: what interrupts it, what does not, and how it goes on."""

from dataclasses import replace

import numpy as np
import pytest

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.contract.engine import (
    Draft,
    Failed,
    ReplyEnded,
    ToolCall,
    Transcript,
)
from antiphon_server.session.inputs import VerdictDeadline
from antiphon_server.turn_taking.backchannel import is_backchannel
from tests.support.bare_session import INFO, INSISTENT, LOUD
from tests.support.overlaps import STATEMENT, VAD, kinds, pause, replying, say

ENGINES = {"drafts": INFO, "no drafts": replace(INFO, gives_drafts=False)}
on_every_cascade = pytest.mark.parametrize("info", ENGINES.values(), ids=ENGINES)


@pytest.mark.parametrize(
    "text",
    [
        "Mm-hm.",
        "Um-hmm",
        "Uh-huh.",
        "Oh, okay.",
        "I see.",
        "Hmm...",
        "Ja.",
        "Yes, all right.",
        "Great!",
        "Oh, wow.",
        "Yes, that\u2019s right.",
        "Mm, mm.",
    ],
)
def test_an_assent_or_a_hum_is_a_backchannel(text):
    assert is_backchannel(text)


@pytest.mark.parametrize(
    "text",
    [
        "Uh-uh.",
        "Yeah, but",
        "Nein.",
        "And home.",
        "Yesterday.",
        "I.",
        "Mm-mm.",
        "Really?",
        "Fine.",
        "Not good.",
        "Goodbye.",
    ],
)
def test_any_other_word_is_not(text):
    assert not is_backchannel(text)


@on_every_cascade
@pytest.mark.parametrize("text", ["", "[coughs]", "..."])
@pytest.mark.parametrize(
    "detection", [VAD, VAD | {"interrupt_response": False}, {"type": "semantic_vad"}]
)
def test_a_sound_with_no_words_leaves_no_trace(info, text, detection):
    bare = replying(detection=detection, info=info, end=True)
    say(bare, text)
    assert kinds(bare) == ["overlap_started", "overlap_dismissed"]
    assert len(bare.port.requests) == 1 and bare.session.at_rest and bare.session.takes_input
    assert bare.next_history() == [("assistant", "".join(text for text, _ in STATEMENT))]


@on_every_cascade
@pytest.mark.parametrize(
    "text", ["No.", "Wait.", "Emma.", "Home.", "Miami.", "Me.", "Huh?", "Bye.", "On hold.", "7"]
)
def test_a_single_word_stops_the_reply_and_is_answered(info, text):
    bare = replying(info=info)
    say(bare, text)
    assert bare.all("response.done")[0]["response"]["status"] == "cancelled"
    told = [kind for kind in kinds(bare) if kind not in ("added", "done")]
    assert told[:2] == ["overlap_started", "speech_started"]
    assert sorted(told[2:]) == ["committed", "completed", "delta", "speech_stopped"]
    assert bare.port.requests[bare.last_reply_id].history[-1].text == text


def test_each_verdict_gives_its_reason():
    bare = replying(end=True)
    for text in ("", "Yeah.", "Emma."):
        say(bare, text)
    assert [event.reason for event in bare.typed_events if hasattr(event, "reason")] == [
        "It had no words.",
        "It was an assent or a hum.",
        "Its words were more than an assent.",
    ]
    assert "reason" not in bare.all("speech_started")[0]


def test_the_wait_loses_no_sample_and_no_word():
    bare = replying(info=ENGINES["no drafts"])
    said = np.arange(LOUD, LOUD + INSISTENT * FRAME_SAMPLES, dtype=np.int16)
    bare.append(said[:-1])
    bare.engine(Transcript(bare.port.opened[0], "I would"))
    assert kinds(bare) == ["overlap_started"]
    bare.append(said[-1:])
    assert bare.all("speech_started")[0]["audio_start_ms"] == 0
    assert bare.all("transcription.delta")[0]["delta"] == "I would"
    np.testing.assert_array_equal(bare.port.audio_of(bare.port.opened[0]), said)


def voice(frames, pitch_hz):
    """Its frames begin on a peak, so that they count as speech."""
    wave = 4 * LOUD * np.cos(2 * np.pi * pitch_hz * np.arange(FRAME_SAMPLES) / 16_000)
    return np.tile(wave.astype(np.int16), frames)


@pytest.mark.parametrize(
    ("ending_hz", "frames"), [(1000, INSISTENT), (250, INSISTENT + 3)], ids=["vowel", "hum"]
)
def test_speech_that_ends_in_a_hum_may_last_longer_before_it_interrupts(ending_hz, frames):
    bare = replying(info=ENGINES["no drafts"])
    bare.append(voice(12, 1000))
    bare.append(voice(frames - 13, ending_hz))
    assert not bare.all("speech_started")
    bare.append(voice(1, ending_hz))
    assert bare.all("speech_started")


READ_AT_FRAMES = 16


def read(bare, text):
    (turn_id,) = bare.port.opened
    assert bare.session.is_talked_over and not bare.session.takes_input
    bare.engine(Draft(turn_id, text, len(bare.port.audio_of(turn_id))))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("I would", "Its words were more than an assent."),
        ("", "It was too long for a backchannel."),
    ],
)
def test_long_speech_interrupts_once_its_words_so_far_are_read(text, reason):
    bare = replying()
    bare.sound(READ_AT_FRAMES - 1)
    assert bare.session.takes_input
    bare.sound(1)
    assert not bare.all("speech_started")
    read(bare, text)
    assert [event.reason for event in bare.typed_events if hasattr(event, "reason")] == [reason]


def test_long_assents_let_the_reply_go_on_until_other_words_follow():
    bare = replying()
    for text in ("Oh, okay", "Oh, okay, yeah, yeah", "Oh, okay, yeah, yeah, but"):
        assert not bare.all("speech_started")
        bare.sound(READ_AT_FRAMES)
        read(bare, text)
    assert bare.all("speech_started")[0]["audio_start_ms"] == 0


@pytest.mark.parametrize("text", ["All right", "Repeat that", None])
def test_a_soft_ending_just_after_the_reading_still_reaches_the_recogniser(text):
    bare = replying()
    bare.sound(READ_AT_FRAMES)
    bare.append(np.full(3 * FRAME_SAMPLES, LOUD - 1, np.int16))
    if text:
        read(bare, text)
    else:
        bare.receive(VerdictDeadline())
    heard = bare.port.audio_of(bare.port.opened[0])
    assert (
        heard.tolist() == [LOUD] * READ_AT_FRAMES * FRAME_SAMPLES + [LOUD - 1] * 3 * FRAME_SAMPLES
    )


def test_speech_that_trailed_off_at_the_limit_is_judged_without_waiting_for_a_pause():
    bare = replying()
    bare.append(voice(12, 1000))
    bare.append(voice(6, 250))
    bare.quiet(1)
    assert not bare.session.takes_input
    (turn_id,) = bare.port.opened
    bare.engine(Draft(turn_id, "Hang on.", len(bare.port.audio_of(turn_id))))
    assert bare.all("speech_started")


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [(STATEMENT, True), ([("How many? Tell me.", 1000)], False), ([("Say yes.", 1000)], False)],
)
def test_the_recogniser_expects_a_backchannel_only_where_it_would_be_no_answer(clauses, expected):
    bare = replying(clauses)
    bare.sound(3)
    assert [turn.expects_backchannel for turn in bare.port.turns.values()] == [expected]


def test_the_recogniser_expects_no_backchannel_on_a_line_with_an_echo(monkeypatch):
    monkeypatch.setattr(EchoDetector, "line_echoes", True)
    bare = replying()
    bare.sound(3)
    assert [turn.expects_backchannel for turn in bare.port.turns.values()] == [False]


def test_a_backchannel_joins_the_sentence_that_follows_it_but_not_another_backchannel():
    bare = replying()
    for text in ("Yeah,", "Yeah, okay,"):
        bare.sound(12)
        pause(bare, text)
    assert not bare.all("speech_started")
    bare.insist()
    assert bare.all("speech_started")[0]["audio_start_ms"] == 0 and len(bare.port.opened) == 1


@on_every_cascade
def test_the_verdict_does_not_depend_on_how_fast_audio_comes(info):
    bare = replying(info=info)
    bare.append(np.repeat(np.array([LOUD, 0, LOUD], np.int16), np.array([10, 30, 25]) * 512))
    (first,) = bare.port.opened
    assert not bare.session.takes_input
    bare.engine(Draft(first, "Yeah.", len(bare.port.audio_of(first))))
    bare.engine(Transcript(first, "Yeah.", final=True))
    assert kinds(bare)[:3] == ["overlap_started", "overlap_dismissed", "overlap_started"]
    if info.gives_drafts:
        second = bare.port.opened[1]
        bare.engine(Draft(second, "Wait", len(bare.port.audio_of(second))))
    assert [event["item_id"] for event in bare.all("speech_started")] == bare.port.opened[1:]


@pytest.mark.parametrize("now_s", [6, 60])
def test_with_no_reply_playing_speech_is_announced_at_once(now_s):
    bare = replying(end=True)
    bare.context.now_s = now_s
    bare.sound(3)
    assert kinds(bare) == ["speech_started"]


def test_a_murmur_while_the_model_thinks_lets_the_reply_go_on():
    bare = replying(STATEMENT[:1])
    bare.context.now_s = 5
    say(bare, "")
    assert kinds(bare) == ["overlap_started", "overlap_dismissed"]


@pytest.mark.parametrize("text", ["", "Hmm."])
def test_after_a_long_murmur_the_rest_is_said_from_where_the_client_stopped(text):
    rest = (" It leaves at noon. Go to the second platform.", 5000)
    bare = replying((STATEMENT[0], rest), end=True)
    item_id = f"item_{bare.last_reply_id}"
    bare.insist()
    bare.send("response.cancel")
    bare.send("conversation.item.truncate", item_id=item_id, audio_end_ms=1000)
    say(bare, text)
    assert bare.port.requests[bare.last_reply_id].recite == rest[0].strip()
    bare.speak(rest)
    bare.context.now_s = 60
    say(bare, "")
    assert len(bare.port.requests) == 2


def test_after_a_long_murmur_a_model_that_had_not_finished_is_asked_to_go_on():
    bare = replying(STATEMENT[:1])
    bare.context.now_s = 5
    say(bare, "", INSISTENT)
    assert bare.all("speech_started")
    heard, note = bare.port.requests[bare.last_reply_id].history
    assert (heard.text, note.role) == ("Let me see.", "user") and "Go on" in note.text


@pytest.mark.parametrize("has_result", [False, True])
def test_a_long_murmur_over_a_preamble_does_not_displace_the_tools_answer(has_result):
    bare = replying()
    reply_id = bare.last_reply_id
    bare.engine(ToolCall(reply_id, "call_1", "trains", "{}"), ReplyEnded(reply_id))
    if has_result:
        result = {"type": "function_call_output", "call_id": "call_1", "output": "noon"}
        bare.send("conversation.item.create", item=result)
        bare.send("response.create")
    asked = len(bare.port.requests)
    say(bare, "", INSISTENT)
    assert len(bare.port.requests) == asked + has_result
    assert not bare.port.requests[bare.last_reply_id].recite


def test_a_murmur_after_a_real_interruption_does_not_bring_the_reply_back():
    bare = replying(end=True)
    say(bare, "Stop.")
    say(bare, "")
    request = bare.port.requests[bare.last_reply_id]
    assert (request.recite, request.history[-1].text) == ("", "Stop.")


ENDS_OF_DOUBT = {
    "commit": lambda bare: bare.send("input_audio_buffer.commit"),
    "detection off": lambda bare: bare.update(turn_detection=None),
    "failure": lambda bare: bare.engine(Failed("boom", "Boom.", turn_id=bare.port.opened[0])),
    "deadline": lambda bare: bare.receive(VerdictDeadline()),
}


@on_every_cascade
@pytest.mark.parametrize("quiet_frames", [0, 20])
@pytest.mark.parametrize("how", ENDS_OF_DOUBT)
def test_speech_that_can_get_no_verdict_counts_as_meant(info, how, quiet_frames):
    bare = replying(info=info)
    bare.sound(10)
    bare.quiet(quiet_frames)
    ENDS_OF_DOUBT[how](bare)
    assert len(bare.all("speech_started")) == 1 and bare.session.takes_input


def test_a_duplex_model_is_interrupted_by_the_first_sound():
    bare = replying(info=replace(INFO, can_drop_turns=False))
    bare.sound(3)
    assert kinds(bare)[0] == "speech_started"
