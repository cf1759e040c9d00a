"""Whatever one caller or one back end does, the others go on, and everything is given back."""

import asyncio
import contextlib

import pytest

from tests.support.backends import Backend, Reply, Speech
from tests.support.server import COMPLETED, DEADLINE_S, DELTA, FAILED, server_process
from tests.support.sim_server import RATE_HZ, gauge_reaches, reply_text, sim_flags, simulating
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import connect, in_memory, on_virtual_time

AUDIO = "response.output_audio.delta"
COMMIT = "input_audio_buffer.commit"


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


def remote(backend):
    return "--llm-url", backend.url, "--tts-url", backend.url


async def test_a_caller_who_vanishes_in_mid_word_is_released_and_disturbs_no_one():
    said = speech(words(10), RATE_HZ)
    async with (
        simulating() as server,
        server.connect(turn_detection=None) as stays,
        server.connect(turn_detection=None) as goes,
    ):
        await stays.say(said[:50_000])
        await goes.say(speech(words(10, start=30), RATE_HZ)[:50_000])
        await asyncio.gather(stays.until(DELTA), goes.until(DELTA))
        assert await server.metric("antiphon_engine_requests") == 2

        goes.socket.transport.abort()
        await gauge_reaches(server, "antiphon_engine_requests", 1)
        assert await server.metric("antiphon_sessions") == 1
        assert await stays.transcribe(said[50_000:]) == words(10)


@pytest.mark.long
async def test_an_hour_on_one_socket_grows_neither_memory_nor_lag():
    words_a_minute = 150
    # The model's delay, and what is held back in search of a pause before a rollover.
    most_words_behind = 18
    with server_process("--engine", "sim", *sim_flags()) as server:
        async with server.connect(turn_detection=None, rate_hz=16_000, check=False) as caller:
            heard, resident_bytes = [], {}
            for minute in range(1, 61):
                said = words(words_a_minute, start=(minute - 1) * words_a_minute)
                await caller.say(speech(said), chunk_bytes=32_000)
                while len(heard) < minute * words_a_minute - most_words_behind:
                    heard += (await caller.until(DELTA))["delta"].split()
                if minute in (15, 60):
                    resident_bytes[minute] = await server.metric("process_resident_memory_bytes")
            await caller.send(COMMIT)
            assert (await caller.until(COMPLETED))["transcript"] == words(60 * words_a_minute)
    # Keeping the audio would add 86 MB.
    assert resident_bytes[60] - resident_bytes[15] < 8e6


@pytest.mark.parametrize("fault", ["no_final", "stall"])
async def test_a_recogniser_that_never_finishes_fails_the_turn_once(fault):
    async with (
        simulating(fault=fault, fault_count=1, deadline_s=0.5) as server,
        server.connect(turn_detection=None) as caller,
    ):
        await caller.say(speech(words(5), RATE_HZ))
        await caller.send(COMMIT)
        assert (await caller.until(COMPLETED, FAILED))["error"]["code"] == "transcription_timeout"
        assert await caller.transcribe(speech(words(3, 7), RATE_HZ)) == words(3, 7)
        assert await server.metric("antiphon_engine_requests") == 0
    assert len(caller.all(FAILED)) == len(caller.all(COMPLETED)) == 1


@on_virtual_time
async def test_a_dead_engine_is_reported_restarted_and_given_the_turn_again():
    async with in_memory({"fault": "die", "fault_after_s": 2, "fault_count": 1}) as service:
        caller = await connect(service, turn_detection=None)
        await caller.say(speech(words(12), RATE_HZ))
        await asyncio.sleep(0.01)
        assert service.unhealthy().code == "engine_unavailable"
        await caller.send(COMMIT)
        assert (await caller.until(COMPLETED, FAILED))["transcript"] == words(12)
        assert service.unhealthy() is None
        assert service.metrics.registry.get_sample_value("antiphon_engine_restarts_total") == 1


async def test_the_next_caller_gets_nothing_of_one_who_left_in_mid_reply(backend):
    backend.replies += [Reply("A secret for the first.", endless=True), Reply("For the second.")]
    async with simulating(*remote(backend), "--max-sessions", "1") as server:
        async with server.connect() as first:
            await first.type("My secret")
            await first.send("response.create")
            await first.until(AUDIO)
            first.socket.transport.abort()
        await gauge_reaches(server, "antiphon_sessions", 0)
        async with server.connect() as second:
            await second.type("Hello")
            response = await second.respond()
        await backend.until(lambda: backend.open_requests == 0)
    assert reply_text(response) == "For the second."
    assert {event["response_id"] for event in second.all(AUDIO)} == {response["id"]}
    assert len(second.reply_audio(response["id"])) == 2 * 3 * RATE_HZ // 4
    assert "secret" not in str(second.events) + str(backend.chat_requests[-1])


@pytest.mark.parametrize(
    ("reply", "voice", "code"),
    [
        (Reply("Never said.", stall_after=0), None, "reply_timeout"),
        (Reply("Half of it. Then no more.", stall_after=4), None, "reply_timeout"),
        (Reply("Half of it. Then no more.", drop_after=4), None, "llm_"),
        (Reply(status=400), None, "llm_"),
        (Reply("Unsaid."), Speech(stall_after=1), "reply_timeout"),
        (Reply("Unsaid."), Speech(status=401), "tts_"),
    ],
)
async def test_a_failing_back_end_fails_one_response_and_the_next_works(
    backend, reply, voice, code
):
    backend.replies.append(reply)
    async with simulating(*remote(backend), deadline_s=1) as server, server.connect() as caller:
        backend.speeches += [voice] if voice else []
        await caller.type("Hello")
        response = await caller.respond()
        assert response["status"] == "failed"
        assert response["status_details"]["error"]["code"].startswith(code)
        await backend.until(lambda: backend.open_requests == 0)

        await caller.type("Again")
        assert (await caller.respond())["status"] == "completed"
    assert len(caller.all("response.created")) == len(caller.all("response.done")) == 2


async def test_peers_that_stop_answering_pings_give_their_slots_back():
    async with (
        simulating("--max-sessions", "3", timeouts={"ping_s": 0.5}) as server,
        contextlib.AsyncExitStack() as stack,
    ):
        callers = [
            await stack.enter_async_context(server.connect(turn_detection=None)) for _ in range(3)
        ]
        for caller in callers:
            await caller.say(speech(words(4), RATE_HZ))
            await caller.until(DELTA)
        assert server.service.open_sessions == server.service.engine.stats().open_requests == 3
        for caller in callers:
            caller.socket.transport.pause_reading()
            stack.callback(caller.socket.transport.abort)

        await gauge_reaches(server, "antiphon_sessions", 0)
        await gauge_reaches(server, "antiphon_engine_requests", 0)
        async with server.connect(turn_detection=None) as caller:
            assert await caller.transcribe(speech(words(2), RATE_HZ)) == words(2)


@pytest.mark.long
async def test_two_hundred_cancelled_replies_leave_no_task_and_no_connection(backend):
    backend.default_reply = Reply("One. Two. Three. Four.", stall_after=3)
    async with simulating(*remote(backend)) as server, server.connect(check=False) as caller:
        backend.default_speech = Speech(stall_after=1)
        await caller.type("Talk")
        tasks, connections = asyncio.all_tasks(), backend.open_connections
        for number in range(200):
            await caller.send("response.create")
            # Cancel before, during and after each back end's connecting.
            for _ in range(number % 25):
                await asyncio.sleep(0)
            if number % 4 > 1:
                await caller.until(AUDIO if number % 4 == 2 else "response.created")
            await caller.send("response.cancel")
            assert (await caller.until("response.done"))["response"]["status"] == "cancelled"
        # A request that is cancelled as it connects is closed after its response.done.
        while closing := asyncio.all_tasks() - tasks:
            _, stuck = await asyncio.wait(closing, timeout=DEADLINE_S)
            assert not stuck
        await backend.until(
            lambda: backend.open_requests == 0 and backend.open_connections <= connections
        )
        await caller.sync()
        assert asyncio.all_tasks() == tasks
