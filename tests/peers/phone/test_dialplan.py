"""Whom compose's Asterisk lets in, what it tells them, and what it dials. The trunk is a socket."""

import asyncio
import contextlib
import re
import secrets
import socket
import sys

import httpx
import openai
import pytest

from tests.peers.phone.pbx import KEY, asterisk, asterisk_command, running
from tests.support.paths import ROOT
from tests.support.phone import CALLED, CALLER, WEBHOOK_SECRET, AsteriskCall, webhook_receiver
from tests.support.server import DEADLINE_S, INSTANT, serving

pytestmark = pytest.mark.usefixtures("loopback_only")

ASTERISK, TRUNK, STRANGER = ("127.0.0.1", 5060), ("127.0.0.2", 5070), ("127.0.0.3", 5070)
SETTINGS = {"TRUNK_HOST": "127.0.0.2:5070", "TRUNK_ADDRESSES": "127.0.0.2", "PHONE_AGENT": ""}
LISTED = "tel:+15555550199"


class SipPeer:
    """Enough SIP to place a call and read its answer."""

    def __init__(self, udp):
        self._udp = udp
        self._host, self._port = udp.getsockname()

    def invite(self, user=CALLER, *headers, name="Caller", number=CALLED):
        self.call_id, self._uri = secrets.token_hex(8), f"sip:{number}@127.0.0.1"
        self._from = f'"{name}" <sip:{user}@{self._host}>;tag={self.call_id}'
        sdp = (
            f"v=0\r\no=- 1 1 IN IP4 {self._host}\r\ns=-\r\nc=IN IP4 {self._host}\r\nt=0 0\r\n"
            "m=audio 4000 RTP/AVP 0\r\n"
        )
        self._send(
            "INVITE", f"To: <{self._uri}>", *headers, "Content-Type: application/sdp", body=sdp
        )

    async def final_status(self):
        answer = await self.receive(rf"SIP/2.0 [2-6]\d\d .*Call-ID: {self.call_id}")
        self._send("ACK", re.search(r"^To: [^\r]*", answer, re.MULTILINE)[0])
        return int(answer.split()[1])

    async def receive(self, pattern):
        async with asyncio.timeout(DEADLINE_S):
            while True:
                message = (await asyncio.get_running_loop().sock_recv(self._udp, 65536)).decode()
                if re.match(pattern, message, re.DOTALL):
                    return message

    def _send(self, method, *headers, body=""):
        lines = [
            f"{method} {self._uri} SIP/2.0",
            f"Via: SIP/2.0/UDP {self._host}:{self._port};branch=z9hG4bK{self.call_id}",
            f"From: {self._from}",
            f"Call-ID: {self.call_id}",
            f"CSeq: 1 {method}",
            f"Contact: <sip:peer@{self._host}:{self._port}>",
            "Max-Forwards: 70",
            *headers,
            f"Content-Length: {len(body)}",
        ]
        self._udp.sendto(("\r\n".join(lines) + "\r\n\r\n" + body).encode(), ASTERISK)


@contextlib.contextmanager
def sip_peer(address):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(address)
        udp.setblocking(False)
        yield SipPeer(udp)


@contextlib.asynccontextmanager
async def back_end(*flags):
    async with webhook_receiver() as webhooks:
        flags = (*INSTANT, "--port", "8000", "--api-key", KEY, *webhooks.flags, *flags)
        async with serving(*flags) as server:
            options = {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0}
            http = httpx.AsyncClient(trust_env=False)
            async with openai.AsyncOpenAI(http_client=http, **options) as client:
                yield server, webhooks, client.realtime.calls


async def test_only_the_trunks_address_calls_without_a_password(tmp_path):
    login = {"TRUNK_USER": "clinic", "TRUNK_PASSWORD": "trunk;password"}
    with sip_peer(TRUNK) as trunk, sip_peer(STRANGER) as stranger:
        async with asterisk(tmp_path, **SETTINGS, **login) as pbx:
            assert not [line for line in pbx.log if re.search("WARNING|ERROR", line)]
            for user in ("trunk", "softphone", "desk", "anonymous", CALLER):
                stranger.invite(user)
                assert await stranger.final_status() == 401
            # No Antiphon is running, and so the line is busy.
            trunk.invite()
            assert await trunk.final_status() == 486
            for inner in ("call", "transfer", "sip%3Adesk%40pbx"):
                trunk.invite(number=inner)
                assert await trunk.final_status() == 404
            register = await trunk.receive(r"REGISTER sip:127.0.0.2:5070 .*From: <sip:clinic@")
            trunk.invite(number=re.search(r"Contact: <sip:(\w+)@", register)[1])
            assert await trunk.final_status() == 486


async def test_the_sdks_rejection_and_a_full_server_reach_the_caller(tmp_path):
    async with back_end("--max-sessions", "1") as (server, webhooks, calls):
        async with asterisk(tmp_path, **SETTINGS):
            with sip_peer(TRUNK) as trunk:
                for status in (603, 404):
                    trunk.invite()
                    call_id = (await webhooks.next()).data.call_id
                    await calls.reject(
                        call_id, **({} if status == 603 else {"status_code": status})
                    )
                    assert await trunk.final_status() == status
                async with server.connect(headers={"Authorization": f"Bearer {KEY}"}):
                    trunk.invite()
                    assert await trunk.final_status() == 486


async def test_a_callers_text_reaches_the_webhook_as_it_was_sent(tmp_path):
    text = "${ENV(ANTIPHON_API_KEY)} $[1 + 1] a,b=c) & ^ ? ; | \\ é"
    headers = (f"X-Note: {text}", "Authorization: Digest username=x", "z: 1", "z: 2", "X-Note: two")
    async with back_end() as (_, webhooks, _), asterisk(tmp_path, **SETTINGS):
        with sip_peer(TRUNK) as trunk:
            trunk.invite("$%7BEXTEN%7D", *headers, name="${ENV(ANTIPHON_API_KEY)}")
            sent = [(h.name, h.value) for h in (await webhooks.next()).data.sip_headers]
    extra = [header for header in sent if header[0] in ("X-Note", "z", "Authorization")]
    assert extra == [("X-Note", text), ("z", "1"), ("z", "2"), ("X-Note", "two")]
    assert dict(sent)["From"].startswith('"${ENV(ANTIPHON_API_KEY)}" <sip:')
    assert KEY not in str(sent)


async def test_a_referral_dials_a_listed_target_and_no_other(tmp_path):
    def list_it(routes):
        return routes.replace(f";exten => {LISTED}", f"exten => {LISTED}")

    async with back_end() as (_, webhooks, calls):
        async with asterisk(tmp_path, edit_routes=list_it, **SETTINGS) as pbx:
            with sip_peer(TRUNK) as trunk:
                for target in ("tel:+15555550198", "sip:x@127.0.0.2:5070;transport=udp", LISTED):
                    trunk.invite()
                    call_id = (await webhooks.next()).data.call_id
                    await calls.accept(call_id, type="realtime")
                    assert await trunk.final_status() == 200
                    await calls.refer(call_id, target_uri=target)
                    request = await trunk.receive(f"INVITE |BYE .*Call-ID: {trunk.call_id}")
                    if target != LISTED:
                        assert request.startswith("BYE")
                        await pbx.printed(f"lacks {target}")
                assert request.startswith("INVITE sip:+15555550199@127.0.0.2:5070 ")


async def test_the_example_back_end_greets_a_caller_and_transfers_on_zero():
    flags = ("--port", "8000", "--webhook-url", "http://127.0.0.1:8300/incoming")
    program = (sys.executable, "-u", ROOT / "examples/bakery/back_end.py")
    async with running(*program, env={"ANTIPHON_WEBHOOK_SECRET": WEBHOOK_SECRET}) as example:
        await example.printed("Running on")
        async with serving(*flags, "--webhook-secret", WEBHOOK_SECRET) as server:
            async with AsteriskCall.dial(server) as call:
                await call.answered()
                await call.hear(seconds=0.2)
                await call.press("0")
                assert await call.outcome() == ("transfer", "sip:desk@pbx")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"SOFTPHONE_PASSWORD": "1234"}, "SOFTPHONE_PASSWORD needs 16 characters"),
        ({"TRUNK_HOST": "127.0.0.2"}, "needs TRUNK_ADDRESSES"),
    ],
)
async def test_a_weak_setup_does_not_start(tmp_path, settings, cause):
    command, environment = asterisk_command(tmp_path, settings)
    async with running(*command, env=environment) as program:
        await program.printed(cause)
        assert await program.process.wait() == 1


def test_there_is_no_default_password(tmp_path):
    with pytest.raises(AssertionError, match=r"SOFTPHONE_PASSWORD.*set one in docker/.env"):
        asterisk_command(tmp_path, {"SOFTPHONE_PASSWORD": ""})
