"""How uploads share a server with each other, and with live callers."""

import asyncio
import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

from antiphon_server.runtime.admission import upload_queue
from antiphon_server.session.limits import MIB
from antiphon_server.transports.uploads import decoding
from tests.support.polling import until
from tests.support.server import DEADLINE_S, serving
from tests.support.sim_speech import silence, speech
from tests.support.spies import record_turns
from tests.support.uploads import (
    BOTH,
    FIRST,
    TWO_TURNS,
    first_turn,
    form_of,
    raw_request,
    refusal,
    sim,
    upload,
)


@pytest.fixture
def waits(monkeypatch):
    """Gets an entry each time that an upload joins the queue."""
    joined, wait_for_turn = asyncio.Queue(), upload_queue.UploadQueue.wait_for_turn

    def noted(self, ticket):
        joined.put_nowait(ticket)
        return wait_for_turn(self, ticket)

    monkeypatch.setattr(upload_queue.UploadQueue, "wait_for_turn", noted)
    return joined


async def test_more_uploads_than_places_all_succeed():
    async with serving(*sim(), "--max-sessions", "2") as server:
        answers = await asyncio.gather(*(upload(server, speech(FIRST)) for _ in range(12)))
    assert [answer.json()["text"] for answer in answers] == [FIRST] * 12


async def test_long_uploads_take_turns_and_a_clip_overtakes_them(waits):
    async with serving(*sim(), "--max-sessions", "1") as server, asyncio.TaskGroup() as tasks:
        turns, long = record_turns(server.service.engine), np.tile(TWO_TURNS, 9)
        async with server.connect():
            sent = []
            for name, samples in {"a": long, "b": long, "clip": speech(FIRST)}.items():
                sent.append(tasks.create_task(upload(server, samples, prompt=name)))
                await waits.get()
            assert not turns
    assert [task.result().json()["text"] for task in sent] == [" ".join([BOTH] * 9)] * 2 + [FIRST]
    order = [name for name, _ in itertools.groupby(turn.prompt for turn in turns)]
    assert order[:5] == ["a", "b", "clip", "a", "b"]


async def test_a_live_caller_gets_the_place_of_an_upload_which_then_goes_on(waits):
    async with serving(*sim(step_ms=1), "--max-sessions", "1") as server:
        began = first_turn(server)
        uploading = asyncio.create_task(upload(server, np.tile(TWO_TURNS, 6)))
        await began.wait()
        waits.get_nowait()
        async with server.connect(turn_detection=None, rate_hz=16_000) as caller:
            await asyncio.wait_for(waits.get(), DEADLINE_S)
            assert await caller.transcribe(speech(FIRST)) == FIRST
            assert not uploading.done()
        assert (await uploading).json()["text"] == " ".join([BOTH] * 6)


async def test_a_key_at_its_limit_waits_and_holds_up_no_other(waits, tmp_path):
    (tmp_path / "keys").write_text(
        f'[one]\nkey = "{"a" * 20}"\nmax_sessions = 1\n[other]\nkey = "{"b" * 20}"\n'
    )
    one, other = ({"Authorization": f"Bearer {name * 20}"} for name in "ab")
    async with serving(*sim(), "--keys-file", str(tmp_path / "keys")) as server:
        async with server.connect(headers=one):
            held = asyncio.create_task(upload(server, headers=one))
            await waits.get()
            assert (await upload(server, headers=other)).json()["text"] == BOTH
            assert not held.done()
        assert (await held).json()["text"] == BOTH


async def test_the_queue_is_bounded_in_uploads_and_in_bytes(waits, monkeypatch):
    monkeypatch.setattr(upload_queue, "MAX_UPLOADS", 2)
    monkeypatch.setattr(upload_queue, "MAX_HELD_BYTES", MIB // 3)
    async with serving(*sim(), "--max-sessions", "1") as server:
        async with server.connect():
            waiting = asyncio.create_task(upload(server))
            await waits.get()
            assert refusal(await upload(server, silence(12))) == (503, "too_many_uploads")
            second = asyncio.create_task(upload(server, silence(0.1)))
            await waits.get()
            assert refusal(await upload(server, silence(0.1))) == (503, "too_many_uploads")
        assert (await second).is_success
        assert (await waiting).json()["text"] == (await upload(server)).json()["text"] == BOTH


@pytest.mark.long
async def test_an_abandoned_upload_holds_little_and_gives_it_back_at_once(waits, monkeypatch):
    samples = np.concatenate([TWO_TURNS, silence(1200)])
    headers, body = form_of(samples, "FLAC", stream="true")
    files, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda f, survey: files.append(f) or decode(f, survey))

    async def all_given_back():
        return files[0].closed and not server.service._sessions

    async with serving(*sim(), "--max-sessions", "1") as server:
        gc.disable()
        tracemalloc.start()
        try:
            async with raw_request(server, headers | {"Content-Length": len(body)}, body) as reader:
                await reader.readuntil(b"transcript.text.delta")
            await until(all_given_back, DEADLINE_S)
            arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
            kept = tracemalloc.take_snapshot().filter_traces([arrays]).traces
            assert tracemalloc.get_traced_memory()[1] < samples.nbytes / 2
        finally:
            tracemalloc.stop()
            gc.enable()
        assert sum(trace.size for trace in kept) < MIB
        assert (await upload(server)).json()["text"] == BOTH


@pytest.mark.parametrize("stage", ["arriving", "decoding", "waiting"])
async def test_a_shutdown_before_an_uploads_turn_is_named(stage, waits, monkeypatch):
    decoding_began = threading.Event()

    def endless(*_, **__):
        decoding_began.set()
        yield from itertools.repeat(np.zeros((0, 1), np.float32))

    headers, body = form_of(TWO_TURNS)
    headers |= {"Content-Length": len(body), "Expect": "100-continue"}
    if stage == "decoding":
        monkeypatch.setattr(decoding, "stream_audio", endless)
    async with (
        serving(*sim(), "--max-sessions", "1") as server,
        server.connect(),
        raw_request(server, headers, body[:1000] if stage == "arriving" else body) as reader,
    ):
        await reader.readuntil(b"100 Continue")
        if stage == "decoding":
            await asyncio.to_thread(decoding_began.wait, DEADLINE_S)
        elif stage == "waiting":
            await waits.get()
        await server.service.drain()
        answer = await reader.readuntil(b"}}")
    assert b"HTTP/1.1 503" in answer and b"server_shutting_down" in answer
