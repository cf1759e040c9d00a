"""Chooses from the machine what the operator has left open: card, cache, voice and workers."""

import dataclasses
import logging
import math
import sys
from pathlib import Path

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.kokoro import DEFAULT_MODEL, DEFAULT_REVISION
from antiphon_engine.kokoro.voices import PUBLISHED, is_published
from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.onnx_kit.threads import usable_cores
from antiphon_engine.voxtral import WEIGHTS_FILE, gpu_memory
from antiphon_server.setup.config import MAX_WORKERS, Config
from antiphon_server.setup.gpu import (
    GpuMemory,
    card_fault,
    compiler_fault,
    emptiest_gpu,
    use_only,
)
from antiphon_server.setup.memory_plan import SPARE_MIB, MemoryPlan, describe, plan_for_server
from antiphon_server.setup.registry import choose_models, runs_vllm, wants_kokoro

log = logging.getLogger(__name__)

CACHE_ARG, SHARE_ARG = "kv_cache_memory_bytes", "gpu_memory_utilization"
# Given a cache's size, vLLM uses its share only to refuse a card with less than that free. The
# plan has checked, and another model may be loading at the same moment.
NO_MEMORY_CHECK = 0.01
# What one core carries with turn detection on, and with room to spare.
_SESSIONS_PER_WORKER = 64
# Few sessions speak without a pause, so one process is enough for more than a worker carries.
_SESSIONS_WITHOUT_WORKERS = 128
# A call's weight is how many such sessions cost as much CPU, since its audio comes every 20 ms.
WEBRTC_CALL_WEIGHT, PHONE_CALL_WEIGHT = 8, 4


def fitted_to_gpu(config: Config) -> Config:
    """Choose the card, and fill in Voxtral's cache and the voice from the plan of its memory.

    Call it before any model loads. Raises `StartupError` if Voxtral could not run there.
    """
    if not (runs_vllm(config) or wants_kokoro(config)):
        return config
    try:
        gpu = emptiest_gpu()
    except LookupError:
        # vLLM says itself whether it can do without one.
        return config
    use_only(gpu)
    if not runs_vllm(config):
        return config
    if fault := card_fault(gpu) or compiler_fault():
        raise StartupError(fault)
    if not gpu.memory:
        return config
    config, plan = planned(config, gpu.memory)
    log.info("On the %s, %s", gpu.name, describe(plan))
    return config


def planned(config: Config, memory: GpuMemory) -> tuple[Config, MemoryPlan]:
    """The memory plan, and the settings that follow it. Raises `StartupError` if nothing fits."""
    names_piper = config.tts_voice and not is_published(config.tts_voice)
    is_open = not (config.tts_model or config.tts_url or names_piper)
    if is_open and "voice" in choose_models(config):
        if not _plan(config, memory, with_kokoro=None).kokoro_mib:
            log.info("Piper speaks on the CPU, because Kokoro does not fit beside Voxtral")
        elif _can_fetch_kokoro():
            config = dataclasses.replace(config, tts_model="kokoro")
    on_card = wants_kokoro(config) and config.tts_runtime != "onnxruntime"
    plan = _plan(config, memory, with_kokoro=on_card and not config.transcribe_only)
    least = dataclasses.replace(plan, voxtral_cache_mib=gpu_memory.LEAST_CACHE_MIB)
    if not plan.voxtral_cache_mib or least.total_mib > memory.free_mib:
        raise StartupError(
            f"The GPU has {memory.free_mib / 1024:.1f} GiB free, and the models need "
            f"{(least.total_mib + SPARE_MIB) / 1024:.1f}. Stop other programs on it, raise any "
            f"{SHARE_ARG} in --vllm-args, or use --engine local."
        )
    given = {name: value for name, value in config.vllm_args.items() if value is not None}
    ours = {CACHE_ARG: plan.voxtral_cache_mib << 20, SHARE_ARG: NO_MEMORY_CHECK}
    return dataclasses.replace(config, vllm_args={**config.vllm_args, **ours, **given}), plan


def _plan(config: Config, memory: GpuMemory, *, with_kokoro: bool | None) -> MemoryPlan:
    weights_mib, cache_mib = voxtral_weights_mib(config), None
    cache_bytes, share = map(config.vllm_args.get, (CACHE_ARG, SHARE_ARG))
    if isinstance(cache_bytes, int | float):
        cache_mib = math.ceil(cache_bytes / 2**20)
    elif isinstance(share, int | float):
        cache_mib = gpu_memory.cache_mib_within(int(share * memory.total_mib), weights_mib)
    return plan_for_server(
        memory, with_kokoro=with_kokoro, weights_mib=weights_mib, cache_mib=cache_mib
    )


def voxtral_weights_mib(config: Config) -> int:
    """The size of Voxtral's weights on the card. Those on a hub count as the published ones."""
    file = Path(config.model or "").expanduser() / WEIGHTS_FILE
    mib = file.stat().st_size >> 20 if config.model and file.is_file() else gpu_memory.WEIGHTS_MIB
    if config.vllm_args.get("quantization") == "fp8":
        return int(mib * gpu_memory.FP8_WEIGHTS_RATIO)
    return 2 * mib if config.vllm_args.get("dtype") == "float32" else mib


def _can_fetch_kokoro() -> bool:
    try:
        # A small file shows whether the rest can be fetched, which offline it cannot.
        Source(DEFAULT_MODEL, DEFAULT_REVISION).file(f"voices/{PUBLISHED[0]}.bin")
    except StartupError as error:
        log.warning("Piper speaks on the CPU, because Kokoro could not be downloaded. %s", error)
        return False
    return True


def most_workers(config: Config) -> int:
    """The most workers to start unasked.

    For a server with no --workers. Half of the cores are left to the models' processes.
    """
    if sys.platform != "linux" or not runs_vllm(config):
        return 0
    workers = min(usable_cores() // 2, MAX_WORKERS)
    if config.max_sessions:
        workers = min(workers, workers_for_calls(config.max_sessions * WEBRTC_CALL_WEIGHT))
    return workers if workers > 1 else 0


def workers_for(sessions: int) -> int:
    return math.ceil(sessions / _SESSIONS_PER_WORKER) if sessions > _SESSIONS_WITHOUT_WORKERS else 0


def workers_for_calls(call_weight: int, sockets: int = 0) -> int:
    """One more than they fill, since a worker takes seconds to start and a call cannot move."""
    if call_weight <= _SESSIONS_PER_WORKER // 2:
        return 0
    return math.ceil((call_weight + sockets) / _SESSIONS_PER_WORKER) + 1
