"""Capacity, idle callers, and callers that stop reading."""

import asyncio
import contextlib
import time

import pytest

from antiphon_engine.cascade import Cascade
from antiphon_server.hosting import socket_protocol
from antiphon_server.runtime.admission import admission, loop_lag
from antiphon_server.transports.common.outbox import REPLY_HIGH_WATER_BYTES
from tests.support.scripted_parts import ScriptedModel, ScriptedRecogniser, detector
from tests.support.server import INSTANT, Caller, serving
from tests.support.sim_server import gauge_reaches
from tests.support.sim_speech import speech, words


async def test_a_third_caller_is_refused_with_the_reason_and_a_freed_slot_is_reused():
    said = speech(words(3), 24_000)
    async with (
        serving("--max-sessions", "2", *INSTANT) as server,
        server.connect(turn_detection=None) as first,
    ):
        async with server.connect(turn_detection=None) as second, server.open_socket() as socket:
            third = Caller(socket)
            error = (await third.receive())["error"]
            assert (error["code"], "at most 2" in error["message"]) == ("server_full", True)
            await socket.wait_closed()
            assert socket.close_code == 1013
            assert await first.transcribe(said) == await second.transcribe(said) == words(3)
        async with server.connect(turn_detection=None) as fourth:
            assert await fourth.transcribe(said) == words(3)
        assert await server.metric("antiphon_refusals_total", reason="server_full") == 1


@contextlib.asynccontextmanager
async def overloaded(server):
    async def hog():
        while True:
            time.sleep(0.1)
            await asyncio.sleep(0)

    hogging = asyncio.create_task(hog())
    try:
        async with asyncio.timeout(60):
            while not server.service.admission.loop_lag.is_high:
                await asyncio.sleep(0)
        yield
    finally:
        hogging.cancel()


async def first_event(server, **query):
    async with server.open_socket(**query) as socket:
        return await Caller(socket).receive()


def engine_for(conversations, streams, *, replies=True):
    recogniser = ScriptedRecogniser()
    recogniser.max_conversations, recogniser.max_streams = conversations, streams
    return Cascade("test", recogniser, ScriptedModel() if replies else None, None, detector())


@pytest.mark.parametrize(
    ("flags", "replies", "streams", "conversations"),
    [
        ((), True, 0, 48),
        ((), True, 1, 41),
        ((), True, 7, 0),
        ((), False, 1, 6),
        (("--max-sessions", "10"), True, 8, 2),
    ],
)
async def test_a_stream_takes_the_room_of_several_conversations(
    flags, replies, streams, conversations
):
    async with (
        serving(*flags, engine=engine_for(48, 7, replies=replies)) as server,
        contextlib.AsyncExitStack() as callers,
    ):
        for query in [{"intent": "transcription"}] * streams + [{}] * conversations:
            await callers.enter_async_context(server.connect(**query))
        assert (await first_event(server))["error"]["code"] == "server_full"


async def test_a_session_that_changes_its_type_is_counted_again():
    async with serving(engine=engine_for(4, 1)) as server:
        async with server.connect() as caller:
            refusal = (await first_event(server, intent="transcription"))["error"]["message"]
            assert "at most 4 sessions, or 1 that only transcribe" in refusal
            await caller.update(type="transcription")
            assert (await first_event(server))["error"]["code"] == "server_full"
        await gauge_reaches(server, "antiphon_sessions", 0)
        assert server.service.admission.free_places() == 4


async def test_a_server_short_of_cpu_refuses_new_callers_until_it_recovers(monkeypatch):
    monkeypatch.setattr(admission, "_CROWD_SESSIONS", 1)
    monkeypatch.setattr(loop_lag, "STRAIN_MEMORY_S", 1)
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as admitted:
        async with overloaded(server):
            error = (await first_event(server))["error"]
            assert (error["code"], "CPU" in error["message"]) == ("server_full", True)
        assert await admitted.transcribe(speech(words(2), 24_000)) == words(2)
        async with asyncio.timeout(60):
            while (await first_event(server))["type"] != "session.created":
                pass


@pytest.mark.parametrize(("crowd", "flags"), [(1, ("--max-sessions", "9")), (2, ())])
async def test_a_late_loop_refuses_no_one_under_a_given_limit_or_without_a_crowd(
    monkeypatch, crowd, flags
):
    monkeypatch.setattr(admission, "_CROWD_SESSIONS", crowd)
    async with serving(*INSTANT, *flags) as server, server.connect(), overloaded(server):
        assert (await first_event(server))["type"] == "session.created"


async def test_a_caller_that_stops_reading_is_closed_and_slows_no_one():
    async with serving("--llm-max-model-len", "100000", *INSTANT, unread_s=1) as server:
        async with server.connect() as deaf, server.connect(turn_detection=None) as other:
            runner = server.service.find_session(deaf.events[0]["session"]["id"])
            [transport] = runner.transports
            await deaf.type("sim:words=50000")
            deaf.socket.transport.pause_reading()
            await deaf.send("response.create")
            async with asyncio.timeout(60):
                while runner.ending is None:
                    assert await other.transcribe(speech(words(2), 24_000)) == words(2)
                    assert transport._outbox.unsent_bytes < 2 * REPLY_HIGH_WATER_BYTES
            assert "read nothing for 1 s" in runner.ending.reason
            deaf.socket.transport.abort()
        assert await server.metric("antiphon_sessions") == 0


async def test_a_ping_is_answered_while_audio_waits_for_the_engine():
    stalled = ("--sim-options", '{"fault": "stall", "deadline_s": 500}', "--max-model-len", "64")
    async with serving(*stalled) as server, server.connect(turn_detection=None) as caller:
        await caller.say(speech(words(200), 24_000))
        await asyncio.wait_for(await caller.socket.ping(), 60)
        assert await server.metric("antiphon_engine_lag_seconds") < 20


@pytest.mark.long
async def test_a_fast_sender_outlasts_pings_whose_answers_queue_behind_its_audio(monkeypatch):
    monkeypatch.setattr(socket_protocol, "MAX_READ_AHEAD_BYTES", 50_000)
    options = ("--sim-options", '{"step_ms": 4}', "--max-model-len", "128")
    async with (
        serving(*options, ping_s=0.5) as server,
        server.connect(turn_detection=None) as caller,
    ):
        sending = asyncio.create_task(caller.say(speech(words(150), 24_000)))
        while not sending.done():
            await caller.sync()
        assert await caller.transcribe(b"") == words(150)


async def test_metrics_count_turns_and_replies():
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as caller:
        await caller.transcribe(speech(words(2), 24_000))
        await caller.respond()
        for name in (
            "sessions",
            "turns_total",
            "responses_total",
            "commit_to_final_seconds_count",
            "first_audio_seconds_count",
            "engine_healthy",
        ):
            assert await server.metric(f"antiphon_{name}") == 1, name
        assert 0 < await server.metric("antiphon_commit_to_final_seconds_sum") < 60
