"""Who may make a WebRTC call, where its packets go, and what a failed one leaves behind."""

import asyncio
import gc
import logging
import re
import secrets
import select
import socket

import aioice.ice
import psutil
import pytest
from aioice import stun
from aiortc import RTCConfiguration, RTCPeerConnection
from websockets.exceptions import InvalidStatus

from antiphon_server.runtime.admission.loop_lag import LoopLag
from antiphon_server.setup.flags import parse_config
from antiphon_server.transports.webrtc import aiortc_internals, media_port
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S
from tests.support.sim_server import gauge_reaches, simulating
from tests.support.sim_speech import speech, words
from tests.support.webrtc import (
    CALLS,
    RATE_HZ,
    calling,
    candidates,
    free_udp_range,
    ports_flag,
    post_offer,
    unconnected,
)


@pytest.fixture
async def offer():
    async with unconnected() as caller:
        return await caller.offer()


@pytest.fixture
def udp():
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        taken.setblocking(False)
        yield taken


@pytest.fixture(autouse=True)
def own_address(monkeypatch):
    """Stands for the machine's address on its network."""
    monkeypatch.setattr(media_port, "get_host_addresses", lambda **_: ["127.0.0.9"])
    return "127.0.0.9"


def bound_udp():
    return {tuple(connection.laddr) for connection in psutil.Process().net_connections("udp")}


def bearer(credential):
    return {"Authorization": f"Bearer {credential}"}


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


async def sideband_status(server, call_id, credential):
    with pytest.raises(InvalidStatus) as refused:
        await server.open_socket(call_id=call_id, headers=bearer(credential))
    return refused.value.response.status_code


async def test_a_call_that_never_connects_is_sent_nothing_and_frees_its_place(offer, udp):
    named = re.sub(r"\d+ typ host", f"{udp.getsockname()[1]} typ host", offer)
    assert candidates(named) == {udp.getsockname()}
    async with simulating("--max-sessions", "1", timeouts={"connect_s": 0.5}) as server:
        for _ in range(2):
            answer = await post_offer(server, named)
            assert answer.status_code == 201 and candidates(answer.text)
            await gauge_reaches(server, "antiphon_sessions", 0)
    assert not candidates(answer.text) & bound_udp()
    with pytest.raises(BlockingIOError):
        udp.recv(1500)


async def test_the_flags_give_the_port_and_the_address_that_is_named(offer, udp):
    port = udp.getsockname()[1]
    flags = ("--webrtc-ports", f"{port}-{port}", "--webrtc-address", "127.0.0.2")
    async with simulating(*flags) as server:
        assert error_of(await post_offer(server, offer)) == (503, "server_full")
        assert await server.metric("antiphon_refusals_total") == 1
        udp.close()
        named = dict(candidates((await post_offer(server, offer)).text))
        assert named["127.0.0.2"] == port and "127.0.0.1" not in named
        assert ("127.0.0.1", port) in bound_udp()
        assert await server.metric("antiphon_sessions") == 1


async def test_calls_get_a_port_each_and_then_share_them_evenly(offer):
    ports = free_udp_range(4)
    async with simulating(*ports_flag(ports)) as server:
        for _ in range(2):
            answers = [await post_offer(server, offer) for _ in ports]
            assert {dict(candidates(answer.text))["127.0.0.1"] for answer in answers} == set(ports)


@pytest.mark.parametrize(("flags", "ninth"), [((), 503), (("--max-sessions", "9"), 201)])
async def test_a_process_that_runs_late_takes_eight_calls_unless_it_is_given_a_limit(
    offer, monkeypatch, flags, ninth
):
    async with simulating(*flags, timeouts={"connect_s": 600}) as server:
        monkeypatch.setattr(LoopLag, "is_high", True)
        answers = [await post_offer(server, offer) for _ in range(9)]
        assert [answer.status_code for answer in answers] == [201] * 8 + [ninth]
        assert ("its CPU" in answers[-1].text) == (ninth == 503)
        monkeypatch.setattr(LoopLag, "is_high", False)
        assert (await post_offer(server, offer)).is_success == (not flags)


@pytest.mark.long
async def test_calls_on_one_port_hear_only_their_own_callers_and_outlast_each_other(udp):
    [port] = ports = free_udp_range(1)
    listening = {"session": {"type": "transcription"}}
    async with simulating(*ports_flag(ports)) as server:
        async with calling(server, **listening) as first, calling(server, **listening) as second:
            for stray in (b"", b"\x00\x01", b"\x00\x01" + bytes(18), b"\x16" * 900, b"\x80" * 90):
                udp.sendto(stray, ("127.0.0.1", port))
            for start, caller in enumerate((first, second)):
                assert dict(candidates(caller.answer))["127.0.0.1"] == port
                caller.speak(speech(words(2, start), RATE_HZ))
            for start, caller in enumerate((first, second)):
                assert (await caller.until(COMPLETED))["transcript"] == words(2, start)
            await server.request("POST", f"{CALLS}/{first.call_id}/hangup")
            await first.wait_for_hang_up()
            await second.sync()

        async def is_free():
            return ("127.0.0.1", port) not in bound_udp()

        await until(is_free, DEADLINE_S)
    with pytest.raises(BlockingIOError):
        udp.recv(1500)


async def test_a_check_with_the_calls_name_and_the_wrong_password_gets_no_answer(offer, udp):
    async with simulating() as server:
        answer = (await post_offer(server, offer)).text
        ours, theirs = (re.search(r"ice-ufrag:(\S+)", sdp)[1] for sdp in (offer, answer))
        for password in ("wrong", re.search(r"ice-pwd:(\S+)", answer)[1]):
            check = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
            check.attributes.update(USERNAME=f"{theirs}:{ours}", PRIORITY=1)
            check.add_message_integrity(password.encode())
            udp.sendto(bytes(check), ("127.0.0.1", dict(candidates(answer))["127.0.0.1"]))
        async with asyncio.timeout(DEADLINE_S):
            first = await asyncio.get_running_loop().sock_recv(udp, 1500)
    assert stun.parse_message(first).transaction_id == check.transaction_id


@pytest.mark.parametrize("flags", [(), ("--webrtc-address", "127.0.0.1")], ids=["bare", "compose"])
async def test_a_server_on_every_address_names_its_own_beside_loopback(offer, own_address, flags):
    key = secrets.token_hex(16)
    async with simulating("--host", "0.0.0.0", "--api-key", key, *flags) as server:
        server.url = f"http://127.0.0.1:{server.port}"
        named = candidates((await post_offer(server, offer, headers=bearer(key))).text)
        [port] = {port for _, port in named}
        assert named == {("127.0.0.1", port), (own_address, port)}
        assert ("0.0.0.0", port) in bound_udp()


def is_closed(port, *, to):
    """Whether the system refuses a packet that comes from the address `to`."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((to, 0))
        sender.connect(port)
        sender.send(b"hello")
        return bool(select.select([sender], [], [], 0.2)[0])


async def test_the_port_on_a_default_servers_own_address_is_closed_to_others(offer, own_address):
    async with simulating() as server:
        named = dict(candidates((await post_offer(server, offer)).text))
        assert named.keys() == {"127.0.0.1", own_address}
        port = (own_address, named[own_address])
        assert is_closed(port, to="127.0.0.10") and not is_closed(port, to=own_address)


@pytest.mark.long
async def test_a_caller_on_a_slow_line_is_not_hung_up_on(monkeypatch):
    monkeypatch.setattr(aiortc_internals, "_CONSENT_INTERVAL_S", 0.05)
    # If aioice's own check ran, it would now end the call at the first late answer.
    monkeypatch.setattr(aioice.ice, "CONSENT_INTERVAL", 0.05)
    monkeypatch.setattr(aioice.ice, "CONSENT_FAILURES", 1)
    async with simulating() as server, calling(server, session={"type": "transcription"}) as caller:
        answered = caller.answer_checks_late(0.7)
        await asyncio.wait_for(answered.get(), DEADLINE_S)
        caller.speak(speech(words(2), RATE_HZ))
        assert (await caller.until(COMPLETED))["transcript"] == words(2)


@pytest.mark.long
async def test_a_caller_who_vanishes_in_mid_reply_leaves_a_quiet_log(monkeypatch, caplog):
    monkeypatch.setattr(aiortc_internals, "_CONSENT_INTERVAL_S", 0.05)
    monkeypatch.setattr(aiortc_internals, "_CONSENT_ATTEMPT_S", 0.5)
    async with simulating() as server:
        caplog.clear()
        async with calling(server) as caller:
            await caller.type("sim:words=600")
            await caller.send("response.create")
            await caller.until("output_audio_buffer.started")
            caller.vanish()
            await gauge_reaches(server, "antiphon_sessions", 0)
    await asyncio.sleep(0)
    gc.collect()  # An error that nobody awaited is logged when its task is freed.
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_consent_checks_that_begin_after_a_hang_up_end_quietly(monkeypatch):
    """aioice begins them even if the call was closed just as it connected."""
    monkeypatch.setattr(aiortc_internals, "_CONSENT_INTERVAL_S", 0)
    peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
    transport = peer.addTransceiver("audio").sender.transport
    aiortc_internals.wait_for_late_consent(transport)
    await peer.close()
    async with asyncio.timeout(DEADLINE_S):
        assert await transport.transport._connection.query_consent() is None


@pytest.mark.parametrize("flag", ["ports=9-8", "ports=0-8", "ports=8000", "address=example.com"])
def test_a_wrong_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        parse_config([f"--webrtc-{flag}"])
    assert f"--webrtc-{flag.partition('=')[0]}: this is not" in capsys.readouterr().err


async def test_a_bad_offer_is_told_what_is_wrong_and_holds_nothing(offer):
    cases = {
        "": "Missing",
        '{"sdp": "v=0"}': "not SDP",
        offer.replace("m=audio", "m=video"): "Opus",
        offer.replace("opus", "speex"): "Opus",
        re.sub(r"a=ice-pwd.*\n", "", offer): "cannot be read",
        re.sub(r"a=fingerprint.*\n", "", offer): "fingerprint",
        re.sub(r"a=setup.*\n", "", offer): "a=setup",
        re.sub(r"a=setup.*\n", "", offer, count=1): "cannot be read",
        offer.replace("m=audio ", "m=audio x"): "cannot be read",
        re.sub(r"a=group.*\n", "", offer): "BUNDLE",
        offer + "m=video 9 UDP/TLS/RTP/SAVPF 96\r\n" * 7: "at most 8",
        offer + "a=x\r\n" * 20_000: "at most 64000",
    }
    async with simulating() as server:
        for bad, reason in cases.items():
            refused = await post_offer(server, bad)
            assert refused.status_code == 400 and reason in refused.text, (reason, refused.text)
        for session in ([], {"voice": "alloy"}):
            refused = await post_offer(server, offer, session=session)
            assert refused.json()["error"]["param"].startswith("session")
        assert await server.metric("antiphon_sessions") == 0
        assert (await post_offer(server, offer.replace("\r\n", "\n").strip())).status_code == 201


async def test_a_call_belongs_to_its_key_and_a_secret_can_only_make_one(offer, tmp_path):
    red, blue = "r" * 32, "b" * 32
    keys = tmp_path / "keys.toml"
    keys.write_text(f'[red]\nkey = "{red}"\nmax_sessions = 1\n[blue]\nkey = "{blue}"\n')
    async with simulating("--keys-file", str(keys)) as server:
        assert error_of(await post_offer(server, offer)) == (401, "invalid_api_key")
        wanted = {"session": {"instructions": "Be brief."}}
        path = "/v1/realtime/client_secrets"
        secret = (await server.request("POST", path, json=wanted, headers=bearer(red))).json()
        async with calling(server, headers=bearer(secret["value"])) as caller:
            assert caller.events[0]["session"]["instructions"] == "Be brief."
            second = await post_offer(server, offer, headers=bearer(red))
            assert error_of(second) == (429, "key_limit_reached")
            for credential, status in ((secret["value"], 401), (blue, 404)):
                assert await sideband_status(server, caller.call_id, credential) == status
                hangup = f"{CALLS}/{caller.call_id}/hangup"
                refused = await server.request("POST", hangup, headers=bearer(credential))
                assert refused.status_code == status
            async with server.connect(headers=bearer(blue)) as on_socket:
                session_id = on_socket.events[0]["session"]["id"]
                for name in (session_id, session_id.replace("sess", "rtc")):
                    assert await sideband_status(server, name, blue) == 404
            server.service.replace_keys({})
            await caller.wait_for_hang_up()


async def test_other_sites_and_a_draining_server_are_refused(offer):
    async with simulating() as server:
        foreign = await post_offer(server, offer, headers={"Origin": "https://other.example"})
        assert error_of(foreign) == (403, "origin_not_allowed")
        assert CALLS in (await server.request("POST", "/v1/realtime", content=offer)).text
        await server.service.drain()
        assert error_of(await post_offer(server, offer)) == (503, "server_shutting_down")
