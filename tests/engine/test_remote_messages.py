import itertools
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon_engine.contract.engine import FunctionCall, FunctionResult, Message, ReplyRequest
from antiphon_engine.text.messages import NO_RESULT, OPENING, chat_messages


def shape(*history, instructions="", native_tools=True):
    request = ReplyRequest(instructions, history)
    messages = chat_messages(request, native_tools=native_tools)
    return [(message["role"], message["content"]) for message in messages]


def test_a_plain_conversation_is_unchanged():
    history = Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Bye")
    assert shape(*history, instructions="Be brief") == [
        ("system", "Be brief"),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Bye"),
    ]


def test_turns_around_a_reply_that_was_never_heard_are_joined():
    history = Message("user", "One"), Message("assistant", ""), Message("user", "Two")
    assert shape(*history) == [("user", "One\nTwo")]


def test_a_greeting_can_be_asked_for_before_anyone_has_spoken():
    assert shape(instructions="Greet") == [("system", "Greet"), ("user", OPENING)]


def test_a_late_result_is_moved_to_its_call():
    history = (
        Message("user", "Weather?"),
        FunctionCall("a", "weather", "{}"),
        FunctionCall("b", "time", "{}"),
        Message("user", "Hello?"),
        FunctionResult("a", "sunny"),
    )
    assert shape(*history)[2:] == [("tool", "sunny"), ("tool", NO_RESULT), ("user", "Hello?")]


def test_a_result_that_comes_after_the_model_has_spoken_is_pointed_out():
    call, result = FunctionCall("a", "book", "{}"), FunctionResult("a", "Booked")
    history = Message("user", "Monday"), call, Message("assistant", "One moment."), result
    assert shape(*history)[2:] == [
        ("tool", "Booked"),
        ("assistant", "One moment."),
        ("user", "(The result of book, above, has only now come. Go on from it.)"),
    ]


def test_a_model_without_tools_is_told_results_as_text():
    history = (
        Message("user", "Weather?"),
        FunctionCall("a", "sky", "{}"),
        FunctionResult("a", "sun"),
    )
    assert shape(*history, native_tools=False) == [("user", "Weather?\n(Result of sky: sun)")]


ids = st.sampled_from("abc")
entries = st.one_of(
    st.builds(
        Message, st.sampled_from(["system", "user", "assistant"]), st.sampled_from(["", " ", "Hi"])
    ),
    st.builds(FunctionCall, ids, st.just("tool"), st.sampled_from(["", '{"a": 1}', '{"a', "[]"])),
    st.builds(FunctionResult, ids, st.just("done")),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(entries, max_size=8), st.sampled_from(["", "Rules"]), st.booleans())
def test_any_history_has_a_shape_that_strict_templates_accept(history, instructions, native_tools):
    messages = chat_messages(ReplyRequest(instructions, tuple(history)), native_tools=native_tools)
    roles = [message["role"] for message in messages]
    assert "system" not in roles[1:]
    assert next(role for role in roles if role != "system") == "user"
    assert roles[-1] in ("user", "tool")
    assert all(a != b or a == "tool" for a, b in itertools.pairwise(roles))
    owed = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == owed.pop(0)
            continue
        calls = message.get("tool_calls", [])
        assert not owed
        assert message["content"] or calls
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
        owed = [call["id"] for call in calls]
    assert not owed
