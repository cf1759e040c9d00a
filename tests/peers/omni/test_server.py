"""The server on the MiniCPM-o engine, as OpenAI's clients see it."""

import asyncio
import base64
import hashlib

import numpy as np
import pytest
from openai import AsyncOpenAI

from antiphon_engine.audio.pcm import join
from antiphon_engine.minicpm.units import MAX_WAITING_UNITS
from tests.peers.omni.omni import DEADLINE_S, loud, script, sounds
from tests.support.images import picture
from tests.support.live import dial
from tests.support.server import COMPLETED, fixture, server_process
from tests.support.sim_server import gauge_reaches
from tests.support.sim_speech import silence, speech, words

AUDIO = "response.output_audio.delta"


def manual(server, **options):
    return server.connect(turn_detection=None, rate_hz=16_000, **options)


def utterance(text, rate_hz=24_000):
    return join([silence(0.5, rate_hz), speech(text, rate_hz), silence(1, rate_hz)])


async def test_the_openai_sdk_has_two_turns_with_no_settings_and_truncates(omni, server):
    async def until(kind):
        while True:
            events.append(event := await connection.recv())
            assert event.type != "error", event
            if event.type == kind:
                return event

    said, events = [words(4), words(4, start=20)], []
    async with (
        asyncio.timeout(DEADLINE_S),
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
        client.realtime.connect(model="gpt-realtime") as connection,
    ):
        for number, text in enumerate(said, 1):
            audio = base64.b64encode(utterance(text).tobytes()).decode()
            await connection.input_audio_buffer.append(audio=audio)
            response = (await until("response.done")).response
            (item,) = response.output
            assert response.status == "completed"
            assert item.content[0].transcript == f"{number}.1 {number}.2 "
            await connection.conversation.item.truncate(
                item_id=item.id, content_index=0, audio_end_ms=1000
            )
            await connection.conversation.item.retrieve(item_id=item.id)
            heard = (await until("conversation.item.retrieved")).item
            assert heard.content[0].transcript == f"{number}.1"
        await omni.wait_until(lambda sessions: len(sessions[0]["acks"]) >= 2)
    assert [event.transcript for event in events if event.type == COMPLETED] == said
    (session,) = await omni.wait_until(lambda sessions: sessions[0]["closed"])
    assert len({ack["item_id"] for ack in session["acks"] if ack["played_ms"] == 1000}) == 2
    assert session["units"][0]["voice_samples"] > 16_000


async def test_on_live_the_model_answers_unasked_and_tools_are_refused(omni, server):
    async with dial(server) as caller:
        await caller.until("session.started")
        await caller.say(words(5))
        await caller.hear("1.1 1.2")
        while caller.text("input") != words(5):
            await caller.until("session.input_transcript.delta")
    assert caller.loud_frames()
    delegation = {"type": "responses", "responses": {"tools": [{"name": "weather"}]}}
    async with dial(server, session={"delegation": delegation}) as caller:
        assert (await caller.next())["error"]["param"] == "session.delegation.responses.tools"


@pytest.mark.parametrize("extensions", [0, 1])
async def test_listening_is_an_event_or_an_empty_response(server, extensions):
    async with manual(server, extensions=extensions) as caller:
        await caller.update(instructions=script(reply_units=0))
        await caller.transcribe(speech(words(3)))
        await caller.send("response.create")
        event = await caller.until("response.done", "response.listen")
    if extensions:
        assert event["type"] == "response.listen" and not caller.all("response.created")
    else:
        assert (event["response"]["status"], event["response"]["output"]) == ("completed", [])


async def test_speaking_over_a_reply_stops_it_and_is_answered(omni, server):
    async with server.connect() as caller:
        await caller.update(instructions=script(reply_units=20))
        await caller.say(utterance(words(3)))
        first = (await caller.until(AUDIO))["response_id"]
        await caller.say(utterance(words(3, start=20)))
        done = (await caller.until("response.done"))["response"]
        stopped_at = len(caller.events)
        next_words = await caller.until("response.output_audio_transcript.delta")
    assert (done["id"], done["status_details"]["reason"]) == (first, "turn_detected")
    assert next_words["delta"] == "2.1 "
    assert first not in [event.get("response_id") for event in caller.events[stopped_at:]]
    assert {unit["epoch"] for unit in await omni.units()} == {0}


async def test_a_still_image_is_shown_with_each_unit_until_video_or_deletion(omni, server):
    still, frame = picture(1), picture(2, "mjpeg")
    content = [{"type": "input_image", "image_url": f"data:image/png;base64,{still}"}]
    item = {"id": "photo", "type": "message", "role": "user", "content": content}
    one_second = base64.b64encode(loud(1).tobytes()).decode()
    async with manual(server) as caller:
        await caller.send("conversation.item.create", item=item)
        await caller.say(loud(2))
        await caller.send("input_audio_buffer.append", audio=one_second, video_frames=[frame])
        await omni.wait_for_units(3)
        await caller.send("conversation.item.delete", item_id="photo")
        await caller.transcribe(loud(1))
        assert (await caller.respond())["status"] == "completed"
    shown = [[hashlib.sha256(image.encode()).hexdigest()] for image in (still, still, frame)]
    assert [unit["frames"] for unit in await omni.units()][:4] == [*shown, []]


async def test_a_recording_sent_as_an_item_does_not_wait_for_an_open_turn(omni, server):
    recording = loud(1.2, start=5000)
    content = [{"type": "input_audio", "audio": base64.b64encode(recording.tobytes()).decode()}]
    async with manual(server) as caller:
        await caller.say(loud(0.5))
        item = {"type": "message", "role": "user", "content": content}
        await caller.send("conversation.item.create", item=item)
        assert (await caller.respond())["output"]
    assert np.array_equal(sounds(await omni.units()), recording)


async def test_turns_sent_faster_than_the_model_hears_wait_in_order(omni, server):
    turns = [loud(2.5, start=1000 * number) for number in range(1, 16)]
    async with manual(server) as caller:
        await caller.update(instructions=script(reply_units=0))
        for turn in turns:
            await caller.say(turn, chunk_bytes=80_000)
            await caller.send("input_audio_buffer.commit")
        for _ in turns:
            await caller.until(COMPLETED)
        assert server.service.engine.stats().lag_s <= MAX_WAITING_UNITS
        await caller.respond()
    assert np.array_equal(sounds(await omni.units()), np.concatenate(turns))


async def test_tools_and_typed_text_are_refused_and_the_session_goes_on(server):
    async with manual(server) as caller:
        await caller.send("session.update", session={"tools": [{"name": "weather"}]})
        assert "cannot call tools" in (await caller.until("error"))["error"]["message"]
        await caller.type("Hello")
        refused = await caller.respond()
        assert "typed text" in refused["status_details"]["error"]["message"]
        await caller.transcribe(speech(words(3)))
        assert np.frombuffer(caller.reply_audio((await caller.respond())["id"]), "<i2").any()


async def test_antiphon_serve_transcribes_with_whisper_and_outlives_upstream(omni):
    """Last, because any later test has to start the peer again."""
    flags = ["--engine", "minicpm", "--omni-url", omni.url]
    with server_process(*flags, "--transcriber-model", "openai/whisper-tiny") as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.update(instructions=script(reply_units=60))
            await caller.say(fixture("capital.wav"))
            await caller.send("input_audio_buffer.commit")
            await caller.send("response.create")
            await caller.until(AUDIO)
            if not caller.all(COMPLETED):
                await caller.until(COMPLETED)
            omni.kill()
            response = (await caller.until("response.done"))["response"]
            error = (await caller.until("error"))["error"]
            await caller.socket.wait_closed()
        assert "capital of france" in caller.all(COMPLETED)[0]["transcript"].lower()
        assert (response["status"], error["code"]) == ("failed", "upstream_lost")
        assert "vLLM-Omni" in error["message"]
        await gauge_reaches(server, "antiphon_engine_healthy", 0)
        assert (await server.request("GET", "/health")).status_code == 503
        async with server.open_socket() as socket:
            assert "engine_unavailable" in await socket.recv()
