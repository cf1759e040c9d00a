"""Telephone calls on a server with workers."""

import contextlib

import pytest

from tests.server.test_workers import fronting
from tests.support.phone import TWILIO_FLAGS, AsteriskCall, TwilioCall, webhook_receiver
from tests.support.placed_calls import accept, act_on, talk_and_refer


@pytest.mark.long
async def test_calls_are_spread_and_every_request_about_one_reaches_its_worker(monkeypatch):
    async with (
        webhook_receiver() as webhooks,
        fronting(*TWILIO_FLAGS, *webhooks.flags, "--silence-timeout", "0") as (server, _),
        contextlib.AsyncExitStack() as stack,
    ):
        # On a busy machine, either worker may be passed over for running late.
        read = server.front._loads.read
        monkeypatch.setattr(
            server.front._loads,
            "read",
            lambda: [load._replace(short_of_cpu=False, posted_at_s=1e18) for load in read()],
        )
        ids = [(await server.request("POST", "/v1/phone/asterisk/calls")).text for _ in range(2)]
        assert {call_id.split("_")[1] for call_id in ids} == {"w0", "w1"}, "before their sockets"

        calls = []
        for carrier in (AsteriskCall, TwilioCall, TwilioCall, AsteriskCall, AsteriskCall):
            calls.append(await stack.enter_async_context(carrier.dial(server)))
            assert (await webhooks.next()).data.call_id == calls[-1].id
        assert {call.id.split("_")[1] for call in calls} == {"w0", "w1"}
        *accepted, hung_up, rejected = calls
        for call in accepted:
            await accept(call)
            await talk_and_refer(call)
        await act_on(rejected, "reject", status_code=486)
        assert await rejected.outcome() == ("reject", "486")
        await act_on(hung_up, "accept", type="realtime", instructions="a" * 200_000)
        await hung_up.answered()
        await act_on(hung_up, "hangup")
        assert await hung_up.outcome() == ("hangup",)
        assert server.service.open_sessions == 0, "the front held none"
