"""`POST /v1/audio/transcriptions`."""

import asyncio

import numpy as np
import openai
import pytest
import pytest_asyncio
from openai.types.audio import (
    Transcription,
    TranscriptionDiarized,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
)

from antiphon_engine.audio.files.channels import TrackAudio
from antiphon_engine.audio.pcm import join
from antiphon_server.session import limits
from antiphon_server.transports.uploads.decoding import raise_quiet_passages
from tests.support.audio_forms import video
from tests.support.server import serving
from tests.support.sim_speech import silence, speech
from tests.support.spies import record_turns
from tests.support.uploads import (
    BOTH,
    CALL,
    CALL_TURNS,
    FIRST,
    PATH,
    SECOND,
    TWO_TURNS,
    file_of,
    first_turn,
    form_of,
    raw_request,
    refusal,
    sdk,
    sim,
    upload,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server():
    async with serving(*sim()) as server:
        yield server


async def test_every_format_through_the_sdk(server):
    sessions = await server.metric("antiphon_sessions_opened_total")
    async with sdk(server) as client:

        async def create(**options):
            audio = client.audio.transcriptions.with_raw_response
            return await audio.create(model="whisper-1", file=file_of(TWO_TURNS), **options)

        plain = Transcription.model_validate_json((await create()).text, strict=True)
        verbose = await create(response_format="verbose_json", timestamp_granularities=["segment"])
        text, srt, vtt = [(await create(response_format=f)).parse() for f in ("text", "srt", "vtt")]
    timed = TranscriptionVerbose.model_validate_json(verbose.text, strict=True)
    assert plain.text == timed.text == text.rstrip("\n") == BOTH
    assert plain.usage.seconds == timed.duration == pytest.approx(7.6)
    assert [segment.text for segment in timed.segments] == [FIRST, SECOND]
    times = [time for segment in timed.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([1.0, 2.6, 4.6, 6.6], abs=0.35)
    assert srt.split("\n")[2::4] == vtt.split("\n")[3::3] == [FIRST, SECOND]
    assert await server.metric("antiphon_sessions_opened_total") == sessions + 5


async def test_streamed_deltas_join_to_the_text(server):
    async with sdk(server) as client:
        stream = await client.audio.transcriptions.create(
            model="gpt-4o-transcribe", file=file_of(TWO_TURNS, "FLAC"), stream=True
        )
        *deltas, done = [event async for event in stream]
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert len(deltas) >= 2
    assert (done.type, done.text) == ("transcript.text.done", BOTH)
    assert "".join(event.delta for event in deltas) == BOTH
    TranscriptionTextDoneEvent.model_validate(done.to_dict(), strict=True)
    assert (done.languages, done.usage.seconds) == ([], pytest.approx(7.6))


async def test_a_calls_channels_are_transcribed_apart_and_merged_by_time(server):
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    body = (await upload(server, CALL, **fields)).json()
    assert body["text"] == " ".join(CALL_TURNS)
    assert [segment["channel"] for segment in body["segments"]] == [1, 0, 1]
    assert [word["channel"] for word in body["words"]] == [1] * 6 + [0] * 7 + [1] * 5
    assert [s["start"] for s in body["segments"]] == pytest.approx([2.4, 4, 6], abs=0.35)
    assert server.service.open_sessions == 0


async def test_diarized_json_has_a_speaker_for_each_channel(server):
    request = {"model": "any", "file": file_of(CALL), "response_format": "diarized_json"}
    async with sdk(server) as client:
        raw = await client.audio.transcriptions.with_raw_response.create(**request)
        stream = await client.audio.transcriptions.create(**request, stream=True)
        *events, done = [event async for event in stream]
    whole = TranscriptionDiarized.model_validate_json(raw.text, strict=True)
    streamed = [event for event in events if event.type == "transcript.text.segment"]
    assert [(s.speaker, s.text) for s in whole.segments] == [*zip("BAB", CALL_TURNS, strict=True)]
    assert [event.to_dict() for event in streamed] == [s.to_dict() for s in whole.segments]
    deltas = [event.delta for event in events if event.type == "transcript.text.delta"]
    assert "".join(deltas) == done.text == whole.text


async def test_ordinary_stereo_takes_one_session_and_has_no_speakers(server):
    stereo = np.stack([TWO_TURNS, TWO_TURNS // -2], axis=1)
    sessions = await server.metric("antiphon_sessions_opened_total")
    body = (await upload(server, stereo, response_format="verbose_json")).json()
    assert body["text"] == BOTH and "channel" not in body["segments"][0]
    refused = await upload(server, stereo, response_format="diarized_json")
    assert refusal(refused) == (400, "invalid_value") and "by channel" in refused.text
    assert await server.metric("antiphon_sessions_opened_total") == sessions + 1


async def test_language_and_prompt_reach_the_recogniser(server):
    turns = record_turns(server.service.engine)
    fields = {"language": "fr", "prompt": "Zoë", "keywords[]": ["Ada", "Bo"]}
    response = await upload(server, speech(FIRST), response_format="verbose_json", **fields)
    assert response.json()["language"] == "fr"
    assert {(t.language, t.prompt, t.keywords) for t in turns} == {("fr", "Zoë", ("Ada", "Bo"))}


async def test_word_times_through_the_sdk(server):
    async with sdk(server) as client:
        timed = await client.audio.transcriptions.create(
            model="whisper-1",
            file=file_of(TWO_TURNS),
            response_format="verbose_json",
            timestamp_granularities=["word"],
        )
    assert [word.word for word in timed.words] == BOTH.split()
    ends_s = [1.4, 1.8, 2.2, 2.6, 5.0, 5.4, 5.8, 6.2, 6.6]
    assert [word.end for word in timed.words] == pytest.approx(ends_s, abs=0.15)


@pytest.mark.parametrize("container", ["matroska", "mpegts"])
async def test_segments_keep_the_clock_of_a_video(server, container):
    data = video(container, {5: speech(FIRST), 11.6: speech(SECOND)})
    body = (await upload(server, data=data, response_format="verbose_json")).json()
    assert body["text"] == BOTH
    assert [s["start"] for s in body["segments"]] == pytest.approx([5, 11.6], abs=0.35)


async def test_damage_late_in_a_file_is_refused_before_any_of_it_is_transcribed(server):
    sessions = await server.metric("antiphon_sessions_opened_total")
    data = file_of(np.tile(TWO_TURNS, 10), "FLAC")[:-20_000]
    assert refusal(await upload(server, data=data, stream="true")) == (400, "invalid_audio")
    assert await server.metric("antiphon_sessions_opened_total") == sessions


async def test_speech_at_both_edges_is_kept(server):
    body = (await upload(server, speech(FIRST), response_format="verbose_json")).json()
    assert [(s["start"], s["end"], s["text"]) for s in body["segments"]] == [(0, 1.6, FIRST)]


async def test_silence_gives_no_text(server):
    body = (await upload(server, silence(3), response_format="verbose_json")).json()
    assert (body["text"], body["segments"]) == ("", [])


async def test_quiet_speech_beside_loud_speech_is_kept(server):
    quiet = speech(SECOND) // 100
    samples = join([speech(FIRST), silence(1), quiet, silence(1), speech(FIRST)])
    assert (await upload(server, samples)).json()["text"] == f"{BOTH} {FIRST}"


async def test_raising_quiet_passages_leaves_loud_ones_alone():
    loud = np.tile(np.array([-32768, 32767], np.int16), 8000)
    quiet = np.tile(np.array([-50, 50], np.int16), 24_000)
    original = join([quiet, loud, quiet[:-7]])

    def raised(chunks):
        steps = raise_quiet_passages([TrackAudio(None, chunk)] for chunk in chunks)
        return join([track.samples for [track] in steps])

    samples = raised([original])
    assert np.array_equal(raised(np.array_split(original, 97)), samples)
    assert np.array_equal(samples[48_000:64_000], loud)
    assert samples[:16_000].max() > 3000 < samples[-16_000:].max()


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"data": b"not audio at all"}, "invalid_audio", "file"),
        ({"data": b""}, "invalid_audio", "file"),
        ({"response_format": "diarized_json"}, "invalid_value", "response_format"),
        ({"response_format": "srt", "stream": "true"}, "unsupported_parameter", "stream"),
        ({"timestamp_granularities[]": "word"}, "unsupported_parameter", "timestamp_granularities"),
        ({"include[]": "logprobs"}, "unsupported_parameter", "include"),
    ],
)
async def test_a_refusal_names_its_field(server, fields, code, param):
    response = await upload(server, **fields)
    assert refusal(response) == (400, code)
    assert response.json()["error"]["param"] == param
    assert server.service.open_sessions == 0


async def test_bodies_that_hold_no_file(server):
    async def code(path=PATH, **options):
        return refusal(await server.request("POST", path, **options))[1]

    headers, body = form_of(TWO_TURNS)
    assert await code(json={"file": "speech.wav"}) == "invalid_content_type"
    assert await code(files={"model": (None, "whisper-1")}) == "missing_required_parameter"
    assert await code(files={"file": (None, "speech.wav")}) == "invalid_type"
    assert await code(headers=headers, content=b"no boundary here") == "invalid_form"
    assert await code(headers=headers, content=body[:-5000]) == "missing_required_parameter"
    assert await code("/v1/audio/translations") == "unsupported_endpoint"


async def test_the_key_is_required():
    async with serving(*sim(), "--api-key", "secret") as server:
        assert refusal(await upload(server)) == (401, "invalid_api_key")
        assert (await upload(server, headers={"Authorization": "Bearer secret"})).is_success


async def test_a_declared_size_past_the_limit_is_refused_before_the_body(server):
    headers = form_of(TWO_TURNS)[0] | {"Content-Length": 2 * limits.MAX_UPLOAD_BYTES}
    async with raw_request(server, headers) as reader:
        answer = await reader.readuntil(b"}}")
    assert answer.startswith(b"HTTP/1.1 413") and b"200 MiB" in answer


async def test_a_chunked_body_is_refused_as_it_passes_the_limit(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", limits.MIB)
    headers, body = form_of(silence(110))
    unfinished = b"%x\r\n%b" % (2 * len(body), body[:-100])
    async with raw_request(
        server, headers | {"Transfer-Encoding": "chunked"}, unfinished
    ) as reader:
        assert b"at most 1 MiB" in await reader.readuntil(b"}}")
    assert refusal(await upload(server, silence(40))) == (413, "upload_too_large")


async def test_audio_past_the_longest_duration_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_S", 5)
    response = await upload(server, data=file_of(TWO_TURNS, "FLAC"))
    assert refusal(response) == (400, "audio_too_long")
    assert "5 s" in response.text


async def test_a_body_that_stalls_is_given_up():
    headers, body = form_of(TWO_TURNS)
    async with (
        serving(*sim(), http_s=0.1) as server,
        raw_request(server, headers | {"Content-Length": len(body)}, body[:1000]) as reader,
    ):
        assert b"upload_stalled" in await reader.readuntil(b"}}")


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_a_client_that_leaves_frees_its_slot(stream):
    headers, body = form_of(TWO_TURNS, stream=stream)
    async with serving(*sim(fault="stall", deadline_s=600)) as server:
        service, began = server.service, first_turn(server)
        async with raw_request(server, headers | {"Content-Length": len(body)}, body):
            await began.wait()
            sessions = set(service._tasks)
        await asyncio.wait_for(asyncio.wait(sessions), 60)
        assert service.open_sessions == service.engine.stats().open_requests == 0


async def test_a_failed_turn_is_an_error_and_never_a_gap():
    async with serving(*sim(fault="no_final", deadline_s=0.2)) as server, sdk(server) as client:
        response = await upload(server)
        assert refusal(response) == (503, "transcription_timeout")
        assert "The speech at 0." in response.text
        stream = await client.audio.transcriptions.create(
            model="whisper-1", file=file_of(TWO_TURNS), stream=True
        )
        with pytest.raises(openai.APIError, match="was not transcribed"):
            async for event in stream:
                assert event.type == "transcript.text.delta"


async def test_a_shutdown_in_mid_file_is_an_error_and_never_a_short_transcript():
    async with serving(*sim(step_ms=5)) as server:
        began = first_turn(server)
        uploading = asyncio.create_task(upload(server, np.tile(TWO_TURNS, 12)))
        await began.wait()
        await server.service.drain()
        assert refusal(await uploading) == (503, "server_shutting_down")
