"""Admission when the language model or the voice falls behind. All on virtual time."""

import asyncio
import contextlib
import dataclasses
import os
import random

import pytest

from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.sim.chat import SimChat
from antiphon_engine.sim.voice import SimVoice
from antiphon_server.hosting.workers.load_table import Load, LoadTable
from antiphon_server.hosting.workers.shared_limit import SharedLimitService
from antiphon_server.runtime.admission.reply_waits import ReplyWaits
from antiphon_server.setup.config import Config
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import connect, in_memory, on_virtual_time

PARTS = {"voice": (SimVoice, "speak"), "language model": (SimChat, "generate")}


def slow_down(monkeypatch, part, seconds, places):
    """The part takes this long to begin, for so many requests at a time."""
    owner, name = PARTS[part]
    produce, turns = getattr(owner, name), asyncio.Semaphore(places)

    async def slowly(*args):
        async with turns:
            await asyncio.sleep(seconds)
        async with contextlib.aclosing(produce(*args)) as outputs:
            async for output in outputs:
                yield output

    monkeypatch.setattr(owner, name, slowly)


async def answer(caller):
    assert (await caller.respond(max_output_tokens=1))["status"] == "incomplete"


async def rush(callers):
    """A quiet spell, and then everyone at once."""
    for caller in callers[:20]:
        await answer(caller)
    await asyncio.sleep(11)
    await asyncio.gather(*map(answer, callers))


@pytest.mark.parametrize("part", PARTS)
@on_virtual_time
async def test_late_replies_keep_new_callers_out_until_they_have_passed(monkeypatch, part):
    slow_down(monkeypatch, part, 0.05, places=1)
    async with in_memory() as service:
        callers = [await connect(service) for _ in range(64)]
        assert service.refusal() is None
        await rush(callers)
        refusal = service.refusal()
        assert refusal.code == "server_full" and "language model or voice" in str(refusal)
        await answer(callers[0])

        with monkeypatch.context() as given:
            given.setattr(service, "config", dataclasses.replace(service.config, max_sessions=99))
            assert service.refusal() is None

        await asyncio.sleep(11)
        await connect(service)


@pytest.mark.parametrize(
    ("sessions", "seconds", "places"), [(64, 3, 64), (63, 0.05, 1)], ids=["slow", "small"]
)
@on_virtual_time
async def test_a_slow_back_end_with_room_or_a_small_server_refuses_no_one(
    monkeypatch, sessions, seconds, places
):
    slow_down(monkeypatch, "language model", seconds, places)
    async with in_memory() as service:
        await rush([await connect(service) for _ in range(sessions)])
        assert service.refusal() is None


@on_virtual_time
async def test_the_wait_for_a_turns_transcript_counts_once_towards_its_reply(monkeypatch):
    waits_s, begin = [], ReplyWaits.begin
    monkeypatch.setattr(ReplyWaits, "begin", lambda *args: waits_s.append(args[-1]) or begin(*args))
    async with in_memory({"step_ms": 20, "step_ms_per_stream": 0}) as service:
        caller = await connect(service, turn_detection=None)
        await caller.transcribe(speech(words(2), 24_000))
        await answer(caller)
        await answer(caller)
    assert waits_s[0] > 17 * 0.02 and waits_s[1] == 0


@on_virtual_time
async def test_workers_judge_by_each_others_replies(monkeypatch):
    slow_down(monkeypatch, "voice", 0.05, places=1)
    # Heartbeats are on the wall's clock.
    monkeypatch.setattr(Load, "is_stale", False)
    config, loads = Config(engine="sim", workers=2), LoadTable.create(2)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, loads.fd)
        busy, idle = (SharedLimitService(config, ModelHosts(), None, n, loads) for n in range(2))
        for service in (busy, idle):
            stack.push_async_callback(service.aclose)
            await service.start()
        await rush([await connect(busy) for _ in range(64)])
        busy.post()
        assert "language model or voice" in str(idle.refusal())
        monkeypatch.setattr(Load, "is_stale", True)
        assert idle.refusal() is None


async def reply(waits, session_id, wait_s):
    on_first_audio = waits.begin(session_id)
    await asyncio.sleep(wait_s)
    on_first_audio()


async def crowd(waits, waits_s):
    await asyncio.gather(*(reply(waits, str(n), wait_s) for n, wait_s in enumerate(waits_s)))


@pytest.mark.parametrize(
    ("quiet_s", "recent_s", "late"),
    [
        ([0.1] * 20, [0.1] * 92 + [1] * 8, False),
        ([0.1] * 20, [0.1] * 90 + [1] * 10, True),
        ([0.1] * 20, [0.1] * 33 + [1] * 7, False),
        ([0.01] * 20, [0.01] * 31 + [0.22] * 60, False),
        ([0.01] * 20, [0.01] * 31 + [0.25] * 60, True),
        ([2] * 20, [2] * 31 + [3] * 60, False),
        ([2] * 20, [2] * 31 + [4] * 60, True),
        ([9] + [0.1] * 20, [0.1] * 31 + [1] * 60, True),
        ([0.1] * 128, [5] * 31, False),
    ],
)
@on_virtual_time
async def test_what_counts_as_late(quiet_s, recent_s, late):
    waits = ReplyWaits(list)
    for wait_s in quiet_s:
        await reply(waits, "early", wait_s)
    await asyncio.sleep(11)
    await crowd(waits, recent_s)
    assert waits.is_full_at(200) == late


@on_virtual_time
async def test_a_lull_lets_in_only_as_many_as_have_left():
    waits = ReplyWaits(list)
    await crowd(waits, [0.1] * 40 + [1] * 40)
    assert waits.is_full_at(80)
    for full in (True, True, False):
        await asyncio.sleep(11)
        await crowd(waits, [0.1] * 80)
        assert (waits.is_full_at(79), waits.is_full_at(80)) == (False, full)


@on_virtual_time
async def test_one_caller_cannot_shut_the_others_out():
    waits = ReplyWaits(list)
    await crowd(waits, [0.1] * 40)
    await asyncio.gather(*(reply(waits, "laborious", 5) for _ in range(100)))
    assert not waits.is_full_at(200)


@on_virtual_time
async def test_an_erratic_back_end_is_not_taken_for_an_overloaded_one():
    rng, waits = random.Random(0), ReplyWaits(list)
    for _ in range(5):
        await crowd(waits, [rng.uniform(0.2, 4) for _ in range(200)])
        assert not waits.is_full_at(200)
