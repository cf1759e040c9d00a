"""vLLM-Omni's dialect on a raw socket. Their own client is run in tests/peers/omni."""

import base64
from contextlib import asynccontextmanager

import numpy as np
import pytest

from antiphon_engine.audio.pcm import encode, to_float
from tests.support.images import picture
from tests.support.server import COMPLETED, Caller, serving
from tests.support.sim_speech import silence, speech, words

SAID = words(3)
THEIR_SESSION = {
    "model": "openbmb/MiniCPM-o-4_5",
    "modalities": ["audio", "text"],
    "input_audio_format": "pcm16",
    "output_audio_format": "pcm16",
    "sample_rate_hz": 16000,
    "audio": {"input": {"sample_rate_hz": 16000}, "output": {"sample_rate_hz": 24000}},
    "turn_detection": None,
    "overlap_policy": "listen_only",
    "playback_commit_policy": "ack_only",
    "max_output_tokens": 1,
    "extra_body": {"auto_response": True, "force_listen_count": 0},
}


@pytest.fixture
async def server():
    async with serving("--sim-options", '{"step_ms": 0}') as server:
        yield server


@asynccontextmanager
async def duplex(server, **session):
    async with server.open_socket(duplex=1, model="m", autostart=0) as socket:
        caller = Caller(socket, check=False)
        await caller.update(**THEIR_SESSION | session)
        yield caller


async def ask(caller, audio=None):
    await caller.say(speech(SAID) if audio is None else audio)
    await caller.send("input_audio_buffer.commit", final=True)


def types(caller):
    return [event["type"] for event in caller.events]


async def test_the_session_is_created_with_the_first_update_applied(server):
    async with duplex(server, instructions="Be brief.", voice="ash") as caller:
        created, updated = caller.events
    assert (created["type"], created["server_event_seq"]) == ("session.created", 1)
    assert created["resume_token"] and created["session"] == updated["session"]
    session = created["session"]
    assert (session["instructions"], session["voice"]) == ("Be brief.", "ash")
    assert session["capabilities"]["chunk_period_ms"] == 1000


@pytest.mark.parametrize("query", [{"model": "m"}, {}])
async def test_with_no_update_audio_is_16_khz_and_a_commit_is_not_answered(server, query):
    async with server.open_socket(duplex=1, **query) as socket:
        caller = Caller(socket, check=False)
        assert await caller.transcribe(speech(SAID)) == SAID
        await caller.sync()
        assert types(caller)[:2] == ["session.created", "session.updated"]
        assert not caller.all("response.created")
        await caller.say(speech(SAID))
        await caller.send("input.commit")
        await caller.until("response.done")


async def test_a_commit_is_answered_and_an_ack_needs_no_id(server):
    async with duplex(server) as caller:
        await ask(caller)
        done = await caller.until("response.done")
        await caller.send("audio.playback_ack", played_ms=200)
        ack = (await caller.until("playback.acknowledged"))["event"]
    assert done["response"]["status"] == "completed"
    assert types(caller).index("response.speak") < types(caller).index(
        "response.output_audio.delta"
    )
    delta = caller.all("response.output_audio.delta")[0]
    assert (delta["format"], delta["sample_rate_hz"]) == ("pcm16", 24000)
    assert (ack["item_id"], ack["committed_ms"]) == (f"item_{done['response_id']}", 200)
    assert ack["history_committed"]


async def test_truncating_is_also_acknowledged(server):
    async with duplex(server) as caller:
        await ask(caller)
        item_id = (await caller.until("response.done"))["response"]["output"][0]["id"]
        await caller.send("conversation.item.truncate", item_id=item_id, audio_end_ms=300)
        assert (await caller.until("playback.acknowledged"))["event"]["committed_ms"] == 300
    assert caller.all("conversation.item.truncated")


async def test_a_silent_turn_is_a_listen_with_no_response_id(server):
    async with duplex(server) as caller:
        await ask(caller, silence(1))
        listen = await caller.until("response.listen")
    assert listen["response"]["metadata"]["model_listen"]
    assert "response_id" not in listen and "id" not in listen["response"]


@pytest.mark.parametrize(
    "interruption",
    [
        {"kind": "barge_in"},
        {"kind": "turn.signal", "event": "barge_in"},
        {"kind": "input_audio_buffer.append", "audio": "AAAA", "force_barge_in": True},
    ],
)
async def test_a_commit_over_a_reply_is_no_error_and_a_barge_in_stops_it(interruption):
    async with (
        serving("--sim-options", '{"step_ms": 0, "voice_pace": 1000}') as server,
        duplex(server) as caller,
    ):
        await ask(caller)
        await caller.until("response.created")
        await ask(caller)
        await caller.until(COMPLETED)
        await caller.send(**interruption)
        assert (await caller.until("response.done"))["response"]["status"] == "cancelled"


@pytest.mark.parametrize(
    ("name", "rate_hz", "data"),
    [
        ("pcm16", 48000, speech(SAID, 48000).tobytes()),
        ("pcm_f32le", 24000, to_float(speech(SAID, 24000)).tobytes()),
        ("g711_ulaw", 8000, encode(speech(SAID, 8000), "audio/pcmu")),
    ],
    ids=["pcm16", "floats", "g711"],
)
async def test_an_append_may_state_its_own_format(server, name, rate_hz, data):
    async with duplex(server) as caller:
        audio = base64.b64encode(data).decode()
        await caller.send(
            "input_audio_buffer.append", audio=audio, format=name, sample_rate_hz=rate_hz
        )
        await caller.send("input_audio_buffer.commit")
        assert (await caller.until(COMPLETED))["transcript"] == SAID
    assert len(caller.all("session.updated")) == 1


async def test_float_output_holds_the_same_samples(server):
    replies = {}
    for name in ("pcm16", "pcm_f32le"):
        async with duplex(server, output_audio_format=name, initial_user_text="Hello.") as caller:
            replies[name] = caller.reply_audio((await caller.until("response.done"))["response_id"])
    samples = np.frombuffer(replies["pcm16"], "<i2")
    assert samples.any()
    assert np.array_equal(np.frombuffer(replies["pcm_f32le"], "<f4"), to_float(samples))


async def test_mistakes_get_their_codes_and_change_nothing(server):
    append, update = "input_audio_buffer.append", "session.update"
    mistakes = [
        ("input_audio_buffer_empty", "input_audio_buffer.commit", {}),
        ("response_not_active", "response.cancel", {}),
        ("native_text_append_unsupported", "push_text", {"text": "Hello"}),
        ("unsupported_audio_format", append, {"audio": "", "format": "opus"}),
        ("invalid_value", append, {"audio": "", "sample_rate_hz": [1]}),
        ("bad_audio", append, {"audio": "AAAA", "format": "pcm_f32le"}),
        ("unsupported_content_type", append, {"audio": "", "video_frames": [picture(0)]}),
        ("invalid_type", update, {"session": {"audio": 3}}),
        ("invalid_type", update, {"session": {"input_audio_format": "pcm_f32le", "voice": 3}}),
    ]
    async with duplex(server) as caller:
        for code, kind, fields in mistakes:
            await caller.send(kind, **fields)
            assert (await caller.until("error"))["error"]["code"] == code
        assert await caller.transcribe(speech(SAID)) == SAID
