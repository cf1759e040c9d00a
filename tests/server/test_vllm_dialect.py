"""The dialect of `vllm serve`, in the order that its example client uses."""

import contextlib
import json

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
from tests.support.server import Caller, serving
from tests.support.sim_speech import silence, speech, words

DONE = "transcription.done"


@contextlib.asynccontextmanager
async def vllm_client(*flags, **sim_options):
    options = json.dumps({"step_ms": 0, **sim_options})
    async with serving("--sim-options", options, *flags) as server, server.open_socket() as socket:
        caller = Caller(socket, check=False)
        created = await caller.receive()
        assert created["type"] == "session.created"
        assert isinstance(created["id"], str) and isinstance(created["created"], int)
        await caller.send("session.update", model="mistralai/Voxtral-Mini-4B-Realtime-2602")
        yield caller


async def send_whole(caller, *pieces):
    await caller.send("input_audio_buffer.commit")
    for piece in pieces:
        await caller.say(piece, chunk_bytes=4096)
    await caller.send("input_audio_buffer.commit", final=True)


async def test_one_done_covers_pauses_and_outlasts_the_context():
    async with vllm_client("--max-model-len", "128") as caller:
        await send_whole(caller, speech(words(10)), silence(2), speech(words(10, start=10)))
        done = await caller.until(DONE)
    _, *deltas, _ = caller.events
    assert {event["type"] for event in deltas} == {"transcription.delta"}
    assert "".join(event["delta"] for event in deltas) == done["text"] == words(20)
    usage = done["usage"]
    assert usage["prompt_tokens"] == VOXTRAL_DEFAULT_FRAMING.prompt_tokens
    assert (
        usage["total_tokens"] - VOXTRAL_DEFAULT_FRAMING.prompt_tokens
        == usage["completion_tokens"]
        >= 10 / 0.08
    )


async def test_deltas_come_with_no_final_commit():
    async with vllm_client() as caller:
        await caller.send("input_audio_buffer.commit")
        await caller.say(speech(words(5)))
        assert (await caller.until("transcription.delta"))["delta"].startswith(words(1))


async def test_the_socket_is_reused_and_a_run_with_no_audio_is_done_too():
    async with vllm_client() as caller:
        for text in (words(2), "", words(3, start=5)):
            await send_whole(caller, speech(text))
            assert (await caller.until(DONE))["text"] == text


async def test_errors_have_vllms_shape_and_leave_the_socket_open():
    async with vllm_client() as caller:
        await caller.socket.send("{")
        await caller.send("response.create")
        await caller.send("input_audio_buffer.append", audio="not base64!")
        errors = [await caller.until("error") for _ in range(3)]
        assert [e["code"] for e in errors] == ["invalid_json", "unknown_event", "invalid_audio"]
        assert all(isinstance(error["error"], str) for error in errors)
        await send_whole(caller, speech(words(2)))
        assert (await caller.until(DONE))["text"] == words(2)


async def test_a_failed_turn_is_a_processing_error():
    async with vllm_client(fault="no_final", deadline_s=0.2) as caller:
        await send_whole(caller, speech(words(2)))
        assert (await caller.until("error", DONE))["code"] == "processing_error"
