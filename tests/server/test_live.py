"""The Live protocol, on virtual time where no socket is needed."""

import asyncio
import json
from itertools import pairwise

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from antiphon_server.session.errors import Refused
from tests.support.live import dial, start_live
from tests.support.polling import until
from tests.support.server import DEADLINE_S, server_process
from tests.support.sim_server import sim_flags, simulating
from tests.support.sim_speech import words
from tests.support.virtual_time import in_memory, now_s, on_virtual_time

WORD_MS = 200
WEATHER = {"type": "function", "name": "weather", "description": None, "strict": True}


def backend(**fields):
    return {"type": "responses", "responses": {"model": "any", "tools": [WEATHER], **fields}}


async def tell(caller, content, channel="commentary", delegation_id=None):
    await caller.send(f"session.{channel}.append", content=content, delegation_id=delegation_id)
    return await caller.until(f"session.{channel}.appended")


async def prompt_of(caller):
    """What the model is given now, as it recites it."""
    told = len(caller.text("output"))
    await tell(caller, "sim:history END")
    await caller.hear("END")
    return caller.text("output")[told:]


async def backend_response(caller):
    while (event := await caller.until("response.event"))["event"]["type"] != "response.completed":
        pass
    return event["delegation_id"], event["event"]["response"]


@pytest.mark.parametrize(
    ("encoding", "rate_hz"), [("audio/pcm", 24_000), ("audio/pcm", 16_000), ("audio/pcmu", 8000)]
)
@on_virtual_time
async def test_audio_never_pauses_and_each_word_is_timed_where_it_was_played(encoding, rate_hz):
    async with in_memory() as service:
        caller = await start_live(service, audio={"format": {"type": encoding, "rate": rate_hz}})
        await caller.say("", then_silence_s=2)
        await caller.say(words(3))
        await caller.hear(f"You said: {words(3)}")
        await caller.listen(1)
        await caller.send("session.close", event_id="bye")
        closed = await caller.until("session.closed")
        assert (closed["reason"], closed["client_event_id"]) == ("close_requested", "bye")
        frames = len(caller.all("session.output_audio.delta"))
        assert closed["usage"]["seconds"] == frames / 50 == pytest.approx(now_s(), abs=0.05)
        assert (await caller.closed).code == 1000

    assert caller.text("input") == words(3)
    heard = caller.all("session.input_transcript.delta")
    assert heard[0]["start_ms"] == pytest.approx(2000, abs=400)
    assert heard[-1]["end_ms"] >= 3200
    said, loud = caller.all("session.output_transcript.delta"), caller.loud_frames()
    assert [event["delta"].strip() for event in said] == f"You said: {words(3)}.".split()
    assert all(first["end_ms"] == second["start_ms"] for first, second in pairwise(said))
    assert said[0]["start_ms"] == pytest.approx(loud[0], abs=20)
    assert said[-1]["end_ms"] == pytest.approx(loud[0] + 5 * WORD_MS, abs=40)


@on_virtual_time
async def test_speech_stops_the_voice_and_the_model_remembers_only_what_was_played():
    async with in_memory() as service:
        caller = await start_live(service)
        await tell(caller, "sim:words=100")
        await caller.listen(4.1)
        await caller.say(words(5), then_silence_s=0)
        await caller.listen(2)
        played = caller.text("output")
        assert caller.loud_frames()[-1] == pytest.approx(4100, abs=60)
        assert len(played.split()) == pytest.approx(4100 / WORD_MS, abs=2)
        await caller.say("")
        await caller.hear(f"{played} You said: {words(5)}")
        assert f"assistant: {played} | user: {words(5)} |" in await prompt_of(caller)


@on_virtual_time
async def test_a_slow_reader_is_remembered_as_far_as_it_was_sent_and_a_dead_one_is_dropped():
    async with in_memory(unread_s=30) as service:
        caller = await start_live(service, room=1)
        await tell(caller, "sim:words=100")
        await asyncio.sleep(15)
        await caller.say(words(5))
        await caller.hear(f"You said: {words(5)}")
        played = caller.text("output").partition(" You said")[0]
        assert 0 < len(played.split()) < 30
        assert f"assistant: {played} | user" in await prompt_of(caller)
        assert (await caller.closed).code == 1008
        await service.drain()
        assert service.open_sessions == 0


@on_virtual_time
async def test_muted_speech_is_not_heard_and_the_clock_goes_on():
    async with in_memory() as service:
        caller = await start_live(service)
        await caller.send("session.input_audio.mute", event_id="m")
        assert (await caller.until("session.input_audio.muted"))["client_event_id"] == "m"
        await caller.say(words(5), then_silence_s=1)
        await caller.send("session.input_audio.unmute")
        await caller.until("session.input_audio.unmuted")
        await caller.say(words(2, start=9))
        await caller.hear(f"You said: {words(2, start=9)}")
    assert caller.text("input") == words(2, start=9)
    first = caller.all("session.input_transcript.delta")[0]
    assert first["start_ms"] == pytest.approx(3000, abs=400)


@on_virtual_time
async def test_history_instructions_and_thoughts_reach_the_model_and_are_not_spoken():
    history = [{"role": "assistant", "content": [{"type": "output_text", "text": "Earlier."}]}]
    async with in_memory() as service:
        caller = await start_live(
            service, instructions="One.", input=history, delegation=backend(instructions="Two.")
        )
        await tell(caller, "Three.", "instructions")
        await tell(caller, "Four.", "thinking")
        update = {"delegation": {"type": "responses", "responses": {"tool_choice": "none"}}}
        await caller.send("session.update", session=update)
        merged = (await caller.until("session.updated"))["session"]["delegation"]["responses"]
        assert (merged["tools"][0]["name"], merged["tool_choice"]) == ("weather", "none")
        await caller.listen(2)
        assert not caller.loud_frames()
        prompt = " ".join((await prompt_of(caller)).split())
    assert "One. Two. Three. | assistant: Earlier. | system: Four. |" in prompt


@on_virtual_time
async def test_commentary_waits_for_the_reply_under_way_and_for_the_caller():
    async with in_memory() as service:
        caller = await start_live(service)
        await tell(caller, "sim:words=40")
        await caller.listen(1)
        await tell(caller, "Second.")
        await caller.hear("Second.")
        assert len(caller.text("output").partition(" You said")[0].split()) == 40

        await caller.say(words(5), then_silence_s=0)
        await tell(caller, "Third.")
        await caller.listen(1)
        loud = caller.loud_frames()
        for start in (5, 10, 15):
            await caller.say(words(5, start), then_silence_s=0)
            await caller.listen(1.5)
        assert caller.loud_frames() == loud
        await caller.say("")
        await caller.hear(f"You said: {words(20)}")


@on_virtual_time
async def test_commentary_does_not_wait_for_a_caller_whose_audio_stopped_in_mid_turn():
    async with in_memory() as service:
        caller = await start_live(service)
        await caller.say(words(5), then_silence_s=0)
        await tell(caller, "Hello?")
        await caller.hear("Hello?")
    assert 2000 <= caller.loud_frames()[0] < 3500


@pytest.mark.parametrize("simulator", [{}, {"duplex": True}])
@pytest.mark.parametrize("silence_s", [0, 1])
@on_virtual_time
async def test_the_last_words_come_before_the_close(simulator, silence_s):
    async with in_memory(simulator) as service:
        caller = await start_live(service)
        await caller.say(words(5), then_silence_s=silence_s)
        await caller.send("session.close")
        await caller.until("session.closed")
    assert caller.text("input") == words(5)


@on_virtual_time
async def test_last_words_that_cannot_be_transcribed_are_reported_before_the_close():
    async with in_memory({"fault": "stall", "deadline_s": 3}) as service:
        caller = await start_live(service)
        await caller.say(words(5), then_silence_s=0)
        await caller.send("session.close")
        assert (await caller.until("error"))["error"]["type"] == "server_error"
        await caller.until("session.closed")


@on_virtual_time
async def test_a_tool_call_is_delegated_and_its_result_is_spoken():
    async with in_memory() as service:
        caller = await start_live(service, delegation=backend())
        await tell(caller, "sim:call")
        delegation = (await caller.until("session.delegation.created"))["delegation"]
        delegation_id, response = await backend_response(caller)
        assert (delegation_id, response["id"]) == (delegation["id"], delegation["response_id"])
        [call] = response["output"]
        assert call["name"] == "weather"
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Warm."}
        await caller.send("response.item.create", item=result)
        await caller.send("response.create")
        delegation_id, response = await backend_response(caller)
        assert (delegation_id, response["output"]) == (delegation["id"], [])
        await caller.hear("The tool said: Warm.")
        await caller.send("response.item.create", item=result)
        assert (await caller.until("error"))["error"]["code"] == "function_call_not_found"


@on_virtual_time
async def test_work_delegated_to_the_client_is_answered_with_commentary():
    async with in_memory() as service:
        caller = await start_live(service, delegation={"type": "client"})
        await tell(caller, "sim:call")
        delegation = (await caller.until("session.delegation.created"))["delegation"]
        assert delegation["target"] == "client"
        await tell(caller, "Booked.", delegation_id=delegation["id"])
        await caller.hear("Booked.")


@on_virtual_time
async def test_a_duplex_model_takes_its_own_turns():
    async with in_memory({"duplex": True}) as service:
        caller = await start_live(service, input=[{"role": "user", "content": "Hello."}])
        assert (await caller.until("info"))["code"] == "unsupported_by_model"
        # Long enough for turn detection, and not for a whole silent unit of the model's.
        await caller.say(words(5), then_silence_s=0.9)
        await caller.listen(10)
        assert not caller.loud_frames()
        await caller.say("", then_silence_s=0.3)
        await caller.hear(f"You said: {words(5)}")
        assert caller.text("input") == words(5)
        await caller.send("session.commentary.append", content="Hello.", delegation_id=None)
        assert (await caller.until("error"))["error"]["code"] == "unsupported_by_model"


@on_virtual_time
async def test_draining_plays_the_reply_to_its_end_and_idleness_expires():
    async with in_memory(idle_s=5) as service:
        idle = await start_live(service)
        assert (await idle.until("error"))["error"]["code"] == "session_expired"
        assert (await idle.until("session.closed"))["reason"] == "expired"

        caller = await start_live(service)
        await tell(caller, "sim:words=25")
        await caller.listen(0.2)
        await service.drain()
        await caller.until("session.closed")
        assert len(caller.text("output").split()) == 25
        assert (await caller.closed).code == 1012


@on_virtual_time
async def test_a_bad_event_or_a_failed_reply_is_named_and_the_call_goes_on():
    async with in_memory() as service:
        caller = await start_live(service)
        other_owner = {"session": {"delegation": backend()}}
        for kind, fields, code, named in [
            ("decision.create", {}, "unsupported_event", "decision.create"),
            ("session.output_audio.fixture.play", {}, "unsupported_event", "fixtures"),
            ("transport.dtmf.send", {"event": "1"}, "unsupported_event", "SIP call"),
            ("session.start", {}, "unsupported_event", "already"),
            ("response.create", {}, "unsupported_event", "Responses delegation"),
            ([], {}, "unsupported_event", "[]"),
            ("session.update", {"session": {"instructions": "x"}}, "immutable_parameter", "instr"),
            ("session.update", other_owner, "immutable_parameter", "session.delegation.type"),
            ("session.input_audio.append", {"audio": "!"}, "invalid_value", "base64"),
            ("session.thinking.append", {}, "missing_required_parameter", "content"),
        ]:
            await caller.send(kind, event_id="mine", **fields)
            error = (await caller.until("error"))["error"]
            assert (error["code"], error["client_event_id"]) == (code, "mine")
            assert named in error["message"]
        await tell(caller, "sim:fail")
        assert (await caller.until("error"))["error"]["type"] == "server_error"
        await caller.say(words(5))
        await caller.hear(f"You said: {words(5)}")


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"store": True}, "session.store"),
        ({"triggers": [{}]}, "session.triggers"),
        ({"delegation": {"type": "decisions"}}, "'decisions' is not supported"),
        ({"delegation": backend(tools=[{"type": "web_search"}])}, "'web_search' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
    ],
)
@on_virtual_time
async def test_what_is_not_served_is_refused_by_name_before_a_session_opens(session, named):
    async with in_memory() as service:
        with pytest.raises(Refused, match=named):
            await start_live(service, **session)
        assert service.open_sessions == 0


async def test_keys_secrets_limits_and_metrics_apply():
    key = "a-key-of-some-length"
    async with simulating("--api-key", key, "--max-sessions", "1") as server:
        read = server.service.metrics.registry.get_sample_value

        async def is_empty():
            return read("antiphon_sessions") == 0

        with pytest.raises(InvalidStatus, match="401"):
            async with dial(server, "wrong"):
                pass
        async with httpx.AsyncClient(base_url=server.url, trust_env=False) as http:
            http.headers["Authorization"] = f"Bearer {key}"
            session = {"audio": {"output": {"voice": "cedar"}}}
            secret = await http.post("/v1/realtime/client_secrets", json={"session": session})
            webrtc = await http.post("/v1/live/sessions", json={})
            assert webrtc.json()["error"]["code"] == "unsupported_endpoint"
        async with dial(server, secret.json()["value"]) as first:
            started = await first.until("session.started")
            assert started["session"]["audio"]["output"] == {"voice": "cedar"}
            async with dial(server, key) as second:
                assert (await second.next())["error"]["code"] == "server_full"
            assert read("antiphon_key_sessions", {"key": "default"}) == 1
        await until(is_empty, DEADLINE_S)
        assert read("antiphon_refusals_total", {"reason": "server_full"}) == 1


async def test_another_sites_page_and_the_sideband_are_turned_away():
    async with simulating() as server:
        with pytest.raises(InvalidStatus, match="403"):
            async with dial(server, origin="https://elsewhere.example"):
                pass
        with pytest.raises(InvalidStatus) as denied:
            async with dial(server, path="/v1/live/sessions/sess_1/attach"):
                pass
        assert "sideband" in json.loads(denied.value.response.body)["error"]["message"]


@pytest.mark.long
async def test_it_works_with_workers():
    with server_process("--engine", "sim", "--workers", "2", *sim_flags()) as server:
        async with dial(server) as first, dial(server) as second:
            for caller in (first, second):
                await caller.say(words(2))
                await caller.hear(f"You said: {words(2)}")
