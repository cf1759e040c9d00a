"""Telephone calls with no agent: OpenAI's webhook and call routes, driven by the `openai` SDK."""

import asyncio
import contextlib

import httpx
import openai
import pytest

from tests.support import webrtc
from tests.support.openai_types import check_server_event
from tests.support.phone import (
    CALLER,
    TWILIO_FLAGS,
    AsteriskCall,
    Busy,
    TwilioCall,
    webhook_receiver,
)
from tests.support.server import DEADLINE_S, INSTANT, serving
from tests.support.sim_speech import words


@contextlib.asynccontextmanager
async def back_end(*flags, **timeouts):
    async with webhook_receiver() as webhooks:
        flags = (*INSTANT, *TWILIO_FLAGS, *webhooks.flags, "--silence-timeout", "0", *flags)
        async with serving(*flags, **timeouts) as server:
            options = {"api_key": "unused", "max_retries": 0, "base_url": f"{server.url}/v1"}
            options["websocket_base_url"] = options["base_url"].replace("http", "ws", 1)
            http = httpx.AsyncClient(trust_env=False)
            async with openai.AsyncOpenAI(http_client=http, **options) as client:
                yield server, webhooks, client


async def until(sideband, kind):
    async with asyncio.timeout(DEADLINE_S):
        while True:
            event = await sideband.recv()
            check_server_event(event.to_dict())
            assert event.type != "error", event
            if event.type == kind:
                return event


@pytest.mark.parametrize(
    ("carrier", "target"),
    [(AsteriskCall, "tel:+15555550199"), (TwilioCall, "sip:desk@pbx.example;transport=tcp")],
)
async def test_the_sdk_accepts_a_call_talks_on_its_sideband_and_refers_it(carrier, target):
    async with back_end() as (server, webhooks, client), carrier.dial(server) as call:
        incoming = await webhooks.next()
        assert (incoming.type, incoming.data.call_id) == ("realtime.call.incoming", call.id)
        calls, pcma = client.realtime.calls, {"format": {"type": "audio/pcma"}}
        await calls.accept(call.id, type="realtime", instructions="Hi.", audio={"output": pcma})
        await call.answered()
        async with client.realtime.connect(call_id=call.id) as sideband:
            session = (await until(sideband, "session.created")).session
            assert session.instructions == "Hi."
            assert session.audio.output.format.type == call.encoding
            await call.say(words(2))
            reply = await until(sideband, "response.output_audio_transcript.done")
            assert reply.transcript == f"You said: {words(2)}."
            await call.hear_until(until(sideband, "output_audio_buffer.stopped"))
            await call.press("7")
            assert (await until(sideband, "input_audio_buffer.dtmf_event_received")).event == "7"
            await calls.refer(call.id, target_uri=target)
            assert await call.outcome() == ("transfer", target)
        async with call.unanswered() as back:
            assert back is None, "a referral ends the session, as it does at OpenAI"


async def test_accept_may_name_an_agent_which_greets_the_caller_by_number(tmp_path):
    (tmp_path / "desk.yaml").write_text("{variables: {caller: none}, greeting: '{{caller}}'}")
    async with back_end("--agents", str(tmp_path)) as (server, webhooks, client):
        async with AsteriskCall.dial(server) as call:
            await webhooks.next()
            await client.realtime.calls.accept(call.id, type="realtime", model="desk")
            await call.answered()
            await call.hear(seconds=0.1)
            [runner] = server.service._sessions.values()
            assert runner.settings.agent.greeting == CALLER


async def test_the_webhook_has_the_headers_in_order_and_no_credentials():
    headers = ["Via: a", "From: <sip:x@y>;tag=1", "authorization: Digest secret", "Via: b"]
    async with back_end() as (server, webhooks, _):
        async with AsteriskCall.dial(server, headers=headers):
            sent = [(h.name, h.value) for h in (await webhooks.next()).data.sip_headers]
            assert sent == [("Via", "a"), ("From", "<sip:x@y>;tag=1"), ("Via", "b")]
        async with TwilioCall.dial(server):
            first = (await webhooks.next()).data.sip_headers[0]
            assert (first.name, first.value) == ("From", CALLER)


async def test_a_ringing_call_is_rejected_or_hung_up_and_frees_its_place():
    async with back_end("--max-sessions", "1") as (server, webhooks, client):
        calls = client.realtime.calls
        for end, status in (
            (calls.reject, "603"),
            (lambda call_id: calls.reject(call_id, status_code=486), "486"),
            (calls.hangup, "603"),
        ):
            async with AsteriskCall.dial(server) as call:
                await webhooks.next()
                with pytest.raises(Busy):
                    async with AsteriskCall.dial(server):
                        pass
                await end(call.id)
                assert await call.outcome() == ("reject", status) and not call.is_answered
            with pytest.raises(openai.NotFoundError):
                await calls.accept(call.id, type="realtime")


async def test_a_wrong_request_says_why_and_leaves_the_call_as_it_was():
    async with back_end() as (server, webhooks, client), AsteriskCall.dial(server) as call:
        calls = client.realtime.calls
        await webhooks.next()
        with pytest.raises(openai.BadRequestError, match="output_modalities"):
            await calls.accept(call.id, type="realtime", output_modalities=["smoke"])
        unlisted = {"type": "mcp", "server_label": "diary", "server_url": "http://127.0.0.1:9/mcp"}
        with pytest.raises(openai.BadRequestError, match="--mcp-servers"):
            await calls.accept(call.id, type="realtime", tools=[unlisted])
        with pytest.raises(openai.BadRequestError, match="status_code"):
            await calls.reject(call.id, status_code=200)
        await calls.accept(call.id, type="realtime")
        for again in (calls.accept(call.id, type="realtime"), calls.reject(call.id)):
            with pytest.raises(openai.ConflictError, match="already been answered"):
                await again
        for target in ("desk", "sip:a@b,1", "sip:${SHELL(id)}", "tel:+1\n", "sip:a&PJSIP/b"):
            with pytest.raises(openai.BadRequestError, match="target_uri"):
                await calls.refer(call.id, target_uri=target)
        await calls.hangup(call.id)
        assert await call.outcome() == ("hangup",) and call.is_answered


async def test_a_call_that_nobody_accepts_ends_by_the_deadline(caplog):
    async with back_end(accept_s=0.2) as (server, _, _), AsteriskCall.dial(server) as call:
        assert await call.outcome() == ("reject", "480")
        assert server.service.admission.callers == 0
    assert "Nobody accepted" in caplog.text


async def test_a_failed_webhook_is_sent_again_under_the_same_id(monkeypatch, caplog):
    monkeypatch.setattr("antiphon_server.transports.phone.call._WEBHOOK_RETRY_S", 0)
    async with back_end() as (server, webhooks, _):
        webhooks.failures += [500, 307]
        async with AsteriskCall.dial(server):
            await webhooks.next()
    assert len(webhooks.ids) == 3 and len(set(webhooks.ids)) == 1
    assert "status 500" in caplog.text


async def test_a_call_whose_carrier_has_no_id_to_ask_with_cannot_be_referred():
    async with back_end() as (server, webhooks, client), AsteriskCall.connect(server) as call:
        call_id = (await webhooks.next()).data.call_id
        await client.realtime.calls.accept(call_id, type="realtime")
        await call.answered()
        with pytest.raises(openai.ConflictError, match="cannot be transferred"):
            await client.realtime.calls.refer(call_id, target_uri="tel:+15555550199")


async def test_a_webrtc_call_cannot_be_referred():
    async with back_end() as (server, _, client), webrtc.calling(server) as caller:
        with pytest.raises(openai.BadRequestError, match="can only be hung up"):
            await client.realtime.calls.refer(caller.call_id, target_uri="tel:+15555550199")


async def test_a_draining_server_waits_for_the_carrier_to_learn_of_a_transfer():
    async with back_end() as (server, webhooks, client), AsteriskCall.dial(server) as call:
        await webhooks.next()
        await client.realtime.calls.accept(call.id, type="realtime")
        await client.realtime.calls.refer(call.id, target_uri="tel:+15555550199")
        draining = asyncio.create_task(server.service.drain())
        await call.until(lambda: call.is_closed)
        assert not draining.done()
        assert await call.outcome() == ("transfer", "tel:+15555550199")
        await draining
