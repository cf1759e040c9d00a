"""An assent that did not interrupt is delivered once the reply has played, and is never lost."""

from dataclasses import replace

import pytest

from antiphon_engine.contract.engine import Failed, ReplyEnded, ToolCall
from antiphon_server.session.commands import Abandon
from antiphon_server.session.events import SpeechStopped
from antiphon_server.session.inputs import CallerLeft, Drain, InputStalled
from antiphon_server.session.limits import MAX_HELD_ASSENTS
from tests.support.bare_session import INFO
from tests.support.overlaps import kinds, replying, say

NEWS = (("Your order left on Monday.", 3000), (" It should come by Friday.", 3000))
REPLY = "".join(text for text, _ in NEWS)
FRAMES_PER_S = 31


def transcripts(bare):
    return [event["transcript"] for event in bare.all("transcription.completed")]


def play_out(bare):
    bare.quiet(7 * FRAMES_PER_S)


@pytest.mark.parametrize("gives_drafts", [True, False])
def test_it_waits_for_the_reply_and_then_comes_as_an_ordinary_turn(gives_drafts):
    bare = replying(NEWS, info=replace(INFO, gives_drafts=gives_drafts), end=True)
    say(bare, "Mm-hm.")
    bare.quiet(6 * FRAMES_PER_S - 36)
    assert kinds(bare) == ["overlap_started", "overlap_dismissed"] and not bare.session.at_rest
    bare.quiet(12)
    told = "speech_started speech_stopped committed added done delta completed"
    assert kinds(bare)[2:] == told.split()
    assert bare.all("speech_started")[0]["audio_start_ms"] == 0
    assert len(bare.port.requests) == 1 and bare.session.at_rest
    assert bare.next_history() == [("user", "Mm-hm."), ("assistant", REPLY)]


@pytest.mark.parametrize(
    ("first", "second", "at_s", "is_answered"),
    [
        ("Say yes to confirm Tuesday at 9:30,", " or no to hear other times.", 4, True),
        ("Say yes to confirm Tuesday at 9.30,", " or no to hear other times.", 0, True),
        ("Your order left on Monday.", " It should come by Friday.", 3.5, True),
        ("Shall I book it?", " There is no fee. You can cancel at any time.", 3.2, True),
        ("Shall I book it?", " There is no fee.", 1, True),
        ("Your order left on Monday.", " It should come by Friday.", 1, False),
        ("There is a table at eight.", " Shall I book it?", 1, False),
    ],
)
def test_it_is_answered_in_the_last_sentence_or_after_a_question(first, second, at_s, is_answered):
    bare = replying([(first, 3000), (second, 3000)], end=True)
    bare.quiet(round(at_s * FRAMES_PER_S))
    say(bare, "Yes.")
    assert not bare.all("speech_started")
    play_out(bare)
    assert transcripts(bare) == ["Yes."]
    assert len(bare.port.requests) == 1 + is_answered
    order = [("assistant", first + second), ("user", "Yes.")]
    assert bare.next_history() == (order if is_answered else order[::-1])


def test_the_only_sentence_so_far_is_not_taken_for_the_last():
    bare = replying(NEWS[:1])
    say(bare, "Yes.")
    bare.speak(NEWS[1])
    play_out(bare)
    assert transcripts(bare) == ["Yes."] and len(bare.port.requests) == 1


def test_two_answers_keep_their_order_and_get_one_reply():
    bare = replying([("Shall I book it?", 6000)], end=True)
    say(bare, "Yes.")
    say(bare, "Okay.")
    play_out(bare)
    _, answer = bare.port.requests.values()
    assert [entry.text for entry in answer.history] == ["Shall I book it?", "Yes.", "Okay."]


def test_over_a_tools_preamble_it_leaves_the_next_reply_to_the_client():
    bare = replying([("Let me look that up.", 2000)])
    bare.engine(
        ToolCall(bare.last_reply_id, "call_1", "look", "{}"), ReplyEnded(bare.last_reply_id)
    )
    say(bare, "Okay.")
    play_out(bare)
    assert transcripts(bare) == ["Okay."] and len(bare.port.requests) == 1


def test_over_the_last_word_it_is_a_turn_at_once():
    bare = replying(NEWS, end=True)
    bare.quiet(180)
    say(bare, "Yes.")
    assert len(bare.port.requests) == 2


def test_it_comes_before_a_later_barge_in():
    bare = replying(NEWS, end=True)
    say(bare, "Yeah.")
    say(bare, "Wait.")
    assert transcripts(bare) == ["Yeah.", "Wait."] and len(bare.all("speech_started")) == 1
    _, answer = bare.port.requests.values()
    assert [entry.text for entry in answer.history if entry.role == "user"] == ["Yeah.", "Wait."]


EARLY_ENDS = {
    "commit": lambda bare: bare.send("input_audio_buffer.commit"),
    "detection off": lambda bare: bare.update(turn_detection=None),
    "hang-up": lambda bare: bare.receive(CallerLeft()),
    "late in a drain": lambda bare: bare.receive(Drain(commits_open_turn=True)),
    "close": lambda bare: bare.receive(Abandon(Failed("session_closed", "Closed."))),
    "fatal failure": lambda bare: bare.engine(Failed("gone", "Gone.", fatal=True)),
}


@pytest.mark.parametrize("how", EARLY_ENDS)
def test_it_is_delivered_at_once_where_it_cannot_wait_and_stops_no_client(how):
    bare = replying([("Shall I book it?", 6000)], end=True)
    say(bare, "Yes.")
    EARLY_ENDS[how](bare)
    assert transcripts(bare) == ["Yes."]
    assert not bare.all("speech_started") and len(bare.port.requests) == 1


WAITS_THROUGH = {
    "clear": lambda bare: bare.send("input_audio_buffer.clear"),
    "early in a drain": lambda bare: bare.receive(Drain()),
    "stalled audio": lambda bare: bare.receive(InputStalled()),
    "cough": lambda bare: say(bare, ""),
}


@pytest.mark.parametrize("what", WAITS_THROUGH)
def test_it_is_still_answered_after(what):
    bare = replying([("Shall I book it?", 6000)], end=True)
    say(bare, "Yes.")
    WAITS_THROUGH[what](bare)
    assert not transcripts(bare)
    play_out(bare)
    assert bare.port.requests[bare.last_reply_id].history[-1].text == "Yes."


def test_it_is_delivered_although_no_more_audio_comes():
    bare = replying(NEWS, end=True)
    say(bare, "Yes.")
    bare.context.now_s = 7
    bare.receive(InputStalled())
    assert transcripts(bare) == ["Yes."]


def test_it_outlasts_a_later_turn_that_the_recogniser_fails_on():
    bare = replying(NEWS, end=True)
    say(bare, "Yes.")
    bare.sound(5)
    bare.engine(Failed("boom", "Boom.", turn_id=bare.port.opened[-1]))
    assert transcripts(bare) == ["Yes."]


def test_only_so_many_are_held():
    bare = replying(NEWS)
    for _ in range(MAX_HELD_ASSENTS):
        say(bare, "Yes.")
    assert len(transcripts(bare)) == MAX_HELD_ASSENTS and not bare.all("speech_started")


@pytest.mark.parametrize("text", ["Yes.", "Emma."], ids=["held", "at once"])
def test_an_observer_learns_where_the_speech_ended_before_its_silence(text):
    bare = replying(NEWS, end=True)
    say(bare, text, frames=10)
    play_out(bare)
    (stopped,) = (event for event in bare.typed_events if isinstance(event, SpeechStopped))
    assert (stopped.speech_end_ms, stopped.audio_end_ms) == (320, 832)
    assert "speech_end_ms" not in bare.all("speech_stopped")[0]
