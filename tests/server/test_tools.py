"""Function calling through `--llm-url`."""

import pytest

from tests.support.backends import Backend, Call, Reply
from tests.support.server import serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "description": "By city.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
PARIS = '{"city": "Paris"}'


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


@pytest.fixture
async def caller(backend):
    async with serving("--llm-url", backend.url) as server, server.connect() as caller:
        await caller.update(tools=[WEATHER, CLOCK])
        await caller.type("What is it like in Paris?")
        yield caller


async def give_result(caller, call_id, output):
    item = {"type": "function_call_output", "call_id": call_id, "output": output}
    await caller.send("conversation.item.create", item=item)


async def test_arguments_stream_and_the_result_is_fed_back(backend, caller):
    backend.replies += [Reply(calls=[Call("weather", PARIS, "call_a")]), Reply("It is warm.")]
    start = len(caller.events)
    [call] = (await caller.respond())["output"]
    assert [event["type"] for event in caller.events[start:]] == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        *["response.function_call_arguments.delta"] * 3,
        "response.function_call_arguments.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    deltas = caller.all("response.function_call_arguments.delta")
    assert "".join(event["delta"] for event in deltas) == call["arguments"] == PARIS
    assert (call["name"], call["call_id"], call["status"]) == ("weather", "call_a", "completed")
    # Clients run a tool whenever they see it completed.
    assert caller.all("response.output_item.added")[0]["item"]["status"] == "in_progress"
    offered = backend.chat_requests[0]["tools"][0]["function"]
    assert offered == {"name": "weather", "description": "By city.", "parameters": CITY}

    await give_result(caller, "call_a", "21 degrees")
    answer = await caller.respond()
    assert answer["output"][0]["content"][0]["transcript"] == "It is warm."
    *_, asked, answered = backend.chat_requests[1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "weather", "arguments": PARIS}
    assert answered == {"role": "tool", "tool_call_id": "call_a", "content": "21 degrees"}


async def test_words_then_two_calls_whose_results_come_in_any_order(backend, caller):
    calls = [Call("weather", PARIS, "call_a"), Call("clock", "", "call_b")]
    backend.replies.append(Reply("One moment.", calls))
    response = await caller.respond()
    said, *called = response["output"]
    assert said["content"][0]["transcript"].strip() == "One moment."
    assert caller.reply_audio(response["id"])
    assert [call["arguments"] for call in called] == [PARIS, "{}"]
    assert [event["output_index"] for event in caller.all("response.output_item.done")] == [0, 1, 2]

    await give_result(caller, "call_b", "noon")
    await give_result(caller, "call_a", "warm")
    await caller.respond()
    results = [(m["tool_call_id"], m["content"]) for m in backend.chat_requests[1]["messages"][-2:]]
    assert results == [("call_a", "warm"), ("call_b", "noon")]


async def test_a_chat_server_that_uses_an_id_again_does_not_change_an_earlier_result(
    backend, caller
):
    for name, output in (("weather", "Warm"), ("clock", "Noon")):
        backend.replies.append(Reply(calls=[Call(name, "{}", "call_0")]))
        [call] = (await caller.respond())["output"]
        await give_result(caller, call["call_id"], output)
    await caller.respond()
    messages = backend.chat_requests[-1]["messages"]
    assert [m["content"] for m in messages if m["role"] == "tool"] == ["Warm", "Noon"]


async def test_two_results_that_each_ask_for_a_response_both_reach_the_model(backend, caller):
    calls = [Call("weather", PARIS, "call_a"), Call("clock", "", "call_b")]
    backend.replies.append(Reply(calls=calls))
    await caller.respond()
    backend.default_reply = lambda request: Reply(
        " and ".join(m["content"] for m in request["messages"] if m["role"] == "tool")
    )
    for call_id, output in (("call_a", "Warm"), ("call_b", "noon.")):
        await give_result(caller, call_id, output)
        await caller.send("response.create")
    await caller.until("response.done")
    [said] = (await caller.until("response.done"))["response"]["output"]
    assert said["content"][0]["transcript"] == "Warm and noon."


async def test_tool_choice_reaches_the_model_from_the_session_or_the_response(backend, caller):
    await caller.respond()
    await caller.update(tool_choice="required", parallel_tool_calls=False)
    await caller.respond(tool_choice={"type": "function", "name": "clock"})
    await caller.respond(tool_choice="none")
    await caller.respond()
    await caller.respond(tools=[])
    named = {"type": "function", "function": {"name": "clock"}}
    choices = [request.get("tool_choice") for request in backend.chat_requests]
    assert choices == ["auto", named, "none", "required", None]
    assert backend.chat_requests[3]["parallel_tool_calls"] is False


async def test_a_call_that_is_cut_off_is_never_offered_for_running(backend, caller):
    backend.replies.append(Reply(calls=[Call("weather", PARIS)]))
    [call] = (await caller.respond(max_output_tokens=2))["output"]
    assert call["status"] == "incomplete"
    assert not caller.all("response.function_call_arguments.done")
    assert (await caller.respond())["status"] == "completed"
    assert not any("tool_calls" in message for message in backend.chat_requests[1]["messages"])
