"""Builds vLLM's engine core in this process, and works out what it can hold."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine.core import EngineCore

from antiphon_engine.audio.framing import TOKEN_SAMPLES, Framing
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode import checkpoint, memory
from antiphon_engine.voxtral.decode.decoder import Decoder, Vocabulary
from antiphon_engine.voxtral.decode.model import DELAY_ARG, StreamingVoxtral
from antiphon_engine.voxtral.decode.scheduler import AudioScheduler
from antiphon_engine.voxtral.messages import STEP_SEPARATOR, VoxtralKind, VoxtralOptions
from antiphon_engine.voxtral.recogniser import require_room_for_speech

ARCHITECTURE = "VoxtralRealtimeGeneration"
_CPU_WORKER = "antiphon_engine.voxtral.decode.cpu_worker.StreamingCpuWorker"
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


def boot(options: VoxtralOptions, folder: Path) -> Decoder:
    if current_platform.is_unspecified():
        raise StartupError("vLLM found no GPU. Check nvidia-smi, or use --engine local.")
    framing = Framing.with_delay(options.delay_ms or checkpoint.own_delay_ms(folder))
    require_room_for_speech(framing, options.max_model_len)
    ModelRegistry.register_model(ARCHITECTURE, StreamingVoxtral)
    config = AsyncEngineArgs(**engine_args(options, folder, framing)).create_engine_config()
    if not (config.use_v2_model_runner or current_platform.is_cpu()):
        raise StartupError(
            "These settings put vLLM on its V1 model runner, which the GPU path cannot use. "
            "Unset VLLM_USE_V2_MODEL_RUNNER, check --vllm-args, or use --vllm-url."
        )
    if ARCHITECTURE not in config.model_config.architectures:
        raise StartupError(f"{options.model} is not a Voxtral Realtime model. Check --model.")
    tokenizer = cached_tokenizer_from_config(config.model_config)
    engine = EngineCore(config, memory.executor_for(options.max_sessions, framing), log_stats=False)
    capacity = memory.capacity(engine, options, framing)
    vocabulary = _vocabulary(tokenizer, config.model_config.get_vocab_size(), framing)
    decoder = Decoder(engine, vocabulary, capacity)
    if config.use_v2_model_runner:
        engine.collective_rpc(lambda worker: _tune_runner(worker.model_runner))
    _warm_up(decoder, 1 if current_platform.is_cpu() else capacity["max_streams"], framing)
    return decoder


def engine_args(options: VoxtralOptions, folder: Path, framing: Framing) -> dict[str, Any]:
    """Arguments for `AsyncEngineArgs`: our defaults, then the user's, then what is fixed."""
    overrides = dict(options.vllm_args)
    _refuse_unusable(overrides)
    if not current_platform.is_cpu() and "gpu_memory_utilization" not in overrides:
        overrides["gpu_memory_utilization"] = memory.share_of_card(*torch.cuda.mem_get_info())
    sessions = options.max_sessions or memory.sessions_at_most(overrides)
    # One request is the leading silence.
    requests = overrides.get("max_num_seqs") or sessions + sessions // 4 + 3
    defaults: dict[str, Any] = {
        "model": str(folder),
        "max_model_len": options.max_model_len,
        "load_format": "mistral",
        "dtype": "bfloat16",
        "max_num_seqs": requests,
        "max_num_batched_tokens": max(requests, _MIN_BATCH_TOKENS),
        "mm_processor_cache_gb": 0,
        "disable_log_stats": True,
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
        elif options.max_model_len <= _UNSPLIT_CONTEXT_TOKENS:
            defaults["attention_config"] = {"flash_attn_max_num_splits_for_cuda_graph": 1}
    # Also part of the compile cache's key, so that stock vLLM's graphs are never taken for ours.
    ours = overrides.get("additional_config", {}) | {DELAY_ARG: framing.delay_tokens}
    return defaults | overrides | FIXED_ARGS | {"additional_config": ours}


def _tune_runner(runner: Any) -> None:
    runner.model_state.load_kernels()
    # The runner uses this list only to copy blocks, with two launches for each entry.
    runner.kv_caches = [memory.all_layers(runner.kv_caches[0], runner.kv_cache_config.num_blocks)]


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


def _graph_sizes(requests: int) -> list[int]:
    """Padding is nearly free up to 64 rows, where a step only waits for the weights. Past that,
    four sizes for each doubling keep it under a fifth of a batch."""
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, requests}
    for power in range(6, requests.bit_length()):
        sizes.update(range(1 << power, 2 << power, 1 << (power - 2)))
    return sorted(size for size in sizes if size <= requests)


def _vocabulary(tokenizer: Any, vocab_size: int, framing: Framing) -> Vocabulary:
    tekken, instruct = tokenizer.tokenizer, tokenizer.instruct
    prompt = instruct.start() + instruct.audio_encoder.encode_streaming_tokens(framing.delay_ms)
    pieces = [b""] * vocab_size
    for token in range(tekken.num_special_tokens, tekken.n_words):
        pieces[token] = tekken.id_to_byte_piece(token).replace(STEP_SEPARATOR, b"")
    return Vocabulary(prompt, pieces, tekken.eos_id)


def _warm_up(decoder: Decoder, max_streams: int, framing: Framing) -> None:
    """Run whole turns before the first caller's. They end one after another."""
    for stream_id in range(min(max_streams, _WARM_STREAMS)):
        tokens = 1 + stream_id % (framing.min_model_len - framing.overhead_tokens)
        decoder.apply(VoxtralKind.AUDIO, stream_id, bytes(2 * tokens * TOKEN_SAMPLES))
        decoder.apply(VoxtralKind.END, stream_id)
    while decoder.busy:
        decoder.step()
        for _, stream_id, _ in decoder.report(0):
            decoder.apply(HostKind.CLOSE, stream_id)
    decoder.counts.clear()
