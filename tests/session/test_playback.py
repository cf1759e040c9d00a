"""The history holds only the words that were heard."""

import pytest

from antiphon_server.session.errors import Refused
from antiphon_server.session.output.playback import Playback
from tests.support.bare_session import INSISTENT, BareSession

CLAUSES = (("One two,", 1000), (" six ten.", 1000), (" End.", 650))


def answered(end=True):
    bare = BareSession()
    bare.manual_turn("Count.")
    bare.send("response.create")
    return bare, bare.speak(*CLAUSES, end=end)


def ack(bare, reply_id, played_ms, **more):
    bare.send("playback.ack", response_id=reply_id, played_ms=played_ms, **more)
    event = bare.all("playback.acknowledged")[-1]
    return event["played_ms"], event["committed_ms"], event["history_committed"]


@pytest.mark.parametrize(
    ("played_ms", "heard"),
    [
        (0, None),
        (200, None),
        (500, "One"),
        (1000, "One two,"),
        (1500, "One two, six"),
        (2650, "One two, six ten. End."),
    ],
)
def test_an_ack_cuts_the_history(played_ms, heard):
    bare, reply_id = answered()
    assert ack(bare, reply_id, played_ms) == (played_ms, played_ms, True)
    assert bare.next_history() == [("user", "Count.")] + ([("assistant", heard)] if heard else [])
    assert bare.port.reports == [(reply_id, 24 * played_ms)]


def test_cursors_never_go_back_and_never_pass_what_was_sent():
    bare, reply_id = answered()
    assert ack(bare, reply_id, 1500, committed_ms=1000) == (1500, 1000, True)
    assert ack(bare, reply_id, 200) == (1500, 1000, True)
    assert ack(bare, reply_id, 99_999) == (2650, 2650, True)


def test_an_ack_in_mid_reply_does_not_claim_to_settle_the_history():
    bare, reply_id = answered(end=False)
    assert ack(bare, reply_id, 1000) == (1000, 1000, False)


def test_a_late_ack_keeps_the_replys_place():
    bare, reply_id = answered()
    bare.manual_turn("Again.")
    ack(bare, reply_id, 1000)
    assert bare.next_history() == [
        ("user", "Count."),
        ("assistant", "One two,"),
        ("user", "Again."),
    ]


def test_truncating_past_the_end_is_clamped_and_the_next_turn_works():
    bare, reply_id = answered()
    bare.send("conversation.item.truncate", item_id=f"item_{reply_id}", audio_end_ms=9100)
    assert bare.all("conversation.item.truncated")[0]["audio_end_ms"] == 2650
    bare.manual_turn("Again.")
    assert bare.next_history()[1:] == [("assistant", "One two, six ten. End."), ("user", "Again.")]


def test_a_truncation_is_final_and_stops_a_running_reply():
    bare, reply_id = answered(end=False)
    bare.send("conversation.item.truncate", item_id=f"item_{reply_id}", audio_end_ms=1000)
    assert bare.all("response.done")[0]["response"]["status"] == "cancelled"
    assert ack(bare, reply_id, 2000) == (1000, 1000, True)
    bare.send("conversation.item.retrieve", item_id=f"item_{reply_id}")
    assert bare.all("item.retrieved")[0]["item"]["content"][0]["transcript"] == "One two,"


@pytest.mark.parametrize("end", [True, False])
def test_an_interruption_goes_by_the_time_until_the_client_reports(end):
    bare, reply_id = answered(end)
    bare.context.now_s = 1.5
    bare.send("output_audio_buffer.clear")
    assert bare.next_history()[-1] == ("assistant", "One two, six")
    ack(bare, reply_id, 500)
    assert bare.next_history()[-1] == ("assistant", "One")


def test_a_reply_that_had_time_to_play_is_kept_whole():
    bare, _ = answered()
    bare.context.now_s = 10
    bare.send("output_audio_buffer.clear")
    assert bare.next_history()[-1] == ("assistant", "One two, six ten. End.")


def test_a_cancel_with_no_id_after_the_response_is_done_changes_nothing():
    bare, _ = answered()
    bare.context.now_s, told = 1.5, len(bare.events)
    bare.send("response.cancel")
    assert (bare.events[told:], bare.port.reports) == ([], [])
    assert bare.next_history()[-1] == ("assistant", "One two, six ten. End.")


def preamble_and_follow_up(end=True):
    """5 s of audio and then 2 s, all sent at once, as around a quick tool call."""
    bare = BareSession({"type": "server_vad"})
    bare.send("response.create")
    preamble = bare.speak(("Well,", 1000), (" let me look that up.", 4000))
    bare.send("response.create")
    return bare, preamble, bare.speak(("It is", 1000), (" ten.", 1000), end=end)


def said(bare):
    return [text for _, text in bare.next_history()]


INTERRUPTIONS = {
    "speech": (True, lambda bare, _: bare.sound(INSISTENT)),
    "speech in mid-reply": (False, lambda bare, _: bare.sound(INSISTENT)),
    "clear": (True, lambda bare, _: bare.send("output_audio_buffer.clear")),
    "cancel": (False, lambda bare, _: bare.send("response.cancel")),
    "cancel by id": (False, lambda bare, id: bare.send("response.cancel", response_id=id)),
}


@pytest.mark.parametrize("how", INTERRUPTIONS)
@pytest.mark.parametrize(
    ("at_s", "heard"), [(1, ["Well,"]), (6, ["Well, let me look that up.", "It is"])]
)
def test_a_reply_plays_only_after_the_one_before_it(how, at_s, heard):
    end, interrupt = INTERRUPTIONS[how]
    bare, preamble, follow_up = preamble_and_follow_up(end)
    bare.context.now_s = at_s
    interrupt(bare, follow_up)
    assert said(bare) == heard
    cuts = {preamble: 24_000, follow_up: 0} if at_s == 1 else {follow_up: 24_000}
    assert dict(bare.port.reports) == cuts


def test_truncating_a_reply_drops_the_one_queued_behind_it():
    bare, preamble, _ = preamble_and_follow_up()
    bare.context.now_s = 1.2
    bare.send("conversation.item.truncate", item_id=f"item_{preamble}", audio_end_ms=1000)
    assert said(bare) == ["Well,"]


def test_a_report_on_a_later_reply_shows_that_the_earlier_one_was_played():
    bare, _, follow_up = preamble_and_follow_up()
    ack(bare, follow_up, 1000)
    bare.sound(INSISTENT)
    assert said(bare) == ["Well, let me look that up.", "It is"]


def test_a_stall_in_a_reply_is_not_counted_as_playing():
    bare = BareSession({"type": "server_vad"})
    bare.send("response.create")
    bare.speak(CLAUSES[0], end=False)
    bare.context.now_s = 1 + 3.5
    bare.speak(*CLAUSES[1:])
    bare.context.now_s = 5
    bare.sound(INSISTENT)
    assert said(bare) == ["One two, six"]


def test_the_idle_timeout_waits_for_every_queued_reply_to_play():
    bare, _, _ = preamble_and_follow_up()
    bare.update(turn_detection={"type": "server_vad", "idle_timeout_ms": 100})
    for bare.context.now_s, timeouts in ((6.9, 0), (7.1, 1)):
        bare.quiet(4)
        assert len(bare.all("timeout_triggered")) == timeouts


def test_an_unknown_response_is_refused_by_field():
    with pytest.raises(Refused) as refusal:
        ack(BareSession(), "resp_nope", 1)
    assert refusal.value.param == "response_id"


def heard_of(text, generated_ms, played_ms, complete):
    playback = Playback("resp_1")
    playback.add_text(text)
    playback.generated_ms = playback.sent_ms = generated_ms
    playback.complete = complete
    playback.acknowledge(played_ms, played_ms)
    return playback.heard_text()


def test_a_clause_whose_audio_was_cut_short_is_not_taken_as_heard():
    assert heard_of("This long clause had only just begun.", 300, 300, complete=False) == "This"


def test_text_without_spaces_is_cut_between_characters():
    assert heard_of("今天天气很好", 1200, 600, complete=True) == "今天天"
