"""What real vLLM cannot be made to do on cue. tests/peers/vllm has the real thing."""

import asyncio
import base64
import json
from http import HTTPStatus

import numpy as np
import pytest
from websockets.asyncio.server import serve

from antiphon_engine.audio import framing
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting, StartupError
from antiphon_engine.voxtral import served
from antiphon_engine.voxtral.served import ServedVoxtral
from tests.support.engine_caller import started

SPEECH = np.ones(40_000, np.int16)
STEPS = framing.VOXTRAL_DEFAULT_FRAMING.total_steps(len(SPEECH))


class Upstream:
    def __init__(self):
        self.max_model_len = 512
        self.key = None
        self.up = True
        self.has_realtime = True
        self.steps_lost = 0
        self.last_event = {"type": "transcription.done"}
        self.closed = asyncio.Event()
        self.probes_to_fail = 0
        self.passed_probes = asyncio.Queue()

    def answer(self, connection, request):
        if request.path == "/health" and self.probes_to_fail:
            self.probes_to_fail -= 1
            return connection.respond(HTTPStatus.BAD_GATEWAY, "")
        if request.path == "/health":
            self.passed_probes.put_nowait(None)
        if not self.up:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "")
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return connection.respond(HTTPStatus.UNAUTHORIZED, "")
        if request.path == "/v1/realtime":
            return None if self.has_realtime else connection.respond(HTTPStatus.FORBIDDEN, "")
        card = {"id": "voxtral", "max_model_len": self.max_model_len}
        return connection.respond(HTTPStatus.OK, json.dumps({"data": [card]}))

    async def recognise(self, socket):
        samples = 0
        async for message in socket:
            event = json.loads(message)
            samples += len(base64.b64decode(event.get("audio", ""))) // 2
            if event.get("final"):
                for _ in range(
                    framing.VOXTRAL_DEFAULT_FRAMING.total_steps(samples) - self.steps_lost
                ):
                    await socket.send(
                        json.dumps({"type": "transcription.delta", "delta": "a\ufffd"})
                    )
                await socket.send(json.dumps(self.last_event))
        if samples:
            self.closed.set()


@pytest.fixture
async def upstream(monkeypatch):
    monkeypatch.setattr(served, "UNHEALTHY_PROBE_S", 0.01)
    upstream = Upstream()
    async with serve(upstream.recognise, "127.0.0.1", 0, process_request=upstream.answer) as server:
        upstream.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield upstream


async def transcribe(recogniser):
    async with recogniser.open_segment(Turn("turn")) as segment:
        segment.feed(SPEECH)
        segment.end()
        return "".join([output.text async for output in segment])


@pytest.mark.parametrize("form", ["http://{}", "http://{}/v1/", "ws://{}/v1/realtime"])
async def test_any_form_of_the_address_works_with_a_key(upstream, form):
    upstream.key = "secret"
    url = form.format(upstream.url.removeprefix("http://"))
    async with started(ServedVoxtral(url, None, None, "secret")) as recogniser:
        assert await transcribe(recogniser) == "a" * STEPS


@pytest.mark.parametrize(
    ("theirs", "asked", "limit"),
    [(512, None, 512), (512, 128, 128), (512, 4096, 512), (131072, None, 1024)],
)
async def test_the_lower_limit_holds(upstream, theirs, asked, limit):
    upstream.max_model_len = theirs
    async with started(ServedVoxtral(upstream.url, None, asked, None)) as recogniser:
        assert recogniser.info.max_model_len == limit
        assert (
            recogniser.max_segment_samples
            == framing.VOXTRAL_DEFAULT_FRAMING.max_segment_samples(limit)
        )


@pytest.mark.parametrize(
    ("state", "model", "message"),
    [
        ({"key": "secret"}, None, "401.*--vllm-api-key"),
        ({"max_model_len": 50}, None, "at least 64"),
        ({"has_realtime": False}, None, "no working /v1/realtime"),
        ({}, "other", "serves voxtral, not 'other'"),
    ],
)
async def test_an_unusable_upstream_stops_the_start(upstream, state, model, message):
    vars(upstream).update(state)
    with pytest.raises(StartupError, match=message):
        async with started(ServedVoxtral(upstream.url, model, None, None)):
            pass


async def test_a_stream_that_stops_early_fails_and_loses_no_word_silently(upstream):
    upstream.steps_lost = 1
    async with started(ServedVoxtral(upstream.url, None, None, None)) as recogniser:
        with pytest.raises(BackendError, match="before the audio's end"):
            await transcribe(recogniser)
        assert recogniser.healthy


async def test_an_abandoned_segment_closes_its_socket(upstream):
    upstream.steps_lost, upstream.last_event = 1, {"type": "session.created"}
    async with started(ServedVoxtral(upstream.url, None, None, None)) as recogniser:
        async with recogniser.open_segment(Turn("turn")) as segment:
            segment.feed(SPEECH)
            segment.end()
            await anext(segment)
        await asyncio.wait_for(upstream.closed.wait(), 30)


async def test_an_upstream_that_dies_comes_back_with_its_new_limit(upstream):
    async with started(ServedVoxtral(upstream.url, None, None, None)) as recogniser:
        upstream.up = False
        with pytest.raises(RecogniserRestarting):
            await transcribe(recogniser)
        assert not recogniser.healthy
        upstream.up, upstream.max_model_len = True, 256
        await asyncio.wait_for(recogniser.wait_healthy(), 30)
        assert (recogniser.restarts, recogniser.info.max_model_len) == (1, 256)
        assert await transcribe(recogniser) == "a" * STEPS


@pytest.mark.parametrize(("failed_probes", "restarts"), [(1, 0), (2, 0), (3, 1)])
async def test_only_several_failed_probes_in_a_row_mean_death(
    upstream, monkeypatch, failed_probes, restarts
):
    monkeypatch.setattr(served, "HEALTHY_PROBE_S", 0.01)
    upstream.probes_to_fail = failed_probes
    async with started(ServedVoxtral(upstream.url, None, None, None)) as recogniser:
        await asyncio.wait_for(upstream.passed_probes.get(), 30)
        assert recogniser.restarts == restarts


@pytest.mark.parametrize(("stated_ms", "warns"), [(None, True), (960, False)])
async def test_a_delay_other_than_the_stated_one_is_named(upstream, caplog, stated_ms, warns):
    upstream.last_event = {"type": "transcription.done", "usage": {"prompt_tokens": 45}}
    async with started(ServedVoxtral(upstream.url, None, None, None, stated_ms)) as recogniser:
        async with recogniser.open_segment(Turn("turn")) as segment:
            segment.feed(SPEECH)
            segment.end()
            await asyncio.wait_for(upstream.closed.wait(), 30)
        assert recogniser.max_segment_samples == (512 - (55 if stated_ms else 49)) * 1280
    assert ("Pass --delay-ms 960" in caplog.text) == warns


async def test_vllms_own_words_are_for_the_log_and_hold_no_key(upstream):
    upstream.steps_lost = 1
    upstream.last_event = {"type": "error", "error": "Out of memory at /srv, for secret-key"}
    async with started(ServedVoxtral(upstream.url, None, None, "secret-key")) as recogniser:
        with pytest.raises(BackendError) as failure:
            await transcribe(recogniser)
    assert "memory" not in failure.value.message
    assert failure.value.detail == "Out of memory at /srv, for [hidden]"
