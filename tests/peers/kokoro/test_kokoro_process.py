"""The voice and its process, on the real weights from a folder."""

import asyncio
import os
import time
from dataclasses import replace

import pytest

from antiphon_engine.contract.errors import BackendError, StartupError
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.host import supervisor
from antiphon_engine.kokoro import RATE_HZ
from antiphon_engine.kokoro.voice import KokoroVoice
from tests.peers.kokoro.processes import kokoro_process
from tests.support.engine_caller import DEADLINE_S, started
from tests.support.polling import until
from tests.support.voxtral_peer import python


def kokoro(folder, runtime="auto", hosts=None):
    return started(KokoroVoice(str(folder), None, runtime, hosts or supervisor.ModelHosts()))


async def seconds_of(voice, priority=LIVE):
    async with asyncio.timeout(DEADLINE_S):
        return (
            sum([len(samples) async for samples in voice.speak("No.", "", 2.0, priority)]) / RATE_HZ
        )


async def test_the_earliest_need_is_met_first_whatever_the_order_of_asking(folder):
    priorities = [Priority(is_background=True), Priority(due_s=time.monotonic() + 1000), LIVE]
    met = []

    async def ask(priority):
        await seconds_of(voice, priority)
        met.append(priority)

    async def all_are_sent():
        return len(voice.link._receivers) == len(priorities) and not voice.link._unsent

    async with kokoro(folder) as voice, asyncio.TaskGroup() as group:
        process = kokoro_process(os.getpid())
        process.suspend()
        for priority in priorities:
            group.create_task(ask(priority))
        await until(all_are_sent, DEADLINE_S)
        process.resume()
    assert met == priorities[::-1]


async def test_a_process_that_hangs_fails_a_workers_phrase_and_is_replaced(folder, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_TIMEOUT_S", 5)
    hosts = supervisor.ModelHosts()
    async with (
        kokoro(folder, hosts=hosts) as server,
        kokoro(folder, hosts=replace(hosts, in_worker=True)) as worker,
    ):
        kokoro_process(os.getpid()).suspend()
        with pytest.raises(BackendError, match="restarting"):
            await seconds_of(worker)
        monkeypatch.undo()
        await asyncio.wait_for(worker.link.ready.wait(), DEADLINE_S)
        assert await seconds_of(worker) > 0.1 and server.restarts == 1


async def test_torch_speaks_in_the_process_when_asked_to(folder, monkeypatch):
    monkeypatch.setattr(supervisor, "INTERPRETER", python())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    async with kokoro(folder, "torch") as voice:
        assert voice.link.description["runner"].startswith("torch on")
        assert 0.1 < await seconds_of(voice) < 1


async def test_a_download_that_was_cut_short_is_explained(folder, tmp_path):
    for name in ("tokenizer.json", "voices"):
        (tmp_path / name).symlink_to(folder / name)
    (tmp_path / "onnx").mkdir()
    with (folder / "onnx/model.onnx").open("rb") as model:
        (tmp_path / "onnx/model.onnx").write_bytes(model.read(100_000))
    with pytest.raises(StartupError, match=r"Check that onnx/model\.onnx is whole"):
        async with kokoro(tmp_path):
            pass
