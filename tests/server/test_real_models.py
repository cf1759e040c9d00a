"""`antiphon serve --engine local`, with real weights, as its users meet it."""

import asyncio
import base64

import numpy as np
import pytest
from openai import AsyncOpenAI

from tests.support import webrtc
from tests.support.audio_forms import FORMS
from tests.support.server import COMPLETED, DEADLINE_S, DELTA, fixture, server_process

RATE_HZ = 24_000
FIVE_WORDS = "Please open the kitchen window."


@pytest.fixture(scope="module")
def server():
    with server_process("--engine", "local") as server:
        yield server
    assert server.process.returncode == 0, "".join(server.log)
    assert not [line for line in server.log if "Traceback" in line or "France" in line]


class Conversation:
    def __init__(self, connection):
        self.connection = connection
        self.events = []

    async def until(self, kind):
        async with asyncio.timeout(DEADLINE_S):
            while True:
                self.events.append(event := await self.connection.recv())
                assert event.type != "error", event
                if event.type == kind:
                    return event

    def all(self, kind):
        return [event for event in self.events if event.type == kind]

    async def ask(self, name):
        """Speak and fall silent. Gives the reply and its audio."""
        spoken = fixture(name).tobytes() + bytes(2 * RATE_HZ)
        for start in range(0, len(spoken), 4800):
            chunk = base64.b64encode(spoken[start : start + 4800]).decode()
            await self.connection.input_audio_buffer.append(audio=chunk)
        response = (await self.until("response.done")).response
        assert response.status == "completed", response
        deltas = self.all("response.output_audio.delta")
        audio = b"".join(base64.b64decode(e.delta) for e in deltas if e.response_id == response.id)
        return response, np.frombuffer(audio, "<i2")


async def test_the_openai_sdk_holds_a_two_turn_spoken_conversation(server):
    async with (
        AsyncOpenAI(api_key="unused", base_url=f"{server.url}/v1") as client,
        client.realtime.connect(
            model="gpt-realtime", websocket_connection_options={"proxy": None}
        ) as connection,
    ):
        talk = Conversation(connection)
        transcribed = {"input": {"transcription": {"model": "whisper-1"}}}
        await connection.session.update(session={"type": "realtime", "audio": transcribed})
        first, first_audio = await talk.ask("capital.wav")
        played_ms = len(first_audio) * 1000 // RATE_HZ
        await connection.send(
            {"type": "playback.ack", "response_id": first.id, "played_ms": played_ms}
        )
        await talk.until("playback.acknowledged")
        second, second_audio = await talk.ask("germany.wav")

    heard = [event.transcript.lower() for event in talk.all(COMPLETED)]
    assert heard == ["what is the capital of france?", "and what about germany?"]
    assert "Paris" in first.output[0].content[0].transcript
    # Only the first turn says that the question is about capitals.
    assert "Berlin" in second.output[0].content[0].transcript
    [acknowledged] = talk.all("playback.acknowledged")
    assert acknowledged.history_committed is True
    assert (acknowledged.response_id, acknowledged.item_id) == (first.id, first.output[0].id)
    assert acknowledged.played_ms == acknowledged.committed_ms == played_ms > 1000
    async with server.connect(turn_detection=None) as listener:
        assert "capital" in (await listener.transcribe(second_audio)).lower()


async def test_deltas_come_before_the_commit_and_join_to_the_final_text(server):
    async with server.connect(turn_detection=None) as caller:
        await caller.say(fixture("five_words.wav"))
        assert (await caller.until(DELTA))["delta"].startswith("Please")
        await caller.send("input_audio_buffer.commit")
        final = await caller.until(COMPLETED)
    assert "".join(event["delta"] for event in caller.all(DELTA)) == final["transcript"]
    assert final["transcript"] == FIVE_WORDS


@pytest.mark.parametrize(
    ("name", "last_word"),
    [("five_words.wav", "window"), ("weather.wav", "today"), ("interrupt.wav", "moment")],
)
async def test_a_sentence_cut_at_its_last_voiced_sample_keeps_its_last_word(
    server, name, last_word
):
    samples = fixture(name)
    async with server.connect(turn_detection=None) as caller:
        transcript = await caller.transcribe(samples[: np.flatnonzero(abs(samples) > 1000)[-1] + 1])
    assert transcript.rstrip(".?").endswith(last_word)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2])
async def test_a_webrtc_call_that_loses_one_packet_in_twenty_is_transcribed_right(server, seed):
    async with webrtc.calling(server, session={"type": "transcription"}) as caller:
        caller.drop_audio(0.05, seed)
        caller.speak(fixture("five_words.wav", webrtc.RATE_HZ))
        assert (await caller.until(COMPLETED))["transcript"] == FIVE_WORDS
    assert caller.packets_dropped >= 3


async def test_a_committed_silence_has_an_empty_transcript(server):
    async with server.connect(turn_detection=None) as caller:
        assert await caller.transcribe(np.zeros(3 * RATE_HZ, np.int16)) == ""


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.long
async def test_every_audio_container_gives_the_clean_files_transcript(server, form):
    upload = {"file": ("RECORDING.WAV", FORMS[form](fixture("five_words.wav", 16_000)))}
    response = await server.request(
        "POST", "/v1/audio/transcriptions", files=upload, data={"model": "whisper-1"}
    )
    assert response.json()["text"] == FIVE_WORDS
