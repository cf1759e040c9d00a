"""A caller whose socket drops comes back with nothing lost or doubled."""

import asyncio
import contextlib

import pytest

from antiphon_server.transports.common import outbox
from tests.support.server import INSTANT, Caller, serving
from tests.support.sim_speech import speech, words


def credentials(caller):
    created = caller.events[0]
    return {"session_id": created["session"]["id"], "resume_token": created["resume_token"]}


@contextlib.asynccontextmanager
async def returning(server, last_seq=1, **request):
    async with server.open_socket(extensions=1, resume=1) as socket:
        caller = Caller(socket)
        await caller.send("session.resume", last_received_server_event_seq=last_seq, **request)
        await caller.receive()
        yield caller


async def test_a_turn_cut_in_half_is_finished_from_the_byte_that_the_server_names():
    data = speech(words(8), 24_000).tobytes()
    async with serving("--max-sessions", "1", *INSTANT) as server:
        async with server.connect(turn_detection=None, extensions=1) as first:
            await first.say(data[:50_001], chunk_bytes=7001)
            await first.sync()
            await first.say(data[50_001:90_000], chunk_bytes=7001)
            first.socket.transport.abort()
        async with returning(server, **credentials(first)) as second:
            resumed = second.events[0]
            assert 50_001 <= resumed["input_audio_bytes_received"] <= 90_000
            assert await second.transcribe(data[resumed["input_audio_bytes_received"] :]) == words(
                8
            )
    numbers = [event["server_event_seq"] for event in second.events[1:]]
    assert numbers == list(range(2, 2 + len(numbers)))
    assert second.events[1 : len(first.events)] == first.events[1:]


async def test_a_reply_cut_in_half_arrives_whole():
    async with serving(*INSTANT) as server:
        async with server.connect(extensions=1) as first:
            await first.type("sim:words=100")
            await first.send("response.create")
            last = await first.until("response.output_audio.delta")
            first.socket.transport.abort()
        async with returning(server, last["server_event_seq"], **credentials(first)) as second:
            reply_id = (await second.until("response.done"))["response"]["id"]
    assert len(first.reply_audio(reply_id) + second.reply_audio(reply_id)) == 100 * 9600


async def test_the_token_rotates_and_the_older_socket_is_closed():
    async with serving() as server, server.connect(extensions=1) as first:
        async with returning(server, **credentials(first)) as second:
            await first.socket.wait_closed()
            assert first.socket.close_code == 4000
            assert second.events[0]["resume_token"] != credentials(first)["resume_token"]
            async with returning(server, **credentials(first)) as third:
                assert third.events[0]["error"]["code"] == "invalid_resume_token"
            await second.sync()


async def test_a_resume_whose_answer_was_lost_may_be_repeated_until_the_client_speaks():
    async with serving() as server, server.connect(extensions=1) as first:
        [transport] = server.service.find_session(credentials(first)["session_id"]).transports
        for speaks in (False, True):
            async with returning(server, **credentials(first)) as again:
                assert again.events[0]["type"] == "session.resumed"
                if speaks:
                    await again.sync()
                released = transport._connection.released
                again.socket.transport.abort()
                await released
        async with returning(server, **credentials(first)) as late:
            assert late.events[0]["error"]["code"] == "invalid_resume_token"


async def test_resume_also_works_as_the_first_event_of_an_ordinary_socket():
    async with serving() as server:
        async with server.connect(extensions=1) as first:
            first.socket.transport.abort()
        async with server.connect(extensions=1) as second:
            await second.send(
                "session.resume", last_received_server_event_seq=1, **credentials(first)
            )
            assert (await second.receive())["session_id"] == credentials(first)["session_id"]
            assert await server.metric("antiphon_sessions") == 1


async def test_a_stock_session_has_no_token_and_cannot_be_taken_over():
    async with serving() as server, server.connect() as stock:
        assert not {"resume_token", "server_event_seq"} & stock.events[0].keys()
        async with returning(
            server, session_id=stock.events[0]["session"]["id"], resume_token=""
        ) as other:
            assert other.events[0]["error"]["code"] == "invalid_resume_token"


async def test_hanging_up_ends_the_session_with_no_grace_period():
    async with serving("--resume-grace", "600") as server:
        async with server.connect(extensions=1) as first:
            sessions = set(server.service._tasks)
            await first.say(speech(words(20), 24_000))
        await asyncio.wait_for(asyncio.wait(sessions), 60)
        async with returning(server, **credentials(first)) as second:
            assert second.events[0]["error"]["code"] == "session_resume_expired"


@pytest.mark.parametrize("last_seq", [1, 999])
async def test_events_that_cannot_be_replayed_are_refused_and_not_skipped(last_seq, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_JOURNAL_BYTES", 20_000)
    async with serving(*INSTANT) as server, server.connect(extensions=1) as first:
        await first.type("sim:words=10")
        await first.respond()
        async with returning(server, last_seq, **credentials(first)) as second:
            assert second.events[0]["error"]["code"] == "session_resync_required"
        await first.sync()
