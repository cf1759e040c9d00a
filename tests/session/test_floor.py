"""When a reply that was asked for starts: never over the caller, and with every tool's result."""

import pytest

from antiphon_engine.contract.engine import (
    Draft,
    Failed,
    FunctionResult,
    Message,
    ReplyEnded,
    ReplyStarted,
    ToolCall,
    Transcript,
)
from antiphon_server.session.commands import Abandon, ReplyWhenFree
from antiphon_server.session.errors import Refused
from antiphon_server.session.inputs import InputStalled
from tests.support.bare_session import BareSession

FRIDAY = Message("user", "Actually, make that Friday.")


def calling(*call_ids, **detection):
    """A session whose last reply called these tools."""
    bare = BareSession({"type": "server_vad", **detection})
    bare.send("response.create")
    reply_id = bare.last_reply_id
    calls = (ToolCall(reply_id, call_id, "look", "{}") for call_id in call_ids)
    bare.engine(ReplyStarted(reply_id), *calls, ReplyEnded(reply_id))
    return bare


def result(call_id):
    return {"type": "function_call_output", "call_id": call_id, "output": f"Of {call_id}."}


def answer(bare, call_id):
    bare.send("conversation.item.create", item=result(call_id))
    bare.send("response.create", response={"metadata": {"for": call_id}})


def end_turn(bare):
    bare.quiet(30)
    bare.engine(Transcript(bare.port.committed[-1], FRIDAY.text, final=True))


def last_history(bare):
    return bare.port.requests[bare.last_reply_id].history


def results_seen(bare):
    return [entry.call_id for entry in last_history(bare) if isinstance(entry, FunctionResult)]


def responses(bare):
    """Each response after the first, as (what it was for, its status). None may overlap."""
    told = [e for e in bare.events if e["type"] in ("response.created", "response.done")][2:]
    assert all(e["type"] == "response.created" for e in told[::2])
    latest = {e["response"]["id"]: e["response"] for e in told}
    return [((r["metadata"] or {}).get("for"), r["status"]) for r in latest.values()]


@pytest.mark.parametrize(
    "detection", [{}, {"interrupt_response": False}, {"create_response": False}]
)
def test_a_request_in_mid_turn_gets_its_response_at_once_and_one_reply_after_the_turn(detection):
    bare = calling("a", **detection)
    bare.sound(10)
    answer(bare, "a")
    bare.sound(100)
    assert (len(bare.port.requests), responses(bare)) == (1, [("a", "in_progress")])
    end_turn(bare)
    assert last_history(bare)[-2:] == (FunctionResult("a", "Of a."), FRIDAY)
    bare.speak(("Friday it is.", 500))
    assert (len(bare.port.requests), responses(bare)) == (2, [("a", "completed")])


def test_a_waiting_reply_is_begun_early_at_a_pause_like_any_other_answer():
    bare = calling("a")
    bare.sound(10)
    answer(bare, "a")
    bare.quiet(8)
    turn_id = bare.port.opened[-1]
    bare.engine(Draft(turn_id, FRIDAY.text, len(bare.port.audio_of(turn_id))))
    end_turn(bare)
    assert bare.port.speculations == [bare.port.requests[bare.last_reply_id]]


def test_a_waiting_reply_with_its_own_input_leaves_the_turn_to_be_answered_after_it():
    bare = calling("a")
    bare.sound(10)
    bare.send("response.create", response={"input": [], "instructions": "Say: one moment."})
    end_turn(bare)
    assert last_history(bare) == ()
    bare.speak(("One moment.", 500))
    assert last_history(bare)[-2:] == (Message("assistant", "One moment."), FRIDAY)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_waiting_response_can_be_cancelled_and_the_turn_is_still_answered(by_id):
    bare = calling("a")
    bare.sound(10)
    answer(bare, "a")
    response_id = bare.all("response.created")[-1]["response"]["id"]
    bare.send("response.cancel", response_id=response_id if by_id else None)
    assert responses(bare) == [("a", "cancelled")]
    end_turn(bare)
    assert (results_seen(bare), last_history(bare)[-1]) == (["a"], FRIDAY)


@pytest.mark.parametrize(
    "release",
    [
        lambda bare: bare.receive(InputStalled()),
        lambda bare: bare.send("input_audio_buffer.clear"),
        lambda bare: bare.update(turn_detection=None),
    ],
)
def test_a_turn_that_will_not_end_holds_no_reply(release):
    bare = calling("a")
    bare.sound(10)
    answer(bare, "a")
    release(bare)
    assert results_seen(bare) == ["a"]


@pytest.mark.parametrize(("modality", "waits"), [("audio", True), ("text", False)])
def test_an_out_of_band_reply_waits_only_if_it_is_spoken(modality, waits):
    bare = BareSession({"type": "server_vad", "create_response": False})
    bare.sound(10)
    bare.send("response.create", response={"conversation": "none", "output_modalities": [modality]})
    assert len(bare.port.requests) == (not waits)
    end_turn(bare)
    assert len(bare.port.requests) == 1


def test_the_answer_to_one_turn_waits_for_the_next_that_has_begun():
    bare = BareSession({"type": "server_vad", "interrupt_response": False})
    bare.sound(10)
    bare.quiet(30)
    bare.sound(10)
    bare.engine(Transcript(bare.port.committed[0], "Tuesday.", final=True))
    assert not bare.port.requests
    end_turn(bare)
    assert [request.history for request in bare.port.requests.values()] == [
        (Message("user", "Tuesday."), FRIDAY)
    ]


@pytest.mark.parametrize("has_started", [False, True])
def test_results_back_to_back_reach_one_reply_and_each_request_gets_a_response(has_started):
    bare = calling("a", "b", "c")
    for call_id in "abc":
        answer(bare, call_id)
        if has_started:
            bare.engine(ReplyStarted(bare.last_reply_id))
    assert results_seen(bare) == ["a", "b", "c"]
    bare.speak(("All three.", 500))
    assert responses(bare) == [("a", "cancelled"), ("b", "cancelled"), ("c", "completed")]


def speaking_of_one_result_of_two():
    bare = calling("a", "b")
    answer(bare, "a")
    reply_id = bare.speak(("The first is in.", 2000), end=False)
    answer(bare, "b")
    assert bare.last_reply_id == reply_id
    return bare


def test_a_result_that_comes_during_a_reply_is_spoken_after_it():
    bare = speaking_of_one_result_of_two()
    bare.engine(ReplyEnded(bare.last_reply_id))
    assert results_seen(bare) == ["a", "b"]
    bare.speak(("So is the second.", 500))
    assert responses(bare) == [("a", "completed"), ("b", "completed")]


def test_a_queued_request_outlasts_a_barge_in_and_answers_it():
    bare = speaking_of_one_result_of_two()
    bare.insist()
    end_turn(bare)
    assert (results_seen(bare), last_history(bare)[-1]) == (["a", "b"], FRIDAY)
    assert responses(bare) == [("a", "cancelled"), ("b", "in_progress")]


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda bare: bare.send("response.cancel"), "cancelled"),
        (lambda bare: bare.receive(Abandon(Failed("session_closed", "Closed."))), "failed"),
    ],
)
def test_a_queued_request_ends_with_the_reply_before_it(stop, status):
    bare = speaking_of_one_result_of_two()
    stop(bare)
    assert responses(bare) == [("a", status), ("b", status)]


def test_a_second_request_with_no_new_result_is_refused():
    bare = calling("a")
    answer(bare, "a")
    with pytest.raises(Refused) as refusal:
        bare.send("response.create")
    assert refusal.value.code == "conversation_already_has_active_response"


def test_replies_wanted_when_the_floor_is_free_wait_for_the_reply_and_the_caller_and_merge():
    bare = BareSession({"type": "server_vad", "interrupt_response": False})
    bare.receive(ReplyWhenFree())
    first = bare.speak(("Hello.", 500), end=False)
    bare.receive(ReplyWhenFree())
    bare.insist()
    bare.engine(ReplyEnded(first))
    bare.receive(ReplyWhenFree())
    assert (list(bare.port.requests), len(bare.all("response.created"))) == ([first], 1)
    bare.send("session.update", session={"instructions": "Be brief."})
    end_turn(bare)
    second = bare.speak(("Friday it is.", 500))
    assert (list(bare.port.requests), last_history(bare)[-1]) == ([first, second], FRIDAY)
    assert bare.port.requests[second].instructions == "Be brief."


def idle_timeouts_after_silence(bare):
    bare.quiet(20)
    return len(bare.all("timeout_triggered"))


def test_the_idle_timeout_waits_for_every_running_tool():
    bare = calling("a", "b", idle_timeout_ms=500)
    for call_id in "ab":
        assert idle_timeouts_after_silence(bare) == 0
        bare.send("conversation.item.create", item=result(call_id))
    assert idle_timeouts_after_silence(bare) == 1


def test_a_call_that_is_never_answered_holds_the_idle_timeout_for_a_minute():
    bare = calling("a", idle_timeout_ms=500)
    for bare.context.now_s, timeouts in ((59, 0), (61, 1)):
        assert idle_timeouts_after_silence(bare) == timeouts


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("conversation.item.create", {"item": result("x")}, "item.call_id"),
        (
            "conversation.item.create",
            {"item": result("a"), "previous_item_id": "root"},
            "item.call_id",
        ),
        ("response.create", {"response": {"input": [result("a")]}}, "response.input[0].call_id"),
    ],
)
def test_a_result_that_no_model_could_be_shown_is_refused_by_its_call_id(kind, fields, param):
    bare = calling("a")
    told = len(bare.events)
    with pytest.raises(Refused, match=r"call_id '[ax]'") as refusal:
        bare.send(kind, **fields)
    assert (refusal.value.code, refusal.value.param) == ("invalid_tool_call_id", param)
    assert len(bare.events) == told
