"""Has vLLM load the model and allocate its KV cache in this process, and builds the decoder."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models.voxtral_realtime import VoxtralRealtimeGeneration
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine.core import EngineCore

from antiphon_engine.audio.framing import TOKEN_SAMPLES, Framing
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode import checkpoint, memory
from antiphon_engine.voxtral.decode.blocks import BlockPool, CacheGroup
from antiphon_engine.voxtral.decode.decoder import Decoder, Vocabulary
from antiphon_engine.voxtral.decode.runner import ModelRunner
from antiphon_engine.voxtral.decode.scheduler import CHEAP_ROWS, Scheduler
from antiphon_engine.voxtral.messages import STEP_SEPARATOR, VoxtralKind, VoxtralOptions
from antiphon_engine.voxtral.recogniser import require_room_for_speech

ARCHITECTURE = "VoxtralRealtimeGeneration"

# The decode path depends on these.
FIXED_ARGS: dict[str, Any] = {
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
    framing = Framing.with_delay(options.delay_ms or checkpoint.own_delay_ms(folder))
    require_room_for_speech(framing, options.max_model_len)
    # Or vLLM would start another process, only to look at the class.
    ModelRegistry.register_model(ARCHITECTURE, VoxtralRealtimeGeneration)
    config = AsyncEngineArgs(**engine_args(options, folder)).create_engine_config()
    if ARCHITECTURE not in config.model_config.architectures:
        raise StartupError(f"{options.model} is not a Voxtral Realtime model. Check --model.")
    tokenizer = cached_tokenizer_from_config(config.model_config)
    engine = EngineCore(config, memory.executor_for(options.max_sessions, framing), log_stats=False)
    capacity = memory.capacity(engine, options, framing)
    vocabulary = _vocabulary(tokenizer, config.model_config.get_vocab_size(), framing)
    (loaded,) = engine.collective_rpc(lambda worker: worker.model_runner)
    pool = _block_pool(loaded.kv_cache_config, capacity["slots"], options.max_model_len)
    runner = ModelRunner(loaded, pool, framing, vocabulary.pad_token)
    max_rows = config.scheduler_config.max_num_batched_tokens
    if not (current_platform.is_cpu() or options.vllm_args.get("enforce_eager")):
        runner.capture(max_rows)
    scheduler = Scheduler(pool, vocabulary.prompt, framing, max_rows)
    decoder = Decoder(scheduler, runner, vocabulary, capacity)
    _warm_up(decoder)
    return decoder


def engine_args(options: VoxtralOptions, folder: Path) -> dict[str, Any]:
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
        "max_num_batched_tokens": requests + CHEAP_ROWS,
        "mm_processor_cache_gb": 0,
        "disable_log_stats": True,
    }
    if not current_platform.is_cpu() and "attention_backend" not in overrides:
        # The encoder asks few queries of each long cache, which fill little of a tile in
        # FlashAttention. Triton's tiles are small.
        defaults["attention_config"] = {"backend": "TRITON_ATTN"}
    # vLLM's own loop never runs, so it need not compile the model or capture graphs.
    return defaults | overrides | FIXED_ARGS | {"enforce_eager": True}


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


def _block_pool(cache: Any, slots: int, max_model_len: int) -> BlockPool:
    specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
    groups = [CacheGroup(spec.block_size, spec.sliding_window or max_model_len) for spec in specs]
    return BlockPool(groups, cache.num_blocks, slots + 1, max_model_len)


def _vocabulary(tokenizer: Any, vocab_size: int, framing: Framing) -> Vocabulary:
    tekken, instruct = tokenizer.tokenizer, tokenizer.instruct
    prompt = instruct.start() + instruct.audio_encoder.encode_streaming_tokens(framing.delay_ms)
    pieces = [b""] * vocab_size
    for token in range(tekken.num_special_tokens, tekken.n_words):
        pieces[token] = tekken.id_to_byte_piece(token).replace(STEP_SEPARATOR, b"")
    return Vocabulary(prompt, pieces, tekken.eos_id, pad_token=prompt[-1])


def _warm_up(decoder: Decoder) -> None:
    """Run a whole turn before the first caller's."""
    decoder.apply(VoxtralKind.AUDIO, 0, bytes(2 * TOKEN_SAMPLES))
    decoder.apply(VoxtralKind.END, 0)
    while decoder.wait_s(time.monotonic()) < math.inf:
        decoder.step(time.monotonic())
    decoder.apply(HostKind.CLOSE, 0)
