"""Every deadline of a session, at its default length, on virtual time."""

import asyncio

import pytest

from antiphon_server.session.errors import Refused
from antiphon_server.setup.config import Timeouts
from tests.support.server import COMPLETED, FAILED
from tests.support.sim_speech import silence, speech, words
from tests.support.virtual_time import come_back, connect, in_memory, now_s, on_virtual_time

DEFAULTS = Timeouts()
RATE_HZ = 24_000
COMMIT = "input_audio_buffer.commit"
STALLED = {"fault": "stall", "deadline_s": 5000}


def after(delay_s):
    """A runner looks at its deadlines once a second."""
    return pytest.approx(delay_s + 0.5, abs=0.51)


@on_virtual_time
async def test_an_idle_session_is_closed_with_the_limit_and_its_open_turn_is_reported():
    async with in_memory() as service:
        caller = await connect(service, turn_detection=None)
        await caller.say(speech(words(2), RATE_HZ))
        error = (await caller.until("error", deadline_s=1000))["error"]
        assert now_s() == after(DEFAULTS.idle_s)
        assert (await caller.closed).code == 1000
    assert (error["code"], "900 s" in error["message"]) == ("session_expired", True)
    assert len(caller.all(FAILED)) == 1


@on_virtual_time
async def test_a_heartbeat_or_a_reply_under_way_puts_off_the_idle_timeout():
    async with in_memory({"token_ms": 1000}, idle_s=10) as service:
        caller = await connect(service)
        for _ in range(3):
            await asyncio.sleep(8)
            await caller.sync()
        await caller.type("sim:words=30")
        assert (await caller.respond())["status"] == "completed"
        replied_at_s = now_s()
        assert replied_at_s > 24 + 20
        await caller.closed
        assert now_s() - replied_at_s == pytest.approx(10, abs=1.01)


@on_virtual_time
async def test_a_caller_whose_audio_waits_for_the_engine_is_not_idle():
    async with in_memory(STALLED, idle_s=10) as service:
        caller = await connect(service, turn_detection=None)
        await caller.say(speech(words(1000), RATE_HZ), chunk_bytes=48_000)
        await asyncio.sleep(60)
        assert caller.link.has_waiting and not caller.closed.done()


@on_virtual_time
async def test_a_dropped_caller_may_come_back_within_the_grace_period_and_is_not_idle_meanwhile():
    async with in_memory(idle_s=10) as service:
        first = await connect(service, extensions=True)
        first.leave(on_purpose=False)
        await asyncio.sleep(DEFAULTS.resume_grace_s - 0.1)
        second = come_back(service, first)
        await second.until("session.resumed")
        await asyncio.sleep(9)
        await second.sync()


@pytest.mark.parametrize(("on_purpose", "held_s"), [(False, DEFAULTS.resume_grace_s), (True, 0)])
@on_virtual_time
async def test_the_slot_returns_after_the_grace_period_or_on_hanging_up(on_purpose, held_s):
    async with in_memory() as service:
        first = await connect(service, extensions=True)
        await first.say(speech(words(20), RATE_HZ))
        first.leave(on_purpose=on_purpose)
        await asyncio.wait(service._tasks)
        assert now_s() == pytest.approx(held_s)
        with pytest.raises(Refused) as refusal:
            await come_back(service, first).closed
        assert refusal.value.code == "session_resume_expired"
        assert not service.metrics.registry.get_sample_value(
            "antiphon_turns_total", {"status": "failed"}
        )


@pytest.mark.parametrize("extensions", [False, True])
@on_virtual_time
async def test_a_caller_that_reads_nothing_loses_its_socket(extensions):
    async with in_memory() as service:
        caller = await connect(service, extensions=extensions, room=1)
        await asyncio.sleep(7)
        for _ in range(2):
            await caller.send("session.heartbeat")
        close = await caller.closed
        assert now_s() == pytest.approx(7 + DEFAULTS.unread_s)
        assert (close.code, close.reason) == (1008, "The client read nothing for 30 s.")
        assert service.open_sessions == int(extensions)


@on_virtual_time
async def test_a_caller_that_reads_slowly_keeps_its_socket():
    async with in_memory() as service:
        caller = await connect(service, room=1)
        for _ in range(5):
            await caller.send("session.heartbeat")
        for _ in range(5):
            await asyncio.sleep(DEFAULTS.unread_s - 1)
            await caller.until("session.heartbeat_ack")
        assert not caller.closed.done()


@pytest.mark.parametrize(
    ("sim", "outcome", "share"), [({}, COMPLETED, 0.5), (STALLED, FAILED, 1)], ids=["ok", "stuck"]
)
@on_virtual_time
async def test_a_drain_commits_an_open_turn_at_half_time_and_fails_it_at_the_end(
    sim, outcome, share
):
    async with in_memory(sim) as service:
        talking, resting = await connect(service, turn_detection=None), await connect(service)
        await talking.say(speech(words(3), RATE_HZ))
        await talking.sync()
        draining = asyncio.create_task(service.drain())
        assert ((await resting.closed).code, now_s()) == (1012, pytest.approx(0))
        assert (await talking.until(COMPLETED, FAILED))["type"] == outcome
        assert (await talking.closed).code == 1012
        await draining
        assert now_s() == after(share * DEFAULTS.drain_s)


@on_virtual_time
async def test_a_drain_does_not_wait_long_for_a_caller_to_read_its_last_events():
    async with in_memory() as service:
        caller = await connect(service, room=1)
        for _ in range(3):
            await caller.send("session.heartbeat")
        await asyncio.sleep(1)
        await service.drain()
        assert ((await caller.closed).code, now_s()) == (1012, pytest.approx(1 + 5))


@on_virtual_time
async def test_a_draft_that_never_comes_counts_as_unfinished():
    async with in_memory(STALLED) as service:
        caller = await connect(service, turn_detection={"type": "semantic_vad"})
        await caller.say(speech(words(2), RATE_HZ).tobytes() + silence(3, RATE_HZ).tobytes())
        stopped = await caller.until("input_audio_buffer.speech_stopped")
        assert now_s() == pytest.approx(10)
        assert stopped["audio_end_ms"] == pytest.approx(800 + 2000, abs=100)


@pytest.mark.parametrize(("eagerness", "wait_ms"), [("high", 500), ("auto", 800), ("low", 1600)])
@on_virtual_time
async def test_with_no_drafts_semantic_vad_has_a_fixed_wait_and_never_holds_up_input(
    eagerness, wait_ms
):
    async with in_memory({"drafts": False}) as service:
        detection = {"type": "semantic_vad", "eagerness": eagerness, "create_response": False}
        caller = await connect(service, turn_detection=detection)
        await caller.say(speech(words(2), RATE_HZ).tobytes() + silence(3, RATE_HZ).tobytes())
        stopped = await caller.until("input_audio_buffer.speech_stopped")
        assert (await caller.until(COMPLETED))["transcript"] == words(2)
        assert now_s() == pytest.approx(0, abs=0.1)
        assert stopped["audio_end_ms"] == pytest.approx(800 + wait_ms, abs=100)


@on_virtual_time
async def test_paced_audio_then_a_wait_then_a_commit_completes_once():
    async with in_memory({"step_ms": 1, "deadline_s": 0.5}) as service:
        caller = await connect(service, turn_detection=None)
        for word in words(5).split():
            await caller.say(speech(word, RATE_HZ))
            await asyncio.sleep(0.4)
        await asyncio.sleep(5)
        await caller.send(COMMIT)
        await caller.until(COMPLETED, FAILED)
        await caller.sync()
    assert [event["transcript"] for event in caller.all(COMPLETED)] == [words(5)]
    assert not caller.all(FAILED)


@pytest.mark.parametrize("commits_first", [True, False])
@on_virtual_time
async def test_a_caller_may_send_nothing_for_longer_than_any_engine_deadline(commits_first):
    async with in_memory() as service:
        caller = await connect(service, turn_detection=None)
        await caller.say(speech(words(4), RATE_HZ))
        if commits_first:
            await caller.send(COMMIT)
            await caller.until(COMPLETED)
        await asyncio.sleep(90)
        await caller.transcribe(speech(words(4, start=4), RATE_HZ))
    assert " ".join(event["transcript"] for event in caller.all(COMPLETED)) == words(8)
