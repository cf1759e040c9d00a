"""Calls on a server with workers: where they are placed, and how requests find them again."""

import asyncio
import contextlib
import signal
from collections import Counter

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus

from antiphon_server.hosting.workers import supervisor
from antiphon_server.session.limits import MIB
from tests.server.test_workers import SIM, children, fronting, never_late, worker_of
from tests.support.keys import SALES, SUPPORT, toml
from tests.support.paced_voxtral import paced_voxtral
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, Caller, server_process
from tests.support.sim_server import gauge_reaches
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

WORKERS = "antiphon_server.hosting.workers"
KEY, TEAM = ({"Authorization": f"Bearer {key}"} for key in (SALES, SUPPORT))
SITE = "https://app.example"
pytestmark = pytest.mark.long


@pytest.fixture
async def offer():
    async with unconnected() as caller:
        return await caller.offer()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two workers, with one port each and one for the front."""
    keys = tmp_path_factory.mktemp("calls") / "keys.toml"
    keys.write_text(toml(sales=(SALES, None), support=(SUPPORT, 2)))
    flags = ("--keys-file", str(keys), "--allow-origin", SITE, *ports_flag(free_udp_range(3)))
    with server_process(*SIM, *flags, "--max-sessions", "50") as server:
        yield server, keys
    assert not [line for line in server.log if " INFO " not in line and "simulator" not in line]


@pytest.fixture
def server(shared):
    return shared[0]


def id_in(answer):
    assert answer.status_code == 201, answer.text
    return answer.headers["Location"].rpartition("/")[2]


def worker_in(call_id):
    return call_id.split("_")[1]


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def hang_up(server, call_id, headers=KEY):
    return server.request("POST", f"{CALLS}/{call_id}/hangup", headers=headers)


@contextlib.asynccontextmanager
async def call_on_each_worker(server, **options):
    """One that has run late is passed over for a while."""
    async with asyncio.timeout(DEADLINE_S) as deadline:
        while True:
            async with calling(server, **options) as first, calling(server, **options) as second:
                if {worker_of(first), worker_of(second)} == {"w0", "w1"}:
                    deadline.reschedule(None)
                    yield sorted((first, second), key=worker_of)
                    return
                for caller in (first, second):
                    await hang_up(server, caller.call_id, options.get("headers"))


async def test_calls_are_spread_and_their_sidebands_and_hang_ups_find_them(server):
    async def converse(start, caller):
        async with server.open_socket(call_id=caller.call_id, headers=KEY) as joined:
            sideband = Caller(joined)
            await sideband.until("session.created")
            await sideband.send("session.resume", session_id="sess_w2_00")
            assert (await sideband.until("error"))["error"]["code"] == "unsupported_event"
            caller.speak(speech(words(2, start), RATE_HZ))
            assert (await sideband.until(COMPLETED))["transcript"] == words(2, start)
            await caller.wait_for_sound(0.1)
            assert error_of(await hang_up(server, caller.call_id, TEAM)) == (404, "call_not_found")
            assert (await hang_up(server, caller.call_id, None)).status_code == 401
            assert (await hang_up(server, caller.call_id)).status_code == 200
            await caller.wait_for_hang_up()
            async for _ in joined:
                pass

    async with call_on_each_worker(server, headers=KEY) as callers:
        await asyncio.gather(*(converse(*pair) for pair in enumerate(callers)))


async def test_a_burst_of_more_calls_than_ports_is_taken_and_each_worker_keeps_to_its_own(
    server, offer
):
    answers = await asyncio.gather(*(post_offer(server, offer, headers=KEY) for _ in range(12)))
    used = {(worker_in(id_in(a)), dict(candidates(a.text))["127.0.0.1"]) for a in answers}
    assert len(used) == len(dict(used)) == len({port for _, port in used})
    assert "w2" not in dict(used)
    for answer in answers:
        assert (await hang_up(server, id_in(answer))).status_code == 200


async def test_one_connection_carries_requests_for_any_process_with_their_headers(server, offer):
    async def in_pieces():
        for start in range(0, len(offer), 100):
            yield offer[start : start + 100].encode()

    headers = KEY | {"Origin": SITE}
    async with httpx.AsyncClient(base_url=server.url, headers=headers, trust_env=False) as http:
        answer = await http.post("/openai/v1/realtime/calls", content=in_pieces())
        assert answer.headers.get_list("Content-Type") == ["application/sdp"]
        assert answer.headers.get_list("Access-Control-Allow-Origin") == [SITE]
        others = [await http.get("/health"), await http.post(f"{CALLS}/{id_in(answer)}/hangup")]
    assert [other.status_code for other in others] == [200, 200]
    assert len({id(each.extensions["network_stream"]) for each in (answer, *others)}) == 1


async def test_bad_requests_get_the_answers_of_one_process(server):
    for body, headers, refusal in [
        ("hello", KEY, (400, "invalid_offer")),
        ("", KEY, (400, "missing_required_parameter")),
        ("a" * 3 * MIB, KEY, (400, "request_too_large")),
        ("a" * 3 * MIB, None, (401, "invalid_api_key")),
    ]:
        assert error_of(await post_offer(server, body, headers=headers)) == refusal
    for call_id in ("rtc_w0_00", "rtc_w2_00", "rtc_w63_00", "rtc_gone_w1_00", "rtc_00", "é%0D%0A"):
        assert error_of(await hang_up(server, call_id)) == (404, "call_not_found")
        with pytest.raises(InvalidStatus, match="404"):
            await server.open_socket(call_id=call_id, headers=KEY)


async def test_a_keys_limit_counts_every_workers_calls_and_its_removal_ends_them(shared, offer):
    server, keys = shared
    async with call_on_each_worker(server, headers=TEAM) as callers:
        third = await post_offer(server, offer, headers=TEAM)
        assert (*error_of(third), third.headers["Retry-After"]) == (429, "key_limit_reached", "2")
        keys.write_text(toml(sales=(SALES, None)))
        for caller in callers:
            await caller.wait_for_hang_up()


async def test_sigterm_lets_a_call_on_a_worker_hear_its_reply_out():
    with server_process(*SIM, "--drain-timeout", "120") as server:
        async with calling(server) as caller:
            await caller.type("sim:words=15")
            await caller.send("response.create")
            await caller.until("output_audio_buffer.started")
            server.process.send_signal(signal.SIGTERM)
            await caller.until("output_audio_buffer.stopped")
            await caller.wait_for_hang_up()
            assert not caller.all("output_audio_buffer.cleared")
        assert await asyncio.to_thread(server.process.wait, DEADLINE_S) == 0


async def test_a_frozen_workers_offers_are_moved_and_a_dead_one_loses_only_its_own_calls(
    monkeypatch, offer
):
    monkeypatch.setattr(supervisor, "SILENCE_TIMEOUT_S", 600)
    async with (
        fronting(*ports_flag(free_udp_range(3))) as (server, _),
        call_on_each_worker(server) as (lost, kept),
    ):
        port = dict(candidates(lost.answer))["127.0.0.1"]
        [worker] = [
            child
            for child in children(psutil.Process(), WORKERS)
            if port in {connection.laddr.port for connection in child.net_connections("udp")}
        ]
        worker.suspend()
        try:
            hanging_up = asyncio.create_task(hang_up(server, lost.call_id))
            answers = await asyncio.gather(*(post_offer(server, offer) for _ in range(4)))
            assert "w0" not in {worker_in(id_in(answer)) for answer in answers}
            assert not hanging_up.done(), "the call may yet be there"
        finally:
            worker.kill()
        assert error_of(await hanging_up) in ((503, "call_failed"), (404, "call_not_found"))
        await gauge_reaches(server, "antiphon_worker_restarts_total", 1)
        assert error_of(await hang_up(server, lost.call_id)) == (404, "call_not_found")
        await kept.sync()

        async def its_port_is_used_again():
            answer = await post_offer(server, offer)
            await hang_up(server, id_in(answer))
            return ("127.0.0.1", port) in candidates(answer.text)

        await until(its_port_is_used_again, DEADLINE_S)


async def test_offers_that_come_together_are_spread(offer, monkeypatch):
    async with fronting() as (server, _):
        never_late(server, monkeypatch)
        answers = await asyncio.gather(*(post_offer(server, offer) for _ in range(8)))
    placed = Counter(worker_in(id_in(answer)) for answer in answers)
    assert min(placed["w0"], placed["w1"]) >= 2


async def test_workers_with_no_port_get_no_offers_and_the_log_says_so(offer, caplog):
    async with fronting(*ports_flag(free_udp_range(2))) as (server, _):
        answers = await asyncio.gather(*(post_offer(server, offer) for _ in range(4)))
    assert {worker_in(id_in(answer)) for answer in answers} <= {"w0", "w2"}
    assert "Only 1 of the workers can take WebRTC calls" in caplog.text


async def test_a_small_card_starts_workers_once_calls_come(offer):
    with paced_voxtral(cores=4, sessions=48) as server:
        first = [id_in(await post_offer(server, offer)) for _ in range(4)]
        assert Counter(map(worker_in, first)) == {"w2": 4} and not children(server.process, WORKERS)

        async def a_worker_takes_the_next():
            if await server.metric("antiphon_sessions") >= 6:
                await hang_up(server, first.pop())
            first.append(id_in(await post_offer(server, offer)))
            return worker_in(first[-1]) != "w2"

        await until(a_worker_takes_the_next, DEADLINE_S)
        assert len(children(server.process, WORKERS)) == 2
