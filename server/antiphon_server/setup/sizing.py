"""Chooses from the machine what the operator has left open: the voice and the workers."""

import dataclasses
import logging
import math
import sys

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.kokoro import DEFAULT_MODEL, gpu_memory
from antiphon_engine.kokoro.voices import PUBLISHED, is_published
from antiphon_engine.onnx_kit.store import hub_file
from antiphon_engine.onnx_kit.threads import usable_cores
from antiphon_server.setup.config import MAX_WORKERS, Config
from antiphon_server.setup.gpu import Gpu, emptiest_gpu
from antiphon_server.setup.registry import choose_models, runs_vllm

log = logging.getLogger(__name__)

# What one core carries with turn detection on, and with room to spare.
_SESSIONS_PER_WORKER = 64
# Few sessions speak without a pause, so one process gets the benefit of the doubt.
_SESSIONS_WITHOUT_WORKERS = 128
# Voxtral's weights and CUDA context. Its graphs and activations grow with the KV cache.
_VOXTRAL_MIB = 9984
_MIB_PER_KV_MIB = 1.025
# That of a few sessions.
_LEAST_KV_MIB = 1792


def with_voice(config: Config) -> Config:
    """Kokoro, if it fits on the card beside Voxtral. Ask before either has taken its memory."""
    is_open = not (config.tts_model or config.tts_url) and "voice" in choose_models(config)
    names_piper = config.tts_voice and not is_published(config.tts_voice)
    if not is_open or names_piper or not runs_vllm(config):
        return config
    try:
        gpu = emptiest_gpu()
    except LookupError:
        return config
    if gpu.free_mib < _voxtral_mib(config, gpu) + gpu_memory.mib_on(gpu.total_mib):
        log.info("Piper speaks on the CPU, because Kokoro does not fit on the GPU beside Voxtral")
        return config
    try:
        # A small file shows whether the rest can be had, which on an offline machine it cannot.
        hub_file(DEFAULT_MODEL, f"voices/{PUBLISHED[0]}.bin")
    except StartupError as error:
        log.warning("Piper speaks on the CPU, because Kokoro is not to be had. %s", error)
        return config
    return dataclasses.replace(config, tts_model="kokoro")


def most_workers(config: Config) -> int:
    """For a server with no --workers. Half of the cores are left to the models' processes."""
    if sys.platform != "linux" or not runs_vllm(config):
        return 0
    workers = min(usable_cores() // 2, MAX_WORKERS)
    if config.max_sessions:
        workers = min(workers, workers_for(config.max_sessions))
    return workers if workers > 1 else 0


def workers_for(sessions: int) -> int:
    return math.ceil(sessions / _SESSIONS_PER_WORKER) if sessions > _SESSIONS_WITHOUT_WORKERS else 0


def _voxtral_mib(config: Config, gpu: Gpu) -> float:
    """vLLM does not start with less than its share free, nor with less than it needs."""
    share, kv_bytes = map(config.vllm_args.get, ("gpu_memory_utilization", "kv_cache_memory_bytes"))
    share_mib = share * gpu.total_mib if isinstance(share, int | float) else 0
    kv_mib = kv_bytes / 2**20 if isinstance(kv_bytes, int | float) else _LEAST_KV_MIB
    return max(share_mib, _VOXTRAL_MIB + _MIB_PER_KV_MIB * kv_mib)
