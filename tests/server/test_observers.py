"""What an observer of a session is given."""

import asyncio
import contextlib

import pytest

from antiphon_server.runtime.runner import SHUTDOWN
from antiphon_server.runtime.service import Service
from antiphon_server.session.events import Cleared
from antiphon_server.setup.config import Config
from tests.support.virtual_time import connect, on_virtual_time


@on_virtual_time
async def test_an_observer_gets_each_event_with_its_time_in_the_session():
    seen = []
    service = Service(Config(engine="sim"), observers=[lambda _: seen.append])
    async with contextlib.aclosing(service):
        await service.start()
        await asyncio.sleep(5)
        caller = await connect(service)
        await asyncio.sleep(2)
        await caller.send("input_audio_buffer.clear")
        await asyncio.sleep(1)
        await service.drain()
    assert seen == [(Cleared(), pytest.approx(2)), (SHUTDOWN, pytest.approx(3))]
