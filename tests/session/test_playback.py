"""The history holds only the words that were heard."""

import pytest

from antiphon_engine.contract.engine import ReplyEnded, ToolCall
from antiphon_server.session import events
from antiphon_server.session.commands import AttachPlayer, Played
from antiphon_server.session.errors import Refused
from antiphon_server.session.output.playback import Playback
from antiphon_server.transports.realtime.render import render
from tests.support.bare_session import BareSession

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
    "speech": (True, lambda bare, _: bare.insist()),
    "speech in mid-reply": (False, lambda bare, _: bare.insist()),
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
    bare.insist()
    assert said(bare) == ["Well, let me look that up.", "It is"]


def test_a_stall_in_a_reply_is_not_counted_as_playing():
    bare = BareSession({"type": "server_vad"})
    bare.send("response.create")
    bare.speak(CLAUSES[0], end=False)
    bare.context.now_s = 1 + 3.5
    bare.speak(*CLAUSES[1:])
    bare.context.now_s = 5
    bare.insist()
    assert said(bare) == ["One two, six"]


def test_the_idle_timeout_waits_for_every_queued_reply_to_play():
    bare, _, _ = preamble_and_follow_up()
    bare.update(turn_detection={"type": "server_vad", "idle_timeout_ms": 100})
    for bare.context.now_s, timeouts in ((6.9, 0), (7.1, 1)):
        bare.quiet(4)
        assert len(bare.all("timeout_triggered")) == timeouts


@pytest.mark.parametrize(
    ("at_s", "frames", "played"),
    [(0, 0, ""), (1, 0, "Well,"), (0, 32, "Well,"), (6, 32, "It is"), (9, 0, "It is ten.")],
)
def test_the_place_in_a_reply_moves_with_time_or_with_the_callers_audio(at_s, frames, played):
    bare, _, _ = preamble_and_follow_up()
    bare.context.now_s = at_s
    bare.quiet(frames)
    place = bare.context.playout.place(at_s)
    assert place.played == played
    assert "Well, let me look that up. It is ten.".endswith(place.played + place.unplayed)


def with_player(end=True):
    bare = BareSession({"type": "server_vad"})
    bare.receive(AttachPlayer())
    bare.send("response.create")
    return bare, bare.speak(*CLAUSES, end=end)


def buffer_events(bare):
    kinds = (event["type"].partition("output_audio_buffer.")[2] for event in bare.events)
    return [kind for kind in kinds if kind]


def words_played(bare):
    return [event.text for event in bare.typed_events if isinstance(event, events.WordsPlayed)]


@pytest.mark.parametrize("end", [True, False])
def test_a_players_reports_give_each_word_once_and_then_the_end(end):
    bare, reply_id = with_player(end)
    for played_ms in (20, 500, 200, 1500, 1500):
        bare.receive(Played(reply_id, played_ms))
    assert (words_played(bare), buffer_events(bare)) == (["One", " two, six"], ["started"])
    assert said(bare) == ["One two, six ten. End."] and not bare.session.at_rest
    bare.receive(Played(reply_id, 2650))
    if not end:
        assert buffer_events(bare) == ["started"]
        bare.engine(ReplyEnded(reply_id))
    assert "".join(words_played(bare)) == "One two, six ten. End."
    assert buffer_events(bare) == ["started", "stopped"] and bare.session.at_rest


@pytest.mark.parametrize("how", INTERRUPTIONS)
def test_with_a_player_a_cut_is_at_its_last_report_and_later_marks_do_not_count(how):
    end, interrupt = INTERRUPTIONS[how]
    bare, reply_id = with_player(end)
    bare.receive(Played(reply_id, 1000))
    bare.context.now_s = 60
    interrupt(bare, reply_id)
    bare.receive(Played(reply_id, 2650))
    assert said(bare) == words_played(bare) == ["One two,"]
    assert buffer_events(bare) == ["started", "cleared"]
    assert [event["audio_end_ms"] for event in bare.all("item.truncated")] == [1000]


def test_a_clients_truncation_clears_the_player_and_is_answered_once():
    bare, reply_id = with_player()
    bare.receive(Played(reply_id, 1500))
    bare.send("conversation.item.truncate", item_id=f"item_{reply_id}", audio_end_ms=1000)
    assert (said(bare), buffer_events(bare)) == (["One two,"], ["started", "cleared"])
    assert [event["audio_end_ms"] for event in bare.all("item.truncated")] == [1000]


def test_events_that_were_kept_still_say_what_they_said_at_the_time():
    bare, reply_id = answered(end=False)
    calls = [ToolCall(reply_id, "call_1", "look", part) for part in ('{"a"', ": 1}")]
    bare.send("conversation.item.retrieve", item_id=f"item_{reply_id}")
    ack(bare, reply_id, 500)
    bare.engine(*calls, ReplyEnded(reply_id))
    ack(bare, reply_id, 1000)
    assert [rendered for event in bare.typed_events for rendered in render(event)] == bare.events


def test_an_unknown_response_is_refused_by_field():
    with pytest.raises(Refused) as refusal:
        ack(BareSession(), "resp_nope", 1)
    assert refusal.value.param == "response_id"


def heard_of(text, generated_ms, played_ms, complete):
    playback = Playback("resp_1")
    playback.speech.add(text)
    playback.speech.audio_ms = playback.sent_ms = generated_ms
    playback.speech.complete = complete
    playback.acknowledge(played_ms, played_ms)
    return playback.heard_text()


def test_a_clause_whose_audio_was_cut_short_is_not_taken_as_heard():
    assert heard_of("This long clause had only just begun.", 300, 300, complete=False) == "This"


def test_text_without_spaces_is_cut_between_characters():
    assert heard_of("今天天气很好", 1200, 600, complete=True) == "今天天"
