"""The stock clients, unmodified, on Live, with the simulator as the ears and the voice."""

import numpy as np
import pytest

from tests.peers.clients.rig import KEY, calling
from tests.peers.clients.test_clients import BYTES_PER_S, STORY, plain
from tests.support.backends import Backend, Call, Reply
from tests.support.live import transcript
from tests.support.server import server_process
from tests.support.sim_server import sim_flags
from tests.support.sim_speech import words

ASK_CAPITAL, ASK_STORY, ASK_WEATHER = words(4), words(4, start=10), words(5, start=20)
REPLIES = {
    ASK_CAPITAL: Reply("Paris is the capital."),
    ASK_STORY: Reply(STORY, endless=True),
    ASK_WEATHER: Reply(calls=[Call("get_weather", '{"city": "Paris"}')]),
}


def scripted(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return Reply("It is warm there.")
    return REPLIES.get(last["content"], Reply("Hello there."))


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        backend.default_reply = scripted
        yield backend


@pytest.fixture(scope="module")
def server(backend):
    flags = ("--api-key", KEY, "--llm-url", backend.url, *sim_flags())
    with server_process("--engine", "sim", *flags) as server:
        yield server
    assert "Traceback" not in "".join(server.log)


async def hear(call, text):
    """Clients cut messages where the words pause, which a busy machine can make them do."""
    await call.until(lambda: plain(text) in plain(" ".join(call.logged("agent"))))


def sounding_s(call):
    played = np.frombuffer(call.played[: len(call.played) // 2 * 2], np.int16)
    return 2 * np.count_nonzero(played) / BYTES_PER_S


async def test_the_sdk_gets_a_spoken_reply(server, tmp_path):
    async with calling("openai_live.py", server, tmp_path) as call:
        call.say_words(ASK_CAPITAL)
        await hear(call, "Paris is the capital.")
        await call.until(lambda: sounding_s(call) > 0.6)
    assert plain(" ".join(call.logged("you"))) == ASK_CAPITAL
    assert call.events("session.closed")[0]["reason"] == "close_requested"


@pytest.mark.parametrize("example", ["livekit_agent.py", "pipecat_agent.py"])
async def test_a_reply_a_barge_in_and_a_tool_call(server, backend, tmp_path, example):
    async with calling(example, server, tmp_path, LIVE="1") as call:
        await hear(call, "Hello there.")
        call.say_words(ASK_STORY)
        await call.until(lambda: "number 1" in transcript(call.received, "output"))
        await call.until(lambda: sounding_s(call) > 2)
        call.say_words(ASK_WEATHER)
        await hear(call, "It is warm there.")

    assert plain(" ".join(call.logged("you"))) == f"{ASK_STORY} {ASK_WEATHER}"
    assert call.logged("tool") == ["Paris"]
    *earlier, asked, answered = backend.chat_requests[-1]["messages"]
    assert "Be brief." in earlier[0]["content"]
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert "21 degrees in Paris" in answered["content"]
    # The story has no end, and both sides have it as far as it was played.
    [remembered] = [m["content"] for m in earlier if m["content"].startswith("Dragon")]
    told = transcript(call.received, "output").removeprefix("Hello there. ")
    assert told == f"{remembered} It is warm there."
