"""The supervised model process, round a model that only echoes."""

import asyncio
import contextlib
import dataclasses

import psutil
import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host import supervisor
from antiphon_engine.host.messages import encode, take_messages
from antiphon_engine.host.supervisor import ModelHosts, ModelProgram
from tests.support.echo_model import ECHO
from tests.support.engine_caller import DEADLINE_S, started
from tests.support.paths import ROOT

LOST = object()


class Inbox(asyncio.Queue):
    def take(self, kind, payload):
        self.put_nowait(payload)

    def lose(self):
        self.put_nowait(LOST)

    async def next(self):
        return await asyncio.wait_for(self.get(), DEADLINE_S)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


def processes():
    return [c for c in psutil.Process().children() if "tests.support.echo_model" in c.cmdline()]


@contextlib.asynccontextmanager
async def server_and_worker(slots=8, **options):
    warnings = {"echoes": "It echoes."}
    program = ModelProgram(
        "echo", "tests.support.echo_model", {"slots": slots, **options}, warnings
    )
    hosts = ModelHosts()
    async with started(hosts.link(program)) as server:
        async with started(dataclasses.replace(hosts, in_worker=True).link(program)) as worker:
            yield server, worker
    assert not processes()


async def echo(link, payload):
    with link.open_stream(inbox := Inbox()) as send:
        send(ECHO, payload)
        return await inbox.next()


@pytest.mark.parametrize("read_bytes", [1, 5, 13, 1000])
def test_messages_survive_any_cut_of_the_socket(read_bytes):
    sent = [(ECHO, 1 << 31, b"\1\2" * 9), (4, 3, b""), (ECHO, 4, b"xy")]
    stream = b"".join(encode(*message) for message in sent)
    received, taken = bytearray(), []
    for start in range(0, len(stream), read_bytes):
        received += stream[start : start + read_bytes]
        taken += take_messages(received)
    assert (taken, received) == (sent, b"")


async def test_each_process_gets_its_own_streams_and_only_the_server_the_counts(caplog):
    payloads = b"server" * 500_000, b"worker" * 500_000
    async with server_and_worker() as links:
        assert await asyncio.gather(*map(echo, links, payloads)) == list(payloads)
        await echo(links[0], b"")
        assert [link.counts["echoes"] for link in links] == [3, 0]
        assert links[1].description == {"slots": 8}
    assert caplog.text.count("It echoes.") == 1


async def test_a_stream_waits_for_a_slot_and_gets_that_of_a_worker_that_has_gone():
    async with server_and_worker(slots=1) as (server, worker):
        with worker.open_stream(holder := Inbox()) as hold:
            hold(ECHO, b"held")
            await holder.next()
            with server.open_stream(waiter := Inbox()) as send:
                send(ECHO, b"one")
                send(ECHO, b"two")
                hold(ECHO, b"still held")
                await holder.next()
                assert waiter.empty()
                await worker.aclose()
                assert [await waiter.next(), await waiter.next()] == [b"one", b"two"]


@pytest.mark.parametrize("fate", ["kill", "suspend"])
async def test_a_dead_or_hung_model_loses_its_streams_and_comes_back_for_all(fate, monkeypatch):
    async with server_and_worker() as links:
        (process,) = processes()
        with links[0].open_stream(first := Inbox()), links[1].open_stream(second := Inbox()):
            with monkeypatch.context() as impatient:
                impatient.setattr(supervisor, "SILENCE_TIMEOUT_S", 0.1 if fate == "suspend" else 20)
                await echo(links[0], b"")
                getattr(process, fate)()
                assert await first.next() is await second.next() is LOST
        await asyncio.wait_for(asyncio.gather(*(link.ready.wait() for link in links)), DEADLINE_S)
        assert [await echo(link, b"back") for link in links] == [b"back", b"back"]
        assert [link.restarts for link in links] == [1, 0]
        assert not process.is_running()


async def test_a_model_that_cannot_start_says_why():
    with pytest.raises(StartupError, match=r"^No weights\.$"):
        async with server_and_worker(fault="No weights."):
            pass
    assert not processes()
