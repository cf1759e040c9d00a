"""The stock clients, unmodified, against a live server that listens with the real Whisper."""

import asyncio
import json
import re

import pytest

from tests.peers.clients.rig import DEADLINE_S, KEY, calling, start_example
from tests.support import backends
from tests.support.backends import Backend, Reply
from tests.support.paths import FIXTURES
from tests.support.server import fixture, server_process

BYTES_PER_S = 48_000
STORY = " ".join(f"Dragon number {n} flew away." for n in range(80))
WORD_MS = 1000 * backends.Speech().seconds_per_word


def scripted(request):
    last = request["messages"][-1]
    said = last["content"].lower()
    if last["role"] == "tool":
        return Reply("It is warm there.")
    if "weather" in said:
        return Reply(calls=[backends.Call("get_weather", '{"city": "Paris"}')])
    if "story" in said:
        return Reply(STORY, endless=True, delay_s=0.05)
    if "stop" in said:
        return Reply(STORY)
    return Reply("Paris is the capital." if "capital" in said else "Hello there.")


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        backend.default_reply = scripted
        yield backend


@pytest.fixture(scope="module")
def server(backend):
    urls = ("--llm-url", backend.url, "--tts-url", backend.url)
    with server_process("--engine", "local", "--api-key", KEY, *urls) as server:
        yield server
    assert "Traceback" not in "".join(server.log)


def plain(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def endings(call):
    responses = [event["response"] for event in call.events("response.done")]
    return [(r["status_details"] or {}).get("reason", r["status"]) for r in responses]


async def hear_a_story(call):
    """Wait for two seconds of the reply that is about to start."""
    count = len(call.events("response.created"))
    await call.until(lambda: len(call.events("response.created")) > count)
    played = len(call.played)
    await call.until(lambda: len(call.played) > played + 2 * BYTES_PER_S)


@pytest.mark.parametrize(
    ("example", "greets"),
    [
        ("openai_sdk.py", False),
        ("openai_agents.py", False),
        ("agents_realtime.mjs", False),
        ("livekit_agent.py", True),
        ("pipecat_agent.py", True),
    ],
)
async def test_a_reply_two_barge_ins_and_a_tool_call(server, backend, tmp_path, example, greets):
    async with calling(example, server, tmp_path) as call:
        if greets:
            await call.until(lambda: "Hello there." in call.logged("agent"))
        call.say("capital.wav")
        await call.until(lambda: "Paris is the capital." in call.logged("agent"))
        await call.until(lambda: len(call.played) >= (0.9 + 0.5 * greets) * BYTES_PER_S)
        assert backends.tone(0.5).tobytes() in call.played

        # The first story is interrupted while it is being made, the second after it is all sent.
        call.say("story.wav")
        await hear_a_story(call)
        call.say("interrupt.wav")
        await hear_a_story(call)
        await call.until(lambda: len(endings(call)) == greets + 3)
        call.say("weather.wav")
        await call.until(lambda: "It is warm there." in call.logged("agent"))

    assert endings(call)[greets:] == ["completed", "turn_detected", *["completed"] * 3]
    assert [plain(text) for text in call.logged("you")] == [
        "what is the capital of france",
        "please tell me a long story about a dragon",
        "wait stop talking for a moment",
        "what is the weather in paris today",
    ]
    assert call.logged("tool") == ["Paris"]

    request = backend.chat_requests[-1]
    *earlier, asked, answered = request["messages"]
    assert "Be brief." in earlier[0]["content"]
    assert [tool["function"]["name"] for tool in request["tools"]] == ["get_weather"]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {"city": "Paris"}
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert "21 degrees in Paris" in answered["content"]
    # The model remembers each story as far as the client said that it had played.
    ends_ms = {e["item_id"]: e["audio_end_ms"] for e in call.events("conversation.item.truncate")}
    told = [e["response"]["output"][0]["id"] for e in call.events("response.done")[greets + 1 : -2]]
    stories = [m["content"] for m in earlier if m["content"].startswith("Dragon")]
    for item_id, heard in zip(told, stories, strict=True):
        assert STORY.startswith(heard)
        assert len(heard.split()) == pytest.approx(ends_ms[item_id] / WORD_MS, abs=2)


@pytest.mark.parametrize(
    ("example", "greets"),
    [("openai_agents.py", False), ("livekit_agent.py", True), ("pipecat_agent.py", True)],
)
async def test_a_tools_result_in_mid_turn_waits_for_the_caller(
    server, backend, tmp_path, example, greets
):
    async with calling(example, server, tmp_path) as call:
        await call.until(lambda: len(endings(call)) == greets)
        async with call.slow_tools():
            call.say("weather.wav")
            await call.until(lambda: call.logged("tool"))
            call.say("capital.wav")
            await call.until(lambda: len(call.events("input_audio_buffer.speech_started")) == 2)
        await call.until(lambda: "Paris is the capital." in call.logged("agent"))
    assert "It is warm there." not in call.logged("agent")
    assert "tool" in [message["role"] for message in backend.chat_requests[-1]["messages"]]
    assert len(endings(call)) == len(call.events("response.created"))


@pytest.mark.parametrize(
    ("example", "env", "commits_itself"),
    [
        ("livekit_stt.py", {}, False),
        ("livekit_stt.py", {"MODEL": "gpt-realtime-whisper"}, True),
        ("pipecat_stt.py", {}, True),
    ],
)
async def test_live_transcription(server, tmp_path, example, env, commits_itself):
    def heard():
        return plain(" ".join(call.logged("you")))

    async with calling(example, server, tmp_path, **env) as call:
        call.say("capital.wav")
        await call.until(lambda: "france" in heard())
        call.say("five_words.wav")
        await call.until(lambda: "window" in heard())
    assert heard() == "what is the capital of france please open the kitchen window"
    assert bool(call.events("input_audio_buffer.commit")) == commits_itself


async def output_of(example, server, folder, stdin):
    process = await start_example(example, f"127.0.0.1:{server.port}", folder)
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(stdin), DEADLINE_S)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, stderr.decode()
    return stdout.decode()


async def test_upload(server, tmp_path):
    wav = (FIXTURES / "capital.wav").read_bytes()
    number, times, text = (await output_of("openai_upload.py", server, tmp_path, wav)).split(
        "\n", 2
    )
    assert (number, times[:8]) == ("1", "00:00:00")
    assert plain(text) == "what is the capital of france"


async def test_vllm_dialect(server, tmp_path):
    pcm = fixture("five_words.wav", 16_000).tobytes()
    text = await output_of("vllm_dialect.py", server, tmp_path, pcm)
    assert plain(text) == "please open the kitchen window"
