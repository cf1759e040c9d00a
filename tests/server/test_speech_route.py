"""`POST /v1/audio/speech`, through the `openai` SDK."""

import asyncio
import base64
import io
import json

import av
import numpy as np
import openai
import pytest

from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.admission.speech_allowance import MAX_REQUESTS_PER_KEY, SpeechAllowance
from antiphon_server.transports.speech.transport import SpeechRequest, speak
from tests.support.backends import Backend
from tests.support.polling import until
from tests.support.server import DEADLINE_S
from tests.support.sim_server import simulating
from tests.support.virtual_time import connect, in_memory, now_s, on_virtual_time

RATE_HZ = 24_000
WORD_S = 0.2
FIVE_WORDS = "Please open the kitchen window."
LONG = "A dragon flew far away. " * 60


def speech_api(server, key="unused"):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http
    )
    return client.audio.speech


async def say(server, text=FIVE_WORDS, key="unused", **options):
    options = {"model": "tts-1", "voice": "alloy"} | options
    return await speech_api(server, key).create(input=text, **options)


def decoded(data):
    with av.open(io.BytesIO(data)) as file:
        resampler = av.AudioResampler("s16", "mono", RATE_HZ)
        frames = [out for frame in file.decode(audio=0) for out in resampler.resample(frame)]
        return file.format.name, np.concatenate([frame.to_ndarray()[0] for frame in frames])


async def test_every_format_holds_the_same_speech():
    async with simulating() as server:
        raw = np.frombuffer((await say(server, response_format="pcm")).content, "<i2")
        assert len(raw) == 5 * WORD_S * RATE_HZ
        for options, container, media_type in [
            ({}, "mp3", "audio/mpeg"),
            ({"response_format": "opus"}, "ogg", "audio/ogg"),
            ({"response_format": "aac"}, "aac", "audio/aac"),
            ({"response_format": "flac"}, "flac", "audio/flac"),
            ({"response_format": "wav"}, "wav", "audio/wav"),
        ]:
            answer = await say(server, **options)
            found, samples = decoded(answer.content)
            assert (found, answer.response.headers["content-type"]) == (container, media_type)
            assert len(samples) / RATE_HZ == pytest.approx(5 * WORD_S, abs=0.1)
            energies = [np.square(wave, dtype=float).sum() for wave in (samples, raw)]
            assert energies[0] == pytest.approx(energies[1], rel=0.2)
            assert container not in ("flac", "wav") or np.array_equal(samples, raw)
        assert await server.metric("antiphon_spoken_seconds_total") == pytest.approx(6)

        faster = await say(server, response_format="pcm", speed=4)
        assert len(faster.content) == raw.nbytes / 4
        stream = (await say(server, response_format="pcm", stream_format="sse")).text
        *deltas, done = (json.loads(line[6:]) for line in stream.split("\n\n") if line)
        assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == raw.tobytes()
        assert done["type"] == "speech.audio.done"


async def test_audio_comes_as_it_is_made_and_leaving_stops_the_voice():
    async with simulating(voice_pace=1) as server:

        async def has_no_session():
            return server.service.open_sessions == 0

        request = speech_api(server).with_streaming_response.create
        async with request(model="tts-1", voice="alloy", input=LONG) as answer:
            assert await anext(answer.iter_bytes())
            assert server.service.open_sessions == 1
        await until(has_no_session, DEADLINE_S)
        assert await server.metric("antiphon_spoken_seconds_total") < 300 * WORD_S


async def test_a_voice_that_stops_part_way_never_looks_complete():
    async with simulating(voice_pace=1) as server:
        request = speech_api(server).with_streaming_response.create
        fields = {"model": "tts-1", "voice": "alloy", "input": LONG}
        async with request(**fields) as audio, request(**fields, stream_format="sse") as events:
            server.service.replace_keys({})
            with pytest.raises(Exception, match="incomplete chunked read"):
                await audio.read()
            last = json.loads((await events.text()).split("data: ")[-1])
            assert (last["type"], last["error"]["code"]) == ("error", "session_closed")


@pytest.mark.long
async def test_the_voice_gets_the_spoken_form():
    with Backend() as backend:
        async with simulating("--tts-url", backend.url) as server:
            await say(server, "It costs **$5**.", voice={"id": "mine"}, response_format="pcm")
    request = backend.speech_requests[-1]
    assert (request["input"], request["voice"]) == ("It costs five dollars.", "mine")


async def test_a_bad_request_is_refused_with_its_cause():
    key = "a-key-of-some-length"
    async with simulating("--api-key", key) as server:
        with pytest.raises(openai.AuthenticationError):
            await say(server)
        for text, options, param in [
            ("", {}, "input"),
            (" ... ", {}, "input"),
            ("a" * 4097, {}, "input"),
            (FIVE_WORDS, {"speed": 4.5}, "speed"),
            (FIVE_WORDS, {"response_format": "midi"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                await say(server, text, key, **options)
            assert refusal.value.param == param


async def test_a_server_with_no_voice_says_so():
    async with simulating("--transcribe-only") as server:
        with pytest.raises(openai.BadRequestError, match="no voice"):
            await say(server)


async def read_aloud(service, allowance):
    chunks = speak(service, allowance, SpeechRequest(input=LONG), "default")
    return sum([len(chunk) async for chunk in chunks]) / (2 * RATE_HZ)


@on_virtual_time
async def test_requests_share_a_small_part_of_the_voice_while_anyone_is_on_a_call():
    async with in_memory() as service:
        allowance = SpeechAllowance(service.admission)
        assert (await read_aloud(service, allowance), now_s()) == (60, 0)
        await connect(service)
        spoken_s = await asyncio.gather(*(read_aloud(service, allowance) for _ in range(2)))
        assert spoken_s == [60, 60]
        assert now_s() == pytest.approx(120 / 2, abs=5)


@on_virtual_time
async def test_requests_are_bounded_and_take_no_callers_place():
    async with in_memory() as service:
        allowance, request = SpeechAllowance(service.admission), SpeechRequest(input=FIVE_WORDS)
        streams = [
            speak(service, allowance, request, "default") for _ in range(MAX_REQUESTS_PER_KEY)
        ]
        await asyncio.gather(*map(anext, streams))
        with pytest.raises(Unavailable, match="no room"):
            await read_aloud(service, allowance)
        assert service.admission.callers == 0
        for stream in streams:
            await stream.aclose()
        assert await read_aloud(service, allowance) == 60
