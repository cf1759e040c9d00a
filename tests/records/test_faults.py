"""A disk that fills or stalls, a server that is killed, and expiry."""

import errno
import io
import os
import shutil
import threading
import time
import zipfile

import numpy as np
import pytest
import soundfile

from antiphon_server.records import layout, recorder
from antiphon_server.records.expiry import Expiry
from antiphon_server.records.scenario import write_scenario
from antiphon_server.records.store import CallFilter, RecordStore
from antiphon_server.tools.replay.scenario import load_scenario
from tests.support.command import FAST_SIM
from tests.support.polling import until
from tests.support.records import RATE_HZ, recorded_call
from tests.support.server import DEADLINE_S, DELTA, INSTANT, server_process, serving
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import on_virtual_time


def summaries(folder):
    return RecordStore(folder).page("default", CallFilter(), 100).summaries


def faults(call, reason):
    name = "antiphon_incomplete_records_total"
    return call.service.metrics.registry.get_sample_value(name, {"reason": reason})


@pytest.mark.parametrize("room_bytes", [0, 100, 2000, 50_000])
@on_virtual_time
async def test_a_disk_that_fills_ends_the_record_and_not_the_call(
    tmp_path, monkeypatch, room_bytes
):
    write_at = layout.write_at

    def write_what_fits(descriptor, data, offset):
        nonlocal room_bytes
        data = bytes(data)
        write_at(descriptor, data[:room_bytes], offset)
        if (room_bytes := max(0, room_bytes - len(data))) == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    async with recorded_call(tmp_path) as call:
        await call.speak(words(2), then_s=3)
        monkeypatch.setattr(layout, "write_at", write_what_fits)
        await call.speak(words(3), then_s=3)
        for _ in range(2):
            assert (await call.caller.until("response.done"))["response"]["status"] == "completed"
        assert faults(call, "disk_full") == 1
        detail = call.record.detail()
    assert [summary["status"] for summary in summaries(tmp_path)] == ["incomplete"]
    assert (detail["status"], detail["messages"][0]["text"]) == ("incomplete", words(2))
    assert soundfile.read(call.record.folder / "audio.wav")[0].any()


@on_virtual_time
async def test_a_turn_whose_audio_was_lost_is_typed_in_a_scenario(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.speak(words(2), then_s=3)
        await call.speak(words(3))
    os.truncate(call.record.folder / layout.AUDIO, 3 * RATE_HZ * 4)
    write_scenario(call.record, call.record.detail(), file := io.BytesIO(), checks_replies=False)
    zipfile.ZipFile(file).extractall(tmp_path / "test")
    steps = load_scenario(tmp_path / "test/scenario.yaml").steps
    assert [step.name for step in steps if step.name in ("say", "type")] == ["say", "type"]


async def test_a_disk_that_stalls_delays_no_call(tmp_path, monkeypatch):
    is_stuck, may_go_on, write_at = threading.Event(), threading.Event(), layout.write_at

    def write_late(*arguments):
        is_stuck.set()
        may_go_on.wait(DEADLINE_S)
        write_at(*arguments)

    async def has_stuck():
        return is_stuck.is_set()

    async with serving(*INSTANT, "--record", str(tmp_path)) as server:
        async with server.connect(turn_detection=None) as caller:
            monkeypatch.setattr(layout, "write_at", write_late)
            await caller.type("hello")
            await until(has_stuck, DEADLINE_S)
            monkeypatch.setattr(recorder, "MAX_UNWRITTEN_S", 0)
            assert await caller.transcribe(speech(words(3), RATE_HZ)) == words(3)
            assert (await caller.respond())["status"] == "completed"
            assert await server.metric("antiphon_incomplete_records_total", reason="disk_slow") == 1
        may_go_on.set()
    (summary,) = summaries(tmp_path)
    assert (summary["status"], summary["incomplete_reason"]) == (
        "incomplete",
        "The disk was too slow.",
    )


@pytest.mark.long
async def test_a_killed_server_leaves_a_record_that_opens(tmp_path):
    said = speech(words(25), RATE_HZ)
    with server_process(*FAST_SIM, "--record", str(tmp_path)) as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.say(said)
            while words(1, start=20) not in (await caller.until(DELTA))["delta"]:
                pass
            await caller.sync()
            call_id = caller.events[0]["session"]["id"]

            async def is_written():
                shown = (await server.request("GET", f"/v1/calls/{call_id}")).json()
                return shown["status"] == "in_progress" and shown["duration_ms"] >= 10_000

            await until(is_written, DEADLINE_S)
            server.process.kill()
            server.process.wait()
    (summary,) = summaries(tmp_path)
    assert (summary["status"], summary["ended"]) == ("incomplete", None)
    assert summary["preview"].startswith(words(15))
    record = RecordStore(tmp_path).find("default", call_id)
    start = record.detail()["messages"][0]["start_ms"] * 24
    kept = soundfile.read(record.folder / "audio.wav", dtype="int16")[0][start:, 0]
    assert np.array_equal(kept[: 5 * RATE_HZ], said[: 5 * RATE_HZ])


@on_virtual_time
async def test_a_record_opens_wherever_its_events_were_cut_off(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.speak(words(2), then_s=1.2)
        await call.speak(words(4))
    path = call.record.folder / layout.EVENTS
    (call.record.folder / layout.SUMMARY).unlink()
    first, *lines = path.read_bytes().splitlines(keepends=True)
    for count, line in enumerate(lines):
        path.write_bytes(b"".join([first, *lines[:count], line[:20]]))
        assert call.record.detail()["status"] == "incomplete"


@on_virtual_time
async def test_records_expire_by_size_and_by_age_but_never_in_a_call(tmp_path):
    async def ids():
        return [summary["id"] for summary in summaries(tmp_path)]

    async with recorded_call(tmp_path) as live:
        await live.speak(words(1))
        ended = []
        for _ in range(3):
            async with recorded_call(tmp_path) as call:
                await call.speak(words(1))
            ended.append(call)
        total_bytes = sum(each.record.size_bytes() for each in (live, *ended))
        Expiry(tmp_path, 3600, total_bytes).sweep(time.time())
        assert len(await ids()) == 4
        Expiry(tmp_path, 3600, total_bytes - 1).sweep(time.time())
        assert await ids() == [ended[2].id, ended[1].id, live.id]
        Expiry(tmp_path, 3600, total_bytes).sweep(time.time() + 3601)
        assert await ids() == [live.id] and not ended[2].record.folder.exists()


@on_virtual_time
async def test_records_that_were_removed_by_hand_no_longer_count(tmp_path):
    calls = []
    for _ in range(2):
        async with recorded_call(tmp_path) as call:
            await call.speak(words(1))
        calls.append(call)
    (hour, *_) = sorted((tmp_path / "default" / layout.INDEX).iterdir())
    os.utime(hour, (0, 0))
    expiry = Expiry(tmp_path, 3600, sum(call.record.size_bytes() for call in calls))
    expiry.sweep(time.time())
    shutil.rmtree(calls[1].record.folder)
    expiry._max_bytes -= 1
    expiry.sweep(time.time())
    assert [summary["id"] for summary in summaries(tmp_path)] == [calls[0].id]


@on_virtual_time
async def test_what_cannot_be_read_or_deleted_does_not_stop_expiry(tmp_path, monkeypatch):
    calls = []
    for _ in range(2):
        async with recorded_call(tmp_path) as call:
            await call.speak(words(1))
        calls.append(call)
    listdir, rmtree = os.listdir, shutil.rmtree

    def refusing(act, name):
        def refuse(path):
            if name in str(path):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return act(path)

        return refuse

    (tmp_path / "lost+found").mkdir()  # As at the top of a disk of its own.
    monkeypatch.setattr(os, "listdir", refusing(listdir, "lost+found"))
    assert Expiry(tmp_path, 3600, 10**9).sweep(time.time()) == []
    (tmp_path / "other").mkdir()
    monkeypatch.setattr(os, "listdir", refusing(os.listdir, "other"))
    monkeypatch.setattr(shutil, "rmtree", refusing(rmtree, calls[0].id))
    passed_over = Expiry(tmp_path, 3600, 10**9).sweep(time.time() + 3601)
    assert [call.record.folder.exists() for call in calls] == [True, False]
    assert str(calls[0].record.folder) in [error.filename for error in passed_over]


@pytest.mark.long
async def test_a_running_server_expires_records(tmp_path):
    async with serving(*INSTANT, "--record", str(tmp_path), "--record-max-mb", "1") as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.transcribe(speech(words(30), RATE_HZ))
            assert (await server.request("GET", "/v1/calls")).json()["data"]

        async def has_expired():
            return not summaries(tmp_path)

        await until(has_expired, DEADLINE_S)
