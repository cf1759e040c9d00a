"""Spans as a collector gets them from OpenTelemetry's own exporter."""

import asyncio
import subprocess
import sys

import pytest

from antiphon_engine.audio.pcm import to_wav
from antiphon_server.runtime.observers.tracing import tracing_from_environment
from tests.support.backends import MODEL, Backend, Reply, Speech
from tests.support.collector import CALLER_SPAN_ID, CALLER_TRACE_ID, TRACEPARENT, Collector
from tests.support.server import COMPLETED, server_process
from tests.support.sim_server import RATE_HZ, sim_flags, simulating
from tests.support.sim_speech import speech, words

SAID = speech(words(4), RATE_HZ)
PAUSE = bytes(2 * RATE_HZ)
TRACED = {"traceparent": TRACEPARENT}
WHOLE_TURN = ["language model", "listening", "response", "voice", "voice"]


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        yield collector


@pytest.fixture
def backend():
    with Backend() as backend:
        backend.flags = "--llm-url", backend.url, "--tts-url", backend.url
        yield backend


async def talk(caller):
    await caller.transcribe(SAID)
    return await caller.respond()


async def test_a_turn_continues_the_callers_trace_into_the_back_ends(collector, backend):
    backend.default_reply = Reply("Hello there. How can I help?", delay_s=0.02)
    headers = TRACED | {"tracestate": "team=blue"}
    async with simulating(*backend.flags) as server:
        async with server.connect(turn_detection=None, headers=headers) as caller:
            response = await talk(caller)
            [turn] = await asyncio.to_thread(collector.wait_for_turns, 1)
    session_id = caller.events[0]["session"]["id"]

    assert (turn.service, turn.parent_id) == ("antiphon", CALLER_SPAN_ID)
    assert collector.steps_of(turn) == WHOLE_TURN
    for span in collector.spans:
        assert (span.trace_id, span.attributes["session.id"]) == (CALLER_TRACE_ID, session_id)
        assert turn.start_ns <= span.start_ns <= span.end_ns <= turn.end_ns
        assert not span.has_failed and "antiphon.cancelled" not in span.attributes
    [model] = collector.named("language model")
    assert model.attributes["gen_ai.request.model"] == MODEL
    assert model.attributes["gen_ai.operation.name"] == "chat"
    assert model.attributes["gen_ai.provider.name"] == "openai"
    assert {span.name for span in collector.spans if span.is_client} == {"language model", "voice"}
    for kind in ("input_tokens", "output_tokens"):
        counts = [span.attributes.get(f"gen_ai.usage.{kind}", 0) for span in collector.spans]
        assert sum(counts) == model.attributes[f"gen_ai.usage.{kind}"] == response["usage"][kind]
    assert (
        turn.attributes["antiphon.first_audio_ms"]
        >= model.attributes["antiphon.first_output_ms"]
        >= 20
    )

    calls = [model, *collector.named("voice")]
    for (_, sent), call in zip(backend.request_headers, calls, strict=True):
        assert sent["traceparent"] == f"00-{CALLER_TRACE_ID}-{call.id}-01"
        assert (sent["x-session-id"], sent["tracestate"]) == (session_id, "team=blue")
    assert not any(text.encode() in collector.received for text in (words(2), "Hello", "help"))


async def test_each_turn_is_a_trace_and_keeps_its_own_reply_when_interrupted(collector, backend):
    backend.speeches.append(Speech(stall_after=1))
    async with simulating(*backend.flags) as server:
        async with server.connect(headers={"traceparent": "nonsense"}) as caller:
            await caller.say(SAID.tobytes() + PAUSE)
            await caller.until("response.output_audio.delta")
            await caller.say(SAID.tobytes() + PAUSE)
            for status in ("cancelled", "completed"):
                assert (await caller.until("response.done"))["response"]["status"] == status
    first, second = collector.named("turn")
    assert first.trace_id != second.trace_id
    assert first.parent_id == second.parent_id == ""
    assert collector.steps_of(first) == WHOLE_TURN[:-1]
    assert collector.steps_of(second) == WHOLE_TURN
    assert collector.named("voice")[0].attributes["antiphon.cancelled"]


async def test_a_failure_is_marked_with_its_code_alone(collector, backend):
    backend.default_speech = Speech(status=401, error="The server's own words")
    async with simulating(*backend.flags) as server, server.connect() as caller:
        await caller.type("Hello")
        await caller.respond()
    failed = {
        span.name: span.attributes["error.type"] for span in collector.spans if span.has_failed
    }
    assert failed == {"voice": "tts_error", "response": "tts_error"}
    assert b"own words" not in collector.received


async def test_turns_with_no_reply_end_too(collector):
    async with simulating() as server:
        async with server.connect(turn_detection=None, traceparent=TRACEPARENT) as caller:
            await caller.transcribe(SAID)
            await caller.say(SAID)
            await caller.until(COMPLETED.replace("completed", "delta"))
        files = {"file": ("said.wav", to_wav(SAID, RATE_HZ))}
        await server.request("POST", "/v1/audio/transcriptions", files=files, headers=TRACED)
        turns = await asyncio.to_thread(collector.wait_for_turns, 3)
    assert [(turn.trace_id, collector.steps_of(turn)) for turn in turns] == [
        (CALLER_TRACE_ID, ["listening"])
    ] * 3
    assert turns[0].end_ns == collector.named("listening")[0].end_ns


@pytest.mark.long
async def test_workers_export_their_spans_before_they_stop(collector):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "phones"}
    with server_process("--engine", "sim", "--workers", "2", *sim_flags(), env=env) as server:
        async with (
            server.connect(turn_detection=None, headers=TRACED) as one,
            server.connect(turn_detection=None, headers=TRACED) as other,
        ):
            await asyncio.gather(talk(one), talk(other))
    turns = collector.named("turn")
    assert [(turn.service, turn.parent_id) for turn in turns] == [("phones", CALLER_SPAN_ID)] * 2
    assert all(set(collector.steps_of(turn)) == set(WHOLE_TURN) for turn in turns)


async def test_with_traces_off_the_back_ends_get_no_trace_and_no_id(backend):
    async with simulating(*backend.flags) as server:
        async with server.connect(turn_detection=None, headers=TRACED) as caller:
            await talk(caller)
    sent = {name for _, headers in backend.request_headers for name in headers}
    assert sent and not sent & {"traceparent", "x-session-id"}


def test_with_traces_off_the_library_is_not_loaded():
    script = """
import sys, antiphon_server.http.app, antiphon_server.runtime.observers.tracing as tracing
sys.exit(bool(tracing.tracing_from_environment()) or "opentelemetry" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0", "variable is wrong"),
    ],
)
def test_a_variable_can_turn_traces_off(collector, monkeypatch, caplog, name, value, remedy):
    monkeypatch.setenv(name, value)
    assert tracing_from_environment() is None
    assert remedy in caplog.text if remedy else not caplog.text


def test_a_missing_extra_is_named(collector, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "antiphon_server.runtime.observers.spans", None)
    assert tracing_from_environment() is None
    assert "`traces` extra" in caplog.text
