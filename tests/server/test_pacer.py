"""The pacer, on virtual time."""

import asyncio

import numpy as np
import pytest

from antiphon_server.transports.pacer import Pacer
from tests.support.virtual_time import now_s, on_virtual_time

RATE_HZ = 1000


def ramp(count):
    return np.arange(1, count + 1, dtype=np.int16)


@on_virtual_time
async def test_replies_play_whole_and_in_turn_in_real_time():
    pacer = Pacer(RATE_HZ)
    pacer.add("a", ramp(50)[:25])
    pacer.add("b", ramp(20))
    pacer.add("a", ramp(50)[25:])
    frames = [await pacer.next_frame() for _ in range(5)]
    assert [frame.reply_id for frame in frames] == ["a", "a", "a", "b", None]
    played = np.concatenate([frame.samples for frame in frames]).tolist()
    assert played == [*ramp(50), *[0] * 10, *ramp(20), *[0] * 20]
    assert now_s() == pytest.approx(0.08)


@on_virtual_time
async def test_a_long_reply_waits_and_clearing_says_what_was_played():
    pacer = Pacer(RATE_HZ)
    pacer.add("a", ramp(5000))
    pacer.add("b", ramp(20))
    pacer.add("kept", ramp(20))
    waiting = asyncio.create_task(pacer.wait_for_room())
    for _ in range(7):
        await pacer.next_frame()
    assert not waiting.done()
    assert pacer.clear(keep={"kept"}) == {"a": 140, "b": 0}
    await asyncio.wait_for(waiting, 0.001)
    assert (await pacer.next_frame()).reply_id == "kept"


@on_virtual_time
async def test_a_stall_is_not_made_up_in_a_burst():
    pacer = Pacer(RATE_HZ)
    await asyncio.sleep(2)
    for _ in range(11):
        await pacer.next_frame()
    assert now_s() == pytest.approx(2.2)
