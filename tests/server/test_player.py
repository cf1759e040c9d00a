"""The real-time player, on virtual time."""

import asyncio

import numpy as np
import pytest

from antiphon_server.session import events
from antiphon_server.transports.media.player import RealtimePlayer
from tests.support.virtual_time import now_s, on_virtual_time

RATE_HZ = 1000


def ramp(count):
    return np.arange(1, count + 1, dtype=np.int16)


def player_of(*chunks):
    player = RealtimePlayer(RATE_HZ)
    for reply_id, samples in chunks:
        player.add(reply_id, samples.tobytes())
    return player


@on_virtual_time
async def test_replies_play_whole_and_in_turn_in_real_time():
    player = player_of(("a", ramp(50)[:25]), ("b", ramp(20)), ("a", ramp(50)[25:]))
    frames = [await player.next_frame() for _ in range(5)]
    reports = [played and (played.response_id, played.played_ms) for _, played in frames]
    assert reports == [("a", 20), ("a", 40), ("a", 50), ("b", 20), None]
    played = np.concatenate([frame.samples for frame in frames]).tolist()
    assert played == [*ramp(50), *[0] * 10, *ramp(20), *[0] * 20]
    assert now_s() == pytest.approx(0.08)


@on_virtual_time
async def test_a_long_reply_waits_until_it_is_cleared_and_the_next_then_plays():
    player = player_of(("a", ramp(5000)), ("b", ramp(20)))
    waiting = asyncio.create_task(player.wait_for_room())
    for _ in range(7):
        await player.next_frame()
    assert not waiting.done()
    player.on_event(events.OutputCleared("a"))
    await asyncio.wait_for(waiting, 0.001)
    assert (await player.next_frame()).played.response_id == "b"


@on_virtual_time
async def test_a_stall_is_not_made_up_in_a_burst():
    player = player_of()
    await asyncio.sleep(2)
    for _ in range(11):
        await player.next_frame()
    assert now_s() == pytest.approx(2.2)
