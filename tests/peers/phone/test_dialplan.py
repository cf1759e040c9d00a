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
from tests.support.sim_server import reply_text

pytestmark = pytest.mark.usefixtures("loopback_only")

ASTERISK, TRUNK, STRANGER = ("127.0.0.1", 5060), ("127.0.0.2", 5070), ("127.0.0.3", 5070)
SETTINGS = {"TRUNK_HOST": "127.0.0.2:5070", "TRUNK_ADDRESSES": "127.0.0.2", "PHONE_AGENT": ""}
LISTED = "tel:+15555550199"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
STOPPED = "output_audio_buffer.stopped"


class SipPeer:
    """Enough SIP to place a call and read its answer."""

    def __init__(self, udp):
        self._udp = udp
        self._host, self._port = udp.getsockname()
        self._answered = set()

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
        self._to = re.search(r"^To: [^\r]*", answer, re.MULTILINE)[0]
        self._send("ACK", self._to)
        return int(answer.split()[1])

    async def receive(self, pattern):
        async with asyncio.timeout(DEADLINE_S):
            while True:
                message = (await asyncio.get_running_loop().sock_recv(self._udp, 65536)).decode()
                if re.match(pattern, message, re.DOTALL):
                    return message

    async def answer_invite(self, status):
        while (invite := await self.receive("INVITE ")) in self._answered:
            pass  # It was sent again before our answer came.
        self._answered.add(invite)
        copied = re.findall(r"^(?:Via|From|To|Call-ID|CSeq): [^\r]*", invite, re.MULTILINE)
        lines = [f"{line};tag=1" if line.startswith("To") else line for line in copied]
        head = "\r\n".join([f"SIP/2.0 {status}", *lines, "Content-Length: 0"])
        self._udp.sendto(f"{head}\r\n\r\n".encode(), ASTERISK)

    def hang_up(self):
        self._send("BYE", self._to, sequence=2)

    def _send(self, method, *headers, body="", sequence=1):
        lines = [
            f"{method} {self._uri} SIP/2.0",
            f"Via: SIP/2.0/UDP {self._host}:{self._port};branch=z9hG4bK{self.call_id}{sequence}",
            f"From: {self._from}",
            f"Call-ID: {self.call_id}",
            f"CSeq: {sequence} {method}",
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


def list_it(routes):
    return routes.replace(f";exten => {LISTED}", f"exten => {LISTED}")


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
                async with server.connect(headers=AUTHORIZED):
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


async def test_an_agents_caller_comes_back_from_each_target_that_does_not_answer(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("antiphon_server.transports.phone.call._MAX_AWAY_S", 10 * DEADLINE_S)
    (agents := tmp_path / "agents").mkdir()
    targets = f"{{unlisted: 'tel:1', unplugged: 'sip:desk@pbx', outside: '{LISTED}'}}"
    (agents / "operator.yaml").write_text(f"transfer: {targets}")
    async with (
        back_end("--agents", str(agents), "--silence-timeout", "0") as (server, webhooks, calls),
        asterisk(tmp_path, edit_routes=list_it, **SETTINGS),
    ):
        with sip_peer(TRUNK) as trunk:
            trunk.invite()
            call_id = (await webhooks.next()).data.call_id
            await calls.accept(call_id, type="realtime", model="operator")
            assert await trunk.final_status() == 200
            async with server.connect(call_id=call_id, headers=AUTHORIZED) as sideband:

                async def transfer(target):
                    await sideband.type(f'transfer_call {{"target": "{target}"}} sim:words=4')
                    await sideband.send("response.create")
                    await sideband.until(STOPPED)

                for target in ("unlisted", "unplugged", "outside"):
                    await transfer(target)
                    if target == "outside":
                        await trunk.answer_invite("486 Busy Here")
                    await sideband.until(STOPPED)
                    said = reply_text(sideband.all("response.done")[-1]["response"])
                    assert said == "The tool said: Error:"

                await transfer("outside")
                await trunk.answer_invite("180 Ringing")
                trunk.hang_up()
                async with asyncio.timeout(DEADLINE_S):
                    await sideband.socket.wait_closed()
    assert sideband.socket.close_reason == "The call was transferred."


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
