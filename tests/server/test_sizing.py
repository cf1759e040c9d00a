"""What a server with no flags chooses from its machine."""

import os

import psutil
import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.gpu_memory import expected_sessions
from antiphon_server.hosting.process import build_server
from antiphon_server.hosting.workers.metrics import SummedMetrics
from antiphon_server.setup import gpu, sizing
from antiphon_server.setup.flags import parse_config
from antiphon_server.setup.memory_plan import plan_with_chat
from tests.server.test_workers import children, pair, worker_of
from tests.support.cards import H200, L4, RTX_4090, T4, Card, plug_in
from tests.support.paced_voxtral import paced_voxtral
from tests.support.server import fixture
from tests.support.sim_server import gauge_reaches

WORKERS = "antiphon_server.hosting.workers"
GIB = 1 << 30


def voxtral(*flags):
    return parse_config(["--engine", "voxtral", *flags])


@pytest.fixture
def kokoro_online(monkeypatch):
    monkeypatch.setattr(sizing, "_can_fetch_kokoro", lambda: True)


def cache_mib(config):
    return config.vllm_args["kv_cache_memory_bytes"] >> 20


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
    kokoro_online, monkeypatch, free_mib, flags, voice
):
    plug_in(monkeypatch, *[RTX_4090._replace(free_mib=free_mib)] * bool(free_mib))
    assert sizing.fitted_to_gpu(voxtral(*flags)).tts_model == voice


def test_an_offline_server_without_kokoro_keeps_piper(tmp_path, monkeypatch, caplog):
    plug_in(monkeypatch, RTX_4090)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert sizing.fitted_to_gpu(voxtral()).tts_model is None
    assert "Piper speaks on the CPU" in caplog.text and "Cannot download" in caplog.text


@pytest.mark.parametrize(
    ("card", "conversations", "streams"), [(L4, 48, 7), (RTX_4090, 48, 7), (H200, 400, 800)]
)
def test_all_three_models_fit_with_room_for_the_cards_callers(card, conversations, streams):
    plan = plan_with_chat(card.total_mib)
    assert plan.kokoro_mib and plan.chat_mib and plan.total_mib <= card.free_mib - 512
    held = expected_sessions(plan.voxtral_cache_mib)
    assert held[0] >= conversations and held[1] >= streams


@pytest.mark.parametrize("card", [L4._replace(free_mib=15 * 1024), RTX_4090, H200])
def test_the_cache_takes_what_the_voice_and_the_weights_leave(kokoro_online, monkeypatch, card):
    plug_in(monkeypatch, card)
    memory = gpu.emptiest_gpu().memory
    config, plan = sizing.planned(voxtral(), memory)
    assert config.tts_model == "kokoro" and cache_mib(config) == plan.voxtral_cache_mib
    assert 0.9 * card.free_mib < plan.total_mib <= card.free_mib - 1024
    in_8_bits = sizing.fitted_to_gpu(voxtral("--vllm-args", '{"quantization": "fp8"}'))
    assert in_8_bits.vllm_args["quantization"] == "fp8"
    assert cache_mib(in_8_bits) > cache_mib(config) + 3 * 1024


def test_a_limit_on_memory_is_kept(monkeypatch):
    plug_in(monkeypatch, RTX_4090)

    def fitted(vllm_args):
        return sizing.planned(
            voxtral("--transcribe-only", "--vllm-args", vllm_args), gpu.emptiest_gpu().memory
        )

    assert cache_mib(fitted(f'{{"kv_cache_memory_bytes": {GIB}}}')[0]) == 1024
    half_mib = RTX_4090.total_mib / 2
    assert half_mib - 32 < fitted('{"gpu_memory_utilization": 0.5}')[1].total_mib <= half_mib


@pytest.mark.parametrize(
    ("visible", "flags", "used"),
    [
        (None, (), "GPU-1"),
        (None, ("--engine", "local", "--tts-model", "kokoro"), "GPU-1"),
        ("0, 2", (), "GPU-2"),
        ("GPU-0", (), "GPU-0"),
        ("MIG-7", (), "MIG-7"),
        ("", (), ""),
    ],
)
def test_the_models_get_the_card_that_was_measured(
    kokoro_online, monkeypatch, visible, flags, used
):
    plug_in(monkeypatch, L4._replace(free_mib=12_000), H200, RTX_4090)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sizing.fitted_to_gpu(voxtral(*flags))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == used


def test_an_emptier_card_that_is_too_old_is_passed_over(monkeypatch):
    plug_in(monkeypatch, Card("Tesla P40", 24_576, 24_400, (6, 1)), RTX_4090)
    sizing.fitted_to_gpu(voxtral("--transcribe-only"))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-1"


def test_a_card_that_reports_no_memory_is_left_to_vllm(monkeypatch):
    plug_in(monkeypatch, Card("NVIDIA GB10", None, None))
    assert sizing.fitted_to_gpu(voxtral()) == voxtral()


@pytest.mark.parametrize(
    ("card", "broken", "cause"),
    [
        (T4, None, "Tesla T4 has compute capability 7.5"),
        (L4._replace(free_mib=9 * 1024), None, "9.0 GiB free, and the models need 11.2"),
        (L4, "compiler", "need a C compiler, and gcc or clang was not found"),
        (L4, "headers", "Python.h is missing.*apt install gcc python3"),
    ],
)
def test_a_machine_that_cannot_run_voxtral_is_refused_before_any_download(
    tmp_path, monkeypatch, card, broken, cause
):
    plug_in(monkeypatch, card)
    monkeypatch.setattr(sizing, "Source", None)
    if broken == "compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))
    elif broken == "headers":
        monkeypatch.setattr(gpu, "python_header", lambda: tmp_path / "Python.h")
    with pytest.raises(StartupError, match=cause):
        build_server(voxtral())


@pytest.mark.parametrize(
    ("cores", "flags", "workers"),
    [
        (16, (), 8),
        (3, (), 0),
        (512, (), 64),
        (16, ("--max-sessions", "4"), 0),
        (16, ("--max-sessions", "16"), 3),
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
            assert worker_of(caller) == ("w0" if workers else "w8")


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
