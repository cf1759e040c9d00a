"""`--workers`: several processes behave as one server."""

import asyncio
import contextlib
import dataclasses
import json
import math
import socket
import time

import psutil
import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host import supervisor as model_supervisor
from antiphon_server.hosting.server import hosted, listen, url_of
from antiphon_server.hosting.workers import supervisor
from antiphon_server.hosting.workers.front import Front
from antiphon_server.hosting.workers.load_table import Load
from antiphon_server.setup.flags import parse_config
from tests.server.test_resume import credentials, returning
from tests.support.draining import check_sigterm_drains
from tests.support.paced_voxtral import SITE, paced_voxtral
from tests.support.paths import FIXTURES
from tests.support.polling import until, until_gone
from tests.support.server import (
    COMPLETED,
    DEADLINE_S,
    DELTA,
    INSTANT,
    Caller,
    Server,
    fixture,
    server_process,
)
from tests.support.sim_server import gauge_reaches
from tests.support.sim_speech import speech, words

SIM = ("--engine", "sim", "--workers", "2", *INSTANT)


def worker_of(caller):
    return caller.events[0]["session"]["id"].split("_")[1]


def children(process, module):
    return [child for child in psutil.Process(process.pid).children() if module in child.cmdline()]


@contextlib.asynccontextmanager
async def pair(server, **options):
    """A caller on each of the two workers. One that has run late is passed over for a while."""
    async with asyncio.timeout(DEADLINE_S) as deadline:
        while True:
            async with (
                server.connect(turn_detection=None, **options) as first,
                server.connect(turn_detection=None, **options) as second,
            ):
                if {worker_of(first), worker_of(second)} == {"w0", "w1"}:
                    deadline.reschedule(None)
                    yield first, second
                    return
            await gauge_reaches(server, "antiphon_sessions", 0)


@dataclasses.dataclass
class FrontServer(Server):
    front: Front | None = None


@contextlib.asynccontextmanager
async def fronting(*flags):
    """The front in this event loop. Sockets stay with it while the list that it yields has any."""
    config = parse_config([*SIM, "--port", "0", *flags])
    front, keep = Front(config, config.workers), []
    hand_over = front.hand_over
    front.hand_over = lambda *offered: not keep and hand_over(*offered)
    with listen(config) as listener:
        async with hosted(front, listener):
            await front.start()
            yield FrontServer(url_of(listener), front.service, front=front), keep


def never_late(server, monkeypatch):
    """On a busy machine, the front might otherwise pass a worker over."""
    read, well = server.front._loads.read, {"short_of_cpu": False, "posted_at_s": math.inf}
    monkeypatch.setattr(server.front._loads, "read", lambda: [r._replace(**well) for r in read()])


@pytest.fixture(scope="module")
def shared_server():
    with server_process(*SIM, "--max-sessions", "3") as server:
        yield server
    assert not [line for line in server.log if " INFO " not in line and "simulator" not in line]


@pytest.fixture
async def server(shared_server):
    yield shared_server
    await gauge_reaches(shared_server, "antiphon_sessions", 0)


async def test_callers_are_spread_and_each_is_heard_and_answered(server):
    before = await server.metric("antiphon_turns_total")
    async with pair(server) as callers:
        for count, caller in enumerate(callers, 2):
            assert await caller.transcribe(speech(words(count), 24_000)) == words(count)
            assert (await caller.respond())["status"] == "completed"
        assert await server.metric("antiphon_sessions") == 2
    assert await server.metric("antiphon_turns_total") == before + 2
    assert await server.metric("antiphon_max_sessions") == 3


async def test_the_limit_is_the_whole_servers_in_a_burst_and_for_uploads(server):
    upload = {"file": ("capital.wav", (FIXTURES / "capital.wav").read_bytes())}
    async with contextlib.AsyncExitStack() as stack:

        async def call():
            caller = Caller(await stack.enter_async_context(server.open_socket()))
            return (await caller.receive()).get("error", {}).get("code")

        outcomes = await asyncio.gather(*(call() for _ in range(40)))
        while outcomes.count(None) < 3:
            outcomes.append(await call())
        assert (outcomes.count(None), set(outcomes)) == (3, {None, "server_full"})
        uploading = asyncio.create_task(
            server.request("POST", "/v1/audio/transcriptions", files=upload)
        )
        assert await call() == "server_full" and not uploading.done()
    assert (await uploading).is_success
    await gauge_reaches(server, "antiphon_sessions", 0)


@pytest.mark.long
async def test_a_turn_cut_in_half_is_finished_through_the_other_worker():
    data = speech(words(60), 24_000).tobytes()
    async with (
        fronting() as (server, _),
        server.connect(turn_detection=None, extensions=1) as first,
    ):
        await first.say(data[:50_001], chunk_bytes=7001)
        await first.sync()
        # The first socket still counts, so the second goes to the other worker.
        async with returning(server, **credentials(first)) as second:
            await first.socket.wait_closed()
            assert first.socket.close_code == 4000
            assert second.events[0]["input_audio_bytes_received"] == 50_001
            assert await second.transcribe(data[50_001:]) == words(60)
            await second.type("sim:words=100")
            reply = await second.respond()
            assert len(second.reply_audio(reply["id"])) == 100 * 9600
    numbers = [event["server_event_seq"] for event in second.events[1:]]
    assert numbers == list(range(2, 2 + len(numbers)))


@pytest.mark.parametrize(
    ("wrong", "code"),
    [
        ({"resume_token": "wrong"}, "invalid_resume_token"),
        ({"last_seq": 999}, "session_resync_required"),
        *(({"session_id": f"sess_w{n}_00"}, "session_resume_expired") for n in (0, 1, 2, 3, 999)),
    ],
)
async def test_a_refused_resume_has_the_same_code_on_any_worker(server, wrong, code):
    async with (
        server.connect(extensions=1) as first,
        returning(server, **credentials(first) | wrong) as second,
    ):
        assert second.events[0]["error"]["code"] == code
        await second.socket.wait_closed()
        assert second.socket.close_code == 1008


async def sockets_are_closed(server):
    """Those that this process, the front, serves itself."""
    connections = psutil.Process().net_connections("tcp")
    return not any(c.laddr.port == server.port and c.raddr for c in connections)


@pytest.mark.long
async def test_a_relay_tells_a_drop_from_hanging_up_and_the_front_can_hold_a_session():
    async with fronting("--resume-grace", "600") as (server, keep):
        keep.append(True)
        async with server.connect(turn_detection=None, extensions=1) as first:
            keep.clear()
            async with returning(server, **credentials(first)) as second:
                assert await second.transcribe(speech(words(3), 24_000)) == words(3)
                second.socket.transport.abort()
        await until(lambda: sockets_are_closed(server), DEADLINE_S)
        assert server.service.open_sessions == 1
        renewed = credentials(first) | {"resume_token": second.events[0]["resume_token"]}
        async with returning(server, **renewed) as third:
            assert third.events[0]["type"] == "session.resumed"
        await gauge_reaches(server, "antiphon_sessions", 0)


@pytest.mark.parametrize("hangs_up", [True, False])
@pytest.mark.long
async def test_a_callers_going_overtakes_its_audio_in_the_relay(hangs_up):
    flags = ("--sim-options", '{"step_ms": 400}', "--resume-grace", "600" if hangs_up else "1")
    async with (
        fronting(*flags) as (server, _),
        server.connect(turn_detection=None, extensions=1) as first,
    ):
        async with returning(server, **credentials(first)) as second:
            await second.say(speech(words(300), 24_000))
            if not hangs_up:
                second.socket.transport.abort()
        await gauge_reaches(server, "antiphon_sessions", 0)


@pytest.mark.long
async def test_a_drain_waits_for_a_reply_that_is_still_in_the_relay():
    async with fronting() as (server, _), server.connect(extensions=1) as first:
        await first.type("sim:words=100")
        async with returning(server, **credentials(first)) as second:
            second.socket.transport.pause_reading()
            await second.send("response.create")
            await gauge_reaches(server, "antiphon_responses_total", 1)
            draining = asyncio.create_task(server.front.drain())
            await gauge_reaches(server, "antiphon_sessions", 0)
            assert not draining.done()
            second.socket.transport.resume_reading()
            reply = (await second.until("response.done"))["response"]
            assert len(second.reply_audio(reply["id"])) == 100 * 9600
            await second.socket.wait_closed()
            await draining
        assert second.socket.close_code == 1012


@pytest.mark.long
async def test_a_resume_in_fragments_ends_the_session_that_its_socket_opened_by_accident():
    async with (
        fronting("--resume-grace", "600") as (server, keep),
        server.connect(extensions=1) as first,
    ):
        keep.append(True)
        async with server.connect(extensions=1) as second:
            keep.clear()
            await (await second.socket.ping())
            request = {"type": "session.resume", "last_received_server_event_seq": 1}
            await second.socket.send(iter(json.dumps(request | credentials(first))))
            await second.send("session.heartbeat")
            resumed = await second.until("session.resumed")
            assert resumed["session_id"] == credentials(first)["session_id"]
            await second.until("session.heartbeat_ack")
            await gauge_reaches(server, "antiphon_sessions", 1)


@pytest.mark.long
async def test_a_relayed_caller_is_told_when_its_sessions_worker_dies():
    async with fronting() as (server, keep), server.connect(extensions=1) as first:
        keep.append(True)
        async with server.open_socket(extensions=1, resume=1) as socket:
            keep.clear()
            second = Caller(socket)
            await second.send(
                "session.resume", last_received_server_event_seq=1, **credentials(first)
            )
            await second.until("session.resumed")
            for worker in children(psutil.Process(), "antiphon_server.hosting.workers"):
                worker.kill()
            await socket.wait_closed()
        assert socket.close_code == 1011


@pytest.mark.parametrize("late", [{"short_of_cpu": True}, {"posted_at_s": 0.0}])
@pytest.mark.long
async def test_callers_avoid_a_worker_that_is_late(late, monkeypatch):
    async with fronting() as (server, _):
        well = Load(posted_at_s=time.monotonic() + 600)
        rows = [well._replace(**late), well, well]
        monkeypatch.setattr(server.front._loads, "read", lambda: rows)
        async with server.connect() as first, server.connect() as second:
            assert worker_of(first) == worker_of(second) == "w1"


@pytest.mark.long
async def test_a_pause_of_the_front_is_not_blamed_on_the_workers_or_on_vllm(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SITE, prepend=":")
    for module in (supervisor, model_supervisor):
        monkeypatch.setattr(module, "SILENCE_TIMEOUT_S", 3)
    voxtral = ("--engine", "voxtral", "--transcribe-only", "--sim-options", "{}")
    async with fronting(*voxtral) as (server, _), pair(server) as callers:
        time.sleep(3.5)
        for caller in callers:
            assert await caller.transcribe(fixture("capital.wav"))
        assert await server.metric("antiphon_engine_restarts_total") == 0


@pytest.mark.long
async def test_keys_and_client_secrets_hold_in_workers_and_sigterm_drains_them():
    key = {"Authorization": "Bearer hush-key"}
    flags = ("--workers", "2", "--api-key", "hush-key", "--drain-timeout", "120")
    with server_process("--engine", "sim", *flags) as server:
        workers = children(server.process, "antiphon_server.hosting.workers")
        assert not any("hush-key" in worker.cmdline() for worker in workers)
        with pytest.raises(Exception, match="HTTP 401"):
            await server.open_socket()
        issued = await server.request("POST", "/v1/realtime/client_secrets", headers=key, json={})
        secret = {"Authorization": f"Bearer {issued.json()['value']}"}
        await check_sigterm_drains(server, secret, also_signalled=workers)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


@pytest.mark.long
async def test_workers_end_their_calls_and_exit_when_the_front_is_killed():
    with server_process(*SIM) as server:
        workers = children(server.process, "antiphon_server.hosting.workers")
        async with server.connect() as caller:
            # A worker that held the port would keep the next server from starting.
            for worker in workers:
                assert psutil.CONN_LISTEN not in {c.status for c in worker.net_connections("tcp")}
            server.process.kill()
            await caller.socket.wait_closed()
        assert caller.socket.close_code == 1012
        await asyncio.to_thread(server.process.wait, DEADLINE_S)
        socket.create_server(("127.0.0.1", server.port)).close()
        await until_gone(workers, DEADLINE_S)


@pytest.mark.long
async def test_callers_sent_to_a_frozen_worker_are_moved_and_the_front_is_the_last_resort(
    monkeypatch,
):
    monkeypatch.setattr(supervisor, "SILENCE_TIMEOUT_S", 600)

    async def call():
        async with server.connect(turn_detection=None) as caller:
            assert await caller.transcribe(speech(words(2), 24_000)) == words(2)
            return worker_of(caller)

    async def both_are_late():
        return not server.front._able_workers()

    async with fronting() as (server, _), contextlib.AsyncExitStack() as frozen:
        first, second = children(psutil.Process(), "antiphon_server.hosting.workers")
        frozen.callback(first.resume)
        first.suspend()
        assert {"w0", "w1"} - set(await asyncio.gather(*(call() for _ in range(6))))
        frozen.callback(second.resume)
        second.suspend()
        await until(both_are_late, DEADLINE_S)
        assert await call() == "w2"


@pytest.mark.long
async def test_a_frozen_worker_is_replaced(monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_TIMEOUT_S", 4)
    async with fronting() as (server, _), pair(server) as callers:
        children(psutil.Process(), "antiphon_server.hosting.workers")[0].suspend()
        await gauge_reaches(server, "antiphon_worker_restarts_total", 1)
        await gauge_reaches(server, "antiphon_sessions", 1)
        closing = [asyncio.create_task(caller.socket.wait_closed()) for caller in callers]
        await asyncio.wait(closing, return_when=asyncio.FIRST_COMPLETED)
        assert {caller.socket.close_code for caller in callers} == {None, 1006}


async def test_a_worker_that_cannot_start_stops_the_server_with_the_cause(monkeypatch):
    monkeypatch.setattr(supervisor, "_COMMAND", ("false",))
    with pytest.raises(StartupError, match="A worker did not start: it exited"):
        async with fronting():
            pass


def test_an_engine_that_cannot_be_shared_is_refused():
    with pytest.raises(StartupError, match=r"voxtral and sim.*This is local"):
        Front(parse_config(["--engine", "local", "--workers", "2"]), 2)


@pytest.fixture(scope="module")
def said():
    return fixture("capital.wav"), fixture("capital.wav")[::-1].copy()


@pytest.fixture(scope="module")
def expected(said):
    """What one process gives. The stand-in's words are checksums of the audio."""

    async def transcribe(server):
        async with server.connect(turn_detection=None) as caller:
            return [await caller.transcribe(audio) for audio in said]

    with paced_voxtral() as server:
        transcripts = asyncio.run(transcribe(server))
    assert len(set(transcripts)) == 2
    return transcripts


@pytest.mark.long
async def test_workers_share_one_voxtral_and_its_slots_and_outlive_its_death(said, expected):
    with paced_voxtral("--workers", "2", slots=1) as server:
        async with pair(server) as callers:
            assert await asyncio.gather(*map(Caller.transcribe, callers, said)) == expected
            await callers[0].say(said[0][:24_000])
            await callers[0].until(DELTA)
            await callers[1].say(said[1])
            await callers[1].send("input_audio_buffer.commit")
            await callers[1].sync()
            [host] = children(server.process, "antiphon_engine.voxtral.decode")
            host.kill()
            transcripts = await asyncio.gather(
                callers[0].transcribe(said[0][24_000:]), callers[1].until(COMPLETED)
            )
        assert [transcripts[0], transcripts[1]["transcript"]] == expected
        assert await server.metric("antiphon_engine_restarts_total") == 1


@pytest.mark.long
async def test_a_dead_workers_places_and_slots_come_back(said, expected):
    with paced_voxtral("--workers", "2", "--max-sessions", "2", slots=2) as server:
        async with pair(server, extensions=1) as callers:
            for caller in callers:
                await caller.say(said[0][:24_000])
                await caller.until(DELTA)
            for worker in children(server.process, "antiphon_server.hosting.workers"):
                worker.kill()
            await gauge_reaches(server, "antiphon_worker_restarts_total", 2)
        async with returning(server, **credentials(callers[0])) as late:
            assert late.events[0]["error"]["code"] == "session_resume_expired"
        async with asyncio.timeout(DEADLINE_S):
            while sum("is ready" in line for line in server.log) < 4:
                assert (await server.request("GET", "/health")).is_success
        async with pair(server) as callers:
            assert await asyncio.gather(*map(Caller.transcribe, callers, said)) == expected


@pytest.mark.parametrize(
    ("workers", "trouble"),
    [("1", {"step_ms": 100}), ("2", {"step_ms": 100}), ("1", {"blocks": 3, "step_ms": 5})],
)
@pytest.mark.long
async def test_a_slow_or_full_model_refuses_new_callers_and_serves_the_admitted(
    workers, trouble, said
):
    with paced_voxtral("--workers", workers, **trouble) as server:
        async with contextlib.AsyncExitStack() as stack:
            crowd = [
                await stack.enter_async_context(server.connect(turn_detection=None))
                for _ in range(65)
            ]
            for caller in crowd[:2]:
                assert await caller.transcribe(said[0])
            async with server.open_socket() as late:
                error = (await Caller(late).receive())["error"]
            assert (error["code"], "its model" in error["message"]) == ("server_full", True)
