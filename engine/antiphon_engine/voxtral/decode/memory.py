"""The KV cache that vLLM allocates, and how many sessions it holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv
from vllm.v1.core import kv_cache_utils
from vllm.v1.executor import UniProcExecutor

from antiphon_engine.audio.framing import Framing
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral import gpu_memory
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS
from antiphon_engine.voxtral.messages import Capacity, VoxtralOptions

_MAX_SHARE = 0.92
# For a desktop that shares the card, and for what vLLM allocates after it has measured.
_SPARE_BYTES = 1 << 30
# One request is the leading silence, and one is a turn that flushes while the next begins.
_SPARE_REQUESTS = 2
_CPU_SESSIONS = 8


def share_of_card(free_bytes: int, total_bytes: int) -> float:
    """vLLM's `gpu_memory_utilization`. Its own default fails unless 92% of the card is free."""
    return max(0.01, min(_MAX_SHARE, (free_bytes - _SPARE_BYTES) / total_bytes))


def blocks_per_request(groups: Sequence[Any], max_model_len: int, framing: Framing) -> int:
    """The most KV blocks that one request holds at a time."""
    total = 0
    for spec in (group.kv_cache_spec for group in groups):
        window: int = getattr(spec, "sliding_window", 0) or max_model_len
        # A window may start inside a block. A rewind reaches behind it, and a step beyond it.
        sliding = cdiv(window + framing.flush_tokens + 2, spec.block_size) + 1
        total += min(sliding, cdiv(max_model_len, spec.block_size))
    return total


def sessions_at_most(vllm_args: Mapping[str, Any]) -> int:
    """The number of sessions to size the request tables for, before the cache exists."""
    if current_platform.is_cpu():
        return _CPU_SESSIONS
    cache_bytes = vllm_args.get("kv_cache_memory_bytes") or (
        vllm_args["gpu_memory_utilization"] * current_platform.get_device_total_memory()
    )
    return gpu_memory.session_slots(cache_bytes / 2**20)


def capacity(engine: Any, options: VoxtralOptions, framing: Framing) -> Capacity:
    """What the cache of a started `EngineCore` holds. Raises `StartupError` if not one turn."""
    cache = engine.scheduler.kv_cache_config

    def blocks_of(tokens: int) -> int:
        tokens = min(tokens, options.max_model_len)
        return blocks_per_request(cache.kv_cache_groups, tokens, framing)

    # Block 0 is never used, and the leading silence keeps its blocks for ever.
    free_blocks = cache.num_blocks - 1 - blocks_of(SILENT_TOKENS)
    full, typical = blocks_of(options.max_model_len), blocks_of(gpu_memory.TYPICAL_TURN_TOKENS)
    if free_blocks < full:
        raise StartupError(
            f"The KV cache cannot hold one turn of {options.max_model_len} tokens. Lower "
            "--max-model-len, or give vLLM more GPU memory in --vllm-args."
        )
    slots = engine.vllm_config.scheduler_config.max_num_seqs - 1
    # A session has two requests while one turn flushes and the next begins.
    most = max(1, slots * 4 // 5)
    conversations = min(most, gpu_memory.conversations_in(free_blocks, typical))
    streams = min(most, gpu_memory.streams_in(free_blocks, full, typical))
    return Capacity(
        max_conversations=options.max_sessions or conversations,
        max_streams=options.max_sessions or streams,
        kv_streams=free_blocks // full,
        slots=slots,
        delay_ms=framing.delay_ms,
    )


def executor_for(sessions: int | None, framing: Framing) -> type[UniProcExecutor]:
    """An executor that takes no more KV memory than that many sessions can use."""

    class CappedExecutor(UniProcExecutor):
        def determine_available_memory(self) -> list[int]:
            available_bytes: list[int] = super().determine_available_memory()
            config = self.vllm_config
            if sessions is None:
                return available_bytes
            groups = kv_cache_utils.get_kv_cache_groups(config, self.get_kv_cache_specs()[0])
            blocks = blocks_per_request(groups, config.model_config.max_model_len, framing)
            request_bytes = blocks * kv_cache_utils._pool_bytes_per_block(config, groups)
            return [min(available_bytes[0], (sessions + _SPARE_REQUESTS) * request_bytes)]

    return CappedExecutor
