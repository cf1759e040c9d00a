"""What a caller and an operator see when a chat or speech server misbehaves."""

import logging

import pytest

from tests.support.backends import Backend, Call, Reply, Speech
from tests.support.sim_server import simulating

KEY = "hunter2-operator"
PAY = {"type": "function", "name": "pay"}
HALF = '{"amount": 10'
CALL_DONE = "response.function_call_arguments.done"


@pytest.fixture
def backend():
    with Backend(api_key=KEY) as backend:
        yield backend


@pytest.fixture
async def caller(backend):
    flags = "--llm-url", backend.url, "--tts-url", backend.url, "--tts-voice", "ryan"
    flags += "--llm-api-key", KEY, "--tts-api-key", KEY, "--llm-extra-body", '{"top_k": 1}'
    async with simulating(*flags) as server, server.connect() as caller:
        await caller.update(tools=[PAY])
        await caller.type("My password is swordfish")
        yield caller


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def call_chunk(arguments, **attached):
    call = {"index": 0, "id": "a", "function": {"name": "pay", "arguments": arguments}}
    return chunk(tool_calls=[call | attached])


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (Reply(calls=[Call("pay", HALF)], finish_reason="abort"), "failed"),
        (Reply(calls=[Call("pay", "{}")], finish_reason="error"), "failed"),
        (Reply("Well, I", finish_reason="content_filter"), "failed"),
        (Reply("Well, I", finish_reason="never_heard_of"), "failed"),
        (Reply(events=[call_chunk(HALF), {"error": "It died"}, "[DONE]"]), "failed"),
        (Reply(events=[chunk(content="I"), {"object": "error"}, "[DONE]"]), "failed"),
        (Reply(events=[call_chunk(HALF), "[DONE]"]), "failed"),
        (Reply(calls=[Call("pay", HALF)], finish_reason="tool_calls"), "failed"),
        (Reply(calls=[Call("", "{}")]), "failed"),
        (Reply(calls=[Call("pay", HALF)], finish_reason="length"), "incomplete"),
        (Reply(calls=[Call("pay", HALF), Call("pay", HALF)], finish_reason="length"), "incomplete"),
    ],
)
async def test_only_a_true_finish_completes_or_releases_a_call(backend, caller, reply, status):
    backend.default_reply = reply
    response = await caller.respond()
    assert response["status"] == status
    assert not caller.all(CALL_DONE)
    assert all(item["status"] == "incomplete" for item in response["output"])


async def test_a_voice_that_gives_no_audio_fails_the_reply(backend, caller):
    backend.default_speech = Speech(chunks=[])
    assert (await caller.respond())["status_details"]["error"]["code"] == "tts_error"
    assert not caller.all("response.output_audio_transcript.delta")


QUOTE = f"Quota spent for {KEY} (sk-proj-abcdefgh, hun****tor) in 'My password is swordfish'"


@pytest.mark.parametrize(
    ("reply", "speech"),
    [
        (Reply(QUOTE, status=429), Speech()),
        (Reply(QUOTE, status=500), Speech()),
        (Reply(QUOTE, status=401), Speech()),
        (Reply(events=[chunk(content="I"), {"error": {"message": QUOTE}}]), Speech()),
        (Reply("My password is swordfish"), Speech(status=500, error=QUOTE)),
    ],
)
async def test_a_back_ends_words_go_to_the_debug_log_alone_and_without_secrets(
    backend, caller, caplog, reply, speech
):
    caplog.set_level(logging.DEBUG, "antiphon_engine.remote")
    backend.default_reply, backend.default_speech = reply, speech
    error = (await caller.respond())["status_details"]["error"]
    assert error["code"] in ("llm_error", "tts_error")
    assert "Quota" not in str(caller.events)
    assert "Quota spent for [hidden] ([hidden], [hidden]) in '[hidden]'" in caplog.text
    assert KEY not in caplog.text
    assert not [r for r in caplog.records if r.levelno > logging.DEBUG and "Quota" in r.message]


async def test_a_part_of_a_reply_that_a_voice_quotes_is_not_logged(backend, caller, caplog):
    backend.default_reply = Reply("Your diabetes test came back positive.")
    refusal = Speech(status=400, error="Cannot say 'Your diabetes test came back p...'")
    await caller.send(
        "session.update", session={"type": "realtime", "audio": {"output": {"voice": "marin"}}}
    )
    backend.speeches += [refusal, Speech(), refusal]
    assert (await caller.respond())["status"] == "completed"
    assert (await caller.respond())["status"] == "failed"
    assert "refused the voice" in caplog.text and "answered 400" in caplog.text
    assert "diabetes" not in caplog.text


@pytest.mark.parametrize("count", [1e30, 2**64 - 1, -5, "many", None])
async def test_a_count_that_cannot_be_true_is_passed_over(backend, caller, count):
    usage = {"usage": {"prompt_tokens": count, "completion_tokens": count}}
    backend.replies.append(Reply(events=[chunk("stop", content="Hi."), usage, "[DONE]"]))
    response = await caller.respond()
    assert (response["status"], response["usage"]["total_tokens"]) == ("completed", 1)
    await caller.sync()
    assert len(caller.all("response.done")) == 1


async def test_what_a_server_attaches_to_a_call_goes_back_with_it(backend, caller):
    signed = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
    backend.replies.append(Reply(events=[call_chunk("{}", **signed), "[DONE]"]))
    await caller.respond()
    result = {"type": "function_call_output", "call_id": "a", "output": "paid"}
    await caller.send("conversation.item.create", item=result)
    await caller.respond()
    [call] = backend.chat_requests[1]["messages"][-2]["tool_calls"]
    assert signed.items() <= call.items()
    assert "c2lnbmVk" not in str(caller.events)


async def test_the_operators_and_the_callers_options_reach_the_back_ends(backend, caller):
    response = await caller.respond(reasoning={"effort": "low"})
    assert {"top_k": 1, "reasoning_effort": "low"}.items() <= backend.chat_requests[0].items()
    assert response["audio"]["output"]["voice"] == backend.speech_requests[0]["voice"] == "ryan"
