"""What a server with no flags chooses from its machine."""

import psutil
import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from antiphon_server.hosting.workers.metrics import SummedMetrics
from antiphon_server.setup import sizing
from antiphon_server.setup.flags import parse_config
from tests.server.test_workers import children, holder, pair
from tests.support.paced_voxtral import paced_voxtral
from tests.support.server import fixture
from tests.support.sim_server import gauge_reaches

WORKERS = "antiphon_server.hosting.workers"
GIB = 1 << 30


def voxtral(*flags):
    return parse_config(["--engine", "voxtral", *flags])


def plug_in_card(folder, monkeypatch, free_mib):
    monkeypatch.setenv("PATH", str(folder))
    if free_mib:
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho 'Card, {free_mib}, 24564, 580.65'\n")
        (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("free_mib", "flags", "voice"),
    [
        (24000, (), "kokoro"),
        (24000, ("--tts-voice", "marin"), "kokoro"),
        (24000, ("--tts-voice", "bm_george"), "kokoro"),
        (24000, ("--vllm-args", '{"kv_cache_memory_bytes": null}'), "kokoro"),
        (24000, ("--vllm-args", '{"gpu_memory_utilization": 0.8}'), "kokoro"),
        (24000, ("--vllm-args", '{"gpu_memory_utilization": 0.95}'), None),
        (24000, ("--vllm-args", f'{{"kv_cache_memory_bytes": {13 * GIB}}}'), None),
        (12000, (), None),
        (None, (), None),
        (24000, ("--tts-voice", "en_US-ljspeech-medium"), None),
        (24000, ("--tts-model", "en_GB-cori-high"), "en_GB-cori-high"),
        (24000, ("--tts-url", "http://127.0.0.1:1/v1"), None),
        (24000, ("--vllm-url", "http://127.0.0.1:1"), None),
        (24000, ("--transcribe-only",), None),
        (24000, ("--engine", "local"), None),
    ],
)
def test_kokoro_speaks_where_it_fits_and_nothing_else_was_asked_for(
    tmp_path, monkeypatch, free_mib, flags, voice
):
    plug_in_card(tmp_path, monkeypatch, free_mib)
    monkeypatch.setattr(sizing, "hub_file", lambda *_: tmp_path)
    assert sizing.with_voice(voxtral(*flags)).tts_model == voice


def test_an_offline_server_without_kokoro_keeps_piper(tmp_path, monkeypatch, caplog):
    plug_in_card(tmp_path, monkeypatch, 24000)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert sizing.with_voice(voxtral()).tts_model is None
    assert "Piper speaks on the CPU" in caplog.text and "Cannot download" in caplog.text


@pytest.mark.parametrize(
    ("cores", "flags", "workers"),
    [
        (16, (), 8),
        (3, (), 0),
        (512, (), 64),
        (16, ("--max-sessions", "128"), 0),
        (16, ("--max-sessions", "129"), 3),
        (16, ("--max-sessions", "5000"), 8),
        (16, ("--vllm-url", "http://127.0.0.1:1"), 0),
        (16, ("--engine", "sim"), 0),
    ],
)
def test_workers_get_half_of_the_cores_at_most(monkeypatch, cores, flags, workers):
    monkeypatch.setattr(sizing, "usable_cores", lambda: cores)
    assert sizing.most_workers(voxtral(*flags)) == workers


async def series_of(server):
    families = text_string_to_metric_families((await server.request("GET", "/metrics")).text)
    return sorted((s.name, *sorted(s.labels.items())) for f in families for s in f.samples)


@pytest.mark.long
async def test_a_large_card_gets_workers_and_keeps_the_metrics_of_one_process():
    clip = fixture("capital.wav")
    with paced_voxtral("--workers", "1", cores=4) as alone:
        async with alone.connect(turn_detection=None) as caller:
            assert await caller.transcribe(clip)
        assert not children(alone.process, WORKERS)
        released = await series_of(alone)
    with paced_voxtral(cores=4) as server:
        async with pair(server) as callers:
            for caller in callers:
                assert await caller.transcribe(clip)
            assert await server.metric("antiphon_sessions") == 2
        assert await series_of(server) == sorted([*released, ("antiphon_worker_restarts_total",)])
        assert await server.metric("antiphon_max_sessions") == 512
        psutil.Process(children(server.process, WORKERS)[0].pid).kill()
        await gauge_reaches(server, "antiphon_worker_restarts_total", 1)
        assert await server.metric("antiphon_turns_total") == 2
        assert await server.metric("antiphon_commit_to_final_seconds_count") == 2


@pytest.mark.long
@pytest.mark.parametrize(("sessions", "workers"), [(100, 0), (150, 3)])
async def test_only_the_workers_that_the_cards_sessions_need_are_started(sessions, workers):
    with paced_voxtral(cores=16, sessions=sessions) as server:
        assert len(children(server.process, WORKERS)) == workers
        async with server.connect(turn_detection=None) as caller:
            assert await caller.transcribe(fixture("capital.wav"))
            assert holder(caller) == ("w0" if workers else "w8")


def test_a_summed_counter_never_falls_and_a_dead_workers_gauges_go():
    def process(turns, sessions, lag_s):
        return [
            CounterMetricFamily("antiphon_turns", "", turns),
            GaugeMetricFamily("antiphon_sessions", "", sessions),
            GaugeMetricFamily("antiphon_engine_lag_seconds", "", lag_s),
        ]

    def read(worker, restarts):
        families = summed.of(process(1, 1, 0.25), [worker], [restarts])
        return [sample.value for family in families for sample in family.samples]

    summed = SummedMetrics()
    assert read(process(10, 4, 0.5), 0) == [11, 5, 0.5]
    assert read([], 0) == [11, 5, 0.5], "late"
    assert read([], 1) == [11, 1, 0.25], "dead"
    assert read(process(10, 4, 0.5), 0) == [11, 1, 0.25], "an older scrape ends last"
    assert read(process(2, 3, 0), 1) == [13, 4, 0.25], "replaced"
