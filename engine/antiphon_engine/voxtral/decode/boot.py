"""Builds vLLM's engine core in this process, and works out what it can hold."""

import dataclasses
from pathlib import Path
from typing import Any

from vllm import ModelRegistry
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from antiphon_engine.audio import framing
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.decode.decoder import Decoder
from antiphon_engine.voxtral.decode.model import StreamingVoxtral
from antiphon_engine.voxtral.decode.scheduler import AudioScheduler
from antiphon_engine.voxtral.link import Capacity, Command, VoxtralOptions

ARCHITECTURE = "VoxtralRealtimeGeneration"
_CPU_WORKER = "antiphon_engine.voxtral.decode.cpu_worker.StreamingCpuWorker"
_CPU_SESSIONS = 8
# Sizes the request tables before the KV cache is measured. A stream's real need is a little more.
_STREAM_BYTES = 320 << 20
_MIN_BATCH_TOKENS = 128
_WARM_STREAMS = 24
# Splitting attention over so few keys gains less than its extra kernel in each layer costs.
_UNSPLIT_CONTEXT_TOKENS = 1024

# The decode path depends on these.
FIXED_ARGS: dict[str, Any] = {
    "scheduler_cls": AudioScheduler,
    "scheduling_policy": "fcfs",
    "distributed_executor_backend": "uni",
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_prefix_caching": False,
    "enable_chunked_prefill": True,
    "speculative_config": None,
    "tokenizer_mode": "mistral",
    "config_format": "mistral",
}
_OWN_FLAGS = {"model": "--model", "max_model_len": "--max-model-len"}


def boot(settings: VoxtralOptions, folder: Path) -> tuple[Decoder, Capacity]:
    if current_platform.is_unspecified():
        raise StartupError("vLLM found no GPU. Check nvidia-smi, or use --engine local.")
    ModelRegistry.register_model(ARCHITECTURE, StreamingVoxtral)
    config = AsyncEngineArgs(**engine_args(settings, folder)).create_engine_config()
    if not (config.use_v2_model_runner or current_platform.is_cpu()):
        raise StartupError(
            "These settings put vLLM on its V1 model runner, which the GPU path cannot use. "
            "Unset VLLM_USE_V2_MODEL_RUNNER, check --vllm-args, or use --vllm-url."
        )
    if ARCHITECTURE not in config.model_config.architectures:
        raise StartupError(f"{settings.model} is not a Voxtral Realtime model. Check --model.")
    tokenizer = cached_tokenizer_from_config(config.model_config)
    engine = EngineCore(config, Executor.get_class(config), log_stats=False)
    prompt = tokenizer.instruct.start() + tokenizer.instruct.audio_encoder.encode_streaming_tokens()
    decoder = Decoder(engine, prompt, _pieces(tokenizer, config.model_config.get_vocab_size()))
    capacity = _capacity(engine, settings)
    if config.use_v2_model_runner:
        engine.collective_rpc(lambda worker: worker.model_runner.model_state.load_kernels())
    _warm_up(decoder, 1 if current_platform.is_cpu() else capacity["max_streams"])
    return decoder, capacity


def engine_args(settings: VoxtralOptions, folder: Path) -> dict[str, Any]:
    """Arguments for `AsyncEngineArgs`: our defaults, then the user's, then what is fixed."""
    overrides = dict(settings.vllm_args)
    _refuse_unusable(overrides)
    sessions = settings.max_sessions or _sessions_at_most(overrides)
    # One request is the leading silence.
    requests = overrides.get("max_num_seqs") or sessions + sessions // 4 + 3
    defaults: dict[str, Any] = {
        "model": str(folder),
        "max_model_len": settings.max_model_len,
        "load_format": "mistral",
        "dtype": "bfloat16",
        "max_num_seqs": requests,
        "max_num_batched_tokens": max(requests, _MIN_BATCH_TOKENS),
        "mm_processor_cache_gb": 0,
        "disable_log_stats": True,
        # Part of the compile cache's key, so that stock vLLM's graphs are never taken for ours.
        "additional_config": {"antiphon_model": 1},
    }
    if current_platform.is_cpu():
        defaults["worker_cls"] = _CPU_WORKER
    else:
        overrides["compilation_config"] = {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": _graph_sizes(requests),
        } | overrides.get("compilation_config", {})
        if "attention_backend" not in overrides:
            # The encoder asks four queries of each long cache, which fill little of a tile in
            # FlashAttention. Triton's tiles are small.
            defaults["attention_config"] = {"backend": "TRITON_ATTN"}
        elif settings.max_model_len <= _UNSPLIT_CONTEXT_TOKENS:
            defaults["attention_config"] = {"flash_attn_max_num_splits_for_cuda_graph": 1}
    return defaults | overrides | FIXED_ARGS


def _refuse_unusable(overrides: dict[str, Any]) -> None:
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    for name, value in overrides.items():
        if name in _OWN_FLAGS:
            raise StartupError(f"--vllm-args cannot set {name}. Use {_OWN_FLAGS[name]}.")
        if name not in known:
            raise StartupError(f"--vllm-args: vLLM has no engine argument {name!r}. Remove it.")
        if FIXED_ARGS.get(name, value) != value:
            raise StartupError(
                f"--vllm-args cannot change {name}, which the decode path depends on. "
                "Remove it, or run vLLM yourself and use --vllm-url."
            )
    if overrides.get("max_num_seqs") == 1:
        raise StartupError("--vllm-args: max_num_seqs must be at least 2. Use --max-sessions 1.")


def _sessions_at_most(overrides: dict[str, Any]) -> int:
    if current_platform.is_cpu():
        return _CPU_SESSIONS
    share = overrides.get("gpu_memory_utilization", 1)
    memory = overrides.get("kv_cache_memory_bytes") or (
        share * current_platform.get_device_total_memory()
    )
    return max(1, int(memory // _STREAM_BYTES))


def _graph_sizes(requests: int) -> list[int]:
    """Padding is nearly free up to 64 rows, where a step only waits for the weights. Past that,
    four sizes for each doubling keep it under a fifth of a batch."""
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, requests}
    for power in range(6, requests.bit_length()):
        sizes.update(range(1 << power, 2 << power, 1 << (power - 2)))
    return sorted(size for size in sizes if size <= requests)


def _pieces(tokenizer: Any, vocab_size: int) -> list[bytes]:
    """Each token's bytes. Control tokens have none."""
    tekken = tokenizer.tokenizer
    words = range(tekken.num_special_tokens, tekken.n_words)
    pieces = [b""] * words.start + [tekken.id_to_byte_piece(token) for token in words]
    return pieces + [b""] * (vocab_size - len(pieces))


def _capacity(engine: Any, settings: VoxtralOptions) -> Capacity:
    scheduler = engine.scheduler
    free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    kv_streams = free_blocks // scheduler.blocks_per_request()
    if not kv_streams:
        raise StartupError(
            f"The KV cache cannot hold one turn of {settings.max_model_len} tokens. Lower "
            "--max-model-len, or give vLLM more GPU memory in --vllm-args."
        )
    slots = scheduler.max_num_running_reqs - 1
    max_streams = settings.max_sessions or min(kv_streams, max(1, slots * 4 // 5))
    return Capacity(max_streams=max_streams, kv_streams=kv_streams, slots=slots)


def _warm_up(decoder: Decoder, max_streams: int) -> None:
    """Run whole turns before the first caller's. They end one after another."""
    for stream_id in range(min(max_streams, _WARM_STREAMS)):
        tokens = 1 + stream_id % (framing.MIN_MODEL_LEN - framing.OVERHEAD_TOKENS)
        decoder.apply(Command.AUDIO, stream_id, bytes(2 * tokens * framing.TOKEN_SAMPLES))
        decoder.apply(Command.END, stream_id)
    while decoder.busy:
        decoder.step()
        for stream_id, _, _ in decoder.report(0).get("progress", ()):
            decoder.apply(Command.CLOSE, stream_id)
