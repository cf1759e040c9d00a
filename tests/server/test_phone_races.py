"""A telephone call's life on virtual time, so that its line can drop at any pass of the loop."""

import asyncio
import contextlib
import dataclasses

import pytest

from antiphon_server.agents.file import parse_agent
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.link import LinkClosed
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.phone.line import HungUp, Invitation
from antiphon_server.transports.phone.switchboard import Switchboard
from antiphon_server.transports.phone.webhook import IncomingCallWebhook
from antiphon_server.transports.realtime.session_object import initial_settings
from tests.support.phone import WEBHOOK_SECRET
from tests.support.virtual_time import in_memory, on_virtual_time

KEY = "default"


class DroppingLine:
    """Its writes fail once it has dropped, and its reader learns of that `lag` passes later."""

    frame_ms = 20

    def __init__(self, call_id, agent):
        self._invitation = Invitation(call_id, AudioFormat(), 0.5, agent, "", "", {}, ())
        self._has_dropped = False
        self._noticed = asyncio.Event()

    async def drop(self, after_passes, lag):
        await passes(after_passes)
        self._has_dropped = True
        await passes(lag)
        self._noticed.set()

    async def read_invitation(self):
        return self._invitation

    async def receive(self):
        if not self._noticed.is_set():
            await self._noticed.wait()
        raise LinkClosed(on_purpose=False)

    async def answer(self, *_):
        if self._has_dropped:
            raise LinkClosed(on_purpose=False)

    play = clear = answer


async def passes(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def accept(service, switchboard, call_id):
    await passes(2)
    if call := switchboard.find(call_id, KEY):
        with contextlib.suppress(Unavailable):
            await call.accept(initial_settings(service))


@pytest.mark.parametrize("agent", ["desk", None])
@on_virtual_time
async def test_a_caller_who_hangs_up_as_the_call_begins_leaves_nothing_behind(agent, monkeypatch):
    monkeypatch.setattr(IncomingCallWebhook, "send", lambda _: passes(0))
    webhook = {"webhook_url": "http://127.0.0.1:9", "webhook_secret": WEBHOOK_SECRET}
    async with in_memory() as service:
        service.config = dataclasses.replace(service.config, **webhook)
        service.agents.replace({"desk": parse_agent("desk", b"greeting: Hello.")})
        switchboard = Switchboard(service, CallDirectory(service))
        for after_passes in range(12):
            for lag in (0, 1, 8):
                line = DroppingLine(call_id := switchboard.offer_id(KEY), agent)
                work = [switchboard.serve(line, KEY), line.drop(after_passes, lag)]
                work += [] if agent else [accept(service, switchboard, call_id)]
                async with asyncio.timeout(1):
                    results = await asyncio.gather(*work, return_exceptions=True)
                assert [r for r in results if not isinstance(r, LinkClosed | None)] == []
                assert switchboard.read_outcome(call_id, KEY) == HungUp()
                assert (service.admission.callers, service.admission.call_weight) == (0, 0)
