"""From RTP packets to samples, whatever the line does to them. Real Opus, on virtual time."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

from antiphon_server.transports.webrtc.microphone import Microphone, Overrun
from antiphon_server.transports.webrtc.opus import CLOCK_HZ, Encoder
from tests.support.virtual_time import on_virtual_time

FRAME = 960
COUNT = 50


@pytest.fixture(scope="module")
def packets():
    """A second of a tone, over which both the sequence number and the timestamp wrap."""
    tone = (8000 * np.sin(np.arange(COUNT * FRAME) * 2 * np.pi * 300 / CLOCK_HZ)).astype(np.int16)
    encoder = Encoder(CLOCK_HZ)
    payloads = [bytes(*encoder.encode(frame)) for frame in tone.reshape(-1, FRAME)]
    return [
        (7, (index - 20) % 2**16, (index - 30) * FRAME % 2**32, payload)
        for index, payload in enumerate(payloads)
    ]


async def hear(packets, microphone=None, *, for_s=0.5):
    microphone, chunks = microphone or Microphone(), []
    for packet in packets:
        microphone.receive(*packet)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(for_s):
            while True:
                chunks.append(await microphone.read())
    return np.concatenate(chunks)


@on_virtual_time
async def test_order_and_repeats_change_nothing(packets):
    clean = await hear(packets)
    assert len(clean) == COUNT * FRAME
    shuffled = packets[1:] + packets[5:9]
    random.Random(0).shuffle(shuffled)
    assert np.array_equal(await hear([packets[0], *shuffled]), clean)


@pytest.mark.parametrize("damage", [None, b"", b"\xff"], ids=["lost", "empty", "broken"])
@on_virtual_time
async def test_a_gap_is_filled_with_sound_of_the_same_length(packets, damage):
    gaps = (19, 30, 31, COUNT - 2)
    damaged = [(*p[:3], damage) if index in gaps else p for index, p in enumerate(packets)]
    heard = await hear(packet for packet in damaged if packet[3] is not None)
    assert len(heard) == COUNT * FRAME
    assert all(heard.reshape(-1, FRAME)[index].std() > 100 for index in gaps)


@on_virtual_time
async def test_a_sender_that_stops_is_silent_and_the_clock_stays_true(packets):
    microphone = Microphone()
    before = await hear(packets[:25], microphone, for_s=6)
    assert len(before) > 2 * CLOCK_HZ and not before[25 * FRAME :].any()
    later = [(*p[:2], (p[2] + 6 * CLOCK_HZ) % 2**32, p[3]) for p in packets[25:]]
    assert len(before) + len(await hear(later, microphone)) == COUNT * FRAME + 6 * CLOCK_HZ


@on_virtual_time
async def test_a_sender_that_stops_after_a_pause_is_silent_within_a_second():
    encoder = Encoder(CLOCK_HZ)
    hush = [(7, n, n * FRAME, bytes(*encoder.encode(np.zeros(FRAME, np.int16)))) for n in range(20)]
    assert len(await hear(hush, for_s=1.15)) > 20 * FRAME


@on_virtual_time
async def test_a_word_that_is_held_up_for_three_seconds_stays_whole(packets):
    microphone = Microphone()
    parts = [await hear(packets[:25], microphone, for_s=3), await hear(packets[25:], microphone)]
    assert np.array_equal(np.concatenate(parts), await hear(packets))


@on_virtual_time
async def test_audio_that_was_only_held_up_is_kept(packets):
    microphone = Microphone()
    await hear(packets[:25], microphone, for_s=6)
    late = await hear(packets[25:], microphone)
    assert np.array_equal(late, (await hear(packets))[25 * FRAME :])


@on_virtual_time
async def test_a_new_source_follows_the_old_one(packets):
    replaced = [(8, 3 + index, index * FRAME, p[3]) for index, p in enumerate(packets[25:])]
    assert np.array_equal(await hear(packets[:25] + replaced), await hear(packets))


@on_virtual_time
async def test_a_backlog_past_the_limit_is_an_error_and_no_silent_loss(packets):
    with pytest.raises(Overrun):
        await hear((7, index, index * FRAME, packets[0][3]) for index in range(3001))
