"""The player, on virtual time."""

import asyncio

import numpy as np
import pytest

from antiphon_server.transports.media.player import RealtimePlayer
from tests.support.virtual_time import now_s, on_virtual_time

RATE_HZ = 1000


def ramp(count):
    return np.arange(1, count + 1, dtype=np.int16)


@on_virtual_time
async def test_replies_play_whole_and_in_turn_in_real_time():
    player = RealtimePlayer(RATE_HZ)
    player.add("a", ramp(50)[:25])
    player.add("b", ramp(20))
    player.add("a", ramp(50)[25:])
    frames = [await player.next_frame() for _ in range(5)]
    assert [frame.reply_id for frame in frames] == ["a", "a", "a", "b", None]
    played = np.concatenate([frame.samples for frame in frames]).tolist()
    assert played == [*ramp(50), *[0] * 10, *ramp(20), *[0] * 20]
    assert now_s() == pytest.approx(0.08)


@on_virtual_time
async def test_a_long_reply_waits_and_clearing_says_what_was_played():
    player = RealtimePlayer(RATE_HZ)
    player.add("a", ramp(5000))
    player.add("b", ramp(20))
    player.add("kept", ramp(20))
    waiting = asyncio.create_task(player.wait_for_room())
    for _ in range(7):
        await player.next_frame()
    assert not waiting.done()
    assert player.clear(keep={"kept"}) == {"a": 140, "b": 0}
    await asyncio.wait_for(waiting, 0.001)
    assert (await player.next_frame()).reply_id == "kept"


@on_virtual_time
async def test_a_stall_is_not_made_up_in_a_burst():
    player = RealtimePlayer(RATE_HZ)
    await asyncio.sleep(2)
    for _ in range(11):
        await player.next_frame()
    assert now_s() == pytest.approx(2.2)
