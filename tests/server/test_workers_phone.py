"""Telephone calls on a server with workers, and how many one process takes."""

import asyncio
import contextlib

import pytest

from antiphon_server.runtime.admission.loop_lag import LoopLag
from tests.server.test_workers import fronting, never_late
from tests.support.phone import TWILIO_FLAGS, AsteriskCall, Busy, TwilioCall, webhook_receiver
from tests.support.placed_calls import accept, act_on, talk_and_refer
from tests.support.server import serving


@pytest.mark.long
async def test_calls_are_spread_and_every_request_about_one_reaches_its_worker(monkeypatch):
    async with (
        webhook_receiver() as webhooks,
        fronting(*TWILIO_FLAGS, *webhooks.flags, "--silence-timeout", "0") as (server, _),
        contextlib.AsyncExitStack() as stack,
    ):
        never_late(server, monkeypatch)
        asking = (server.request("POST", "/v1/phone/asterisk/calls") for _ in range(2))
        ids = [answer.text for answer in await asyncio.gather(*asking)]
        assert {call_id.split("_")[1] for call_id in ids} == {"w0", "w1"}, "before their sockets"

        calls = []
        for carrier in (AsteriskCall, TwilioCall, TwilioCall, AsteriskCall, AsteriskCall):
            calls.append(await stack.enter_async_context(carrier.dial(server)))
            assert (await webhooks.next()).data.call_id == calls[-1].id
        assert {call.id.split("_")[1] for call in calls} == {"w0", "w1"}
        *accepted, hung_up, rejected = calls
        for call in accepted:
            await accept(call)
        await act_on(rejected, "reject", status_code=486)
        assert await rejected.outcome() == ("reject", "486")
        await act_on(hung_up, "accept", type="realtime", instructions="a" * 200_000)
        await hung_up.answered()
        await act_on(hung_up, "hangup")
        assert await hung_up.outcome() == ("hangup",)
        for call in accepted:
            await talk_and_refer(call)
        assert server.service.open_sessions == 0, "the front held none"


async def test_a_process_that_runs_late_takes_sixteen_calls(monkeypatch):
    async with (
        webhook_receiver() as webhooks,
        serving(*webhooks.flags) as server,
        contextlib.AsyncExitStack() as stack,
    ):
        monkeypatch.setattr(LoopLag, "is_high", True)
        for _ in range(16):
            last = await stack.enter_async_context(AsteriskCall.connect(server))
            last.id = (await webhooks.next()).data.call_id
        with pytest.raises(Busy):
            await stack.enter_async_context(AsteriskCall.dial(server))
        async with AsteriskCall.connect(server) as with_no_id:
            await with_no_id.until(lambda: with_no_id.is_closed)
            assert with_no_id.socket.close_code == 1013
        await act_on(last, "reject")
        await last.outcome()
        await stack.enter_async_context(AsteriskCall.dial(server))
        await webhooks.next()
