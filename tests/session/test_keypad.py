"""A telephone's keys as turns, and the idle timeout of a line."""

from antiphon_engine.contract.engine import Message
from antiphon_server.session.commands import EndKeys, PressKey, ReplyWhenFree, WatchSilence
from tests.support.bare_session import BareSession

VAD = {"type": "server_vad"}


def press(bare, digits):
    for digit in digits:
        bare.receive(PressKey(digit, 1_800_000_000))


def typed(keys):
    return Message("user", f"(Pressed on the keypad: {keys})", typed=True)


def histories(bare):
    return [request.history for request in bare.port.requests.values()]


def test_each_key_is_an_event_and_a_string_of_them_is_one_turn():
    bare = BareSession(VAD)
    press(bare, "0*42")
    assert [event["event"] for event in bare.all("dtmf_event_received")] == list("0*42")
    assert not bare.port.requests and not bare.session.at_rest
    bare.receive(EndKeys())
    assert histories(bare) == [(typed("0*42"),)]


def test_hash_ends_a_string_at_once_and_the_pause_after_it_adds_nothing():
    bare = BareSession(VAD)
    press(bare, "12#")
    bare.receive(EndKeys())
    assert histories(bare) == [(typed("12#"),)]


def test_a_very_long_string_is_split_and_loses_no_key():
    bare = BareSession(VAD)
    press(bare, "7" * 70 + "#")
    assert histories(bare)[-1] == (typed("7" * 64), typed("777777#"))


def test_a_key_interrupts_a_reply_which_does_not_then_go_on():
    bare = BareSession(VAD)
    bare.send("response.create")
    reply_id = bare.speak(("Press one for the desk.", 2000), end=False)
    press(bare, "1")
    assert bare.port.cancelled == [reply_id]
    bare.receive(EndKeys())
    request = bare.port.requests[bare.last_reply_id]
    assert request.history[-1] == typed("1") and not request.recite


def test_no_reply_starts_between_two_keys():
    bare = BareSession(VAD)
    press(bare, "1")
    bare.receive(ReplyWhenFree())
    press(bare, "2")
    assert not bare.port.requests
    bare.receive(EndKeys())
    assert histories(bare) == [(typed("12"),)]


def test_a_client_that_asks_for_its_own_replies_gets_the_turn_and_no_reply():
    bare = BareSession(VAD | {"create_response": False})
    press(bare, "5#")
    assert len(bare.all("conversation.item.done")) == 1 and not bare.port.requests


def test_a_lines_idle_timeout_outlasts_an_update_and_waits_for_keys():
    bare = BareSession(VAD | {"create_response": False})
    bare.receive(WatchSilence(1000))
    bare.update(turn_detection={"type": "semantic_vad", "create_response": False})
    press(bare, "1")
    bare.quiet(40)
    assert not bare.all("timeout_triggered")
    bare.receive(EndKeys())
    bare.quiet(40)
    assert len(bare.all("timeout_triggered")) == 1


def test_the_settings_own_idle_timeout_comes_before_the_lines():
    bare = BareSession(VAD | {"idle_timeout_ms": 60_000})
    bare.receive(WatchSilence(1000))
    bare.quiet(80)
    assert not bare.all("timeout_triggered")
