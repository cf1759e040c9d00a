"""How much of the card vLLM takes. By itself it demands 92%, however few the sessions."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.core import kv_cache_utils
from vllm.v1.executor import UniProcExecutor

from antiphon_engine.audio.framing import Framing

_MAX_SHARE = 0.92
# For a desktop that shares the card, and for what vLLM allocates after it has measured.
_SPARE_BYTES = 1 << 30
# One request is the leading silence, and one is a turn that flushes while the next begins.
_SPARE_REQUESTS = 2
# The leading silence and 5 s of speech, which is the middle of a long turn.
TYPICAL_TOKENS = 96
# So many have room to reach `max_model_len`. Beyond them, long and short turns even out.
_FULL_LENGTH_SESSIONS = 64


def share_of_card(free_bytes: int, total_bytes: int) -> float:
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


def sessions_in(free_blocks: int, full_blocks: int, typical_blocks: int) -> int:
    spare_blocks = free_blocks - _FULL_LENGTH_SESSIONS * full_blocks
    if spare_blocks < 0:
        return free_blocks // full_blocks
    return _FULL_LENGTH_SESSIONS + spare_blocks // typical_blocks


def all_layers(cache: torch.Tensor, blocks: int) -> torch.Tensor:
    """The one allocation behind every layer's cache, as [block, layer, words]."""
    words = cache.new_empty(0, dtype=torch.int64).set_(cache.untyped_storage())
    page_bytes = cache.stride(0) * cache.element_size() * (len(cache) // blocks)
    return words.view(-1, blocks, page_bytes // words.element_size()).transpose(0, 1)


def executor_for(sessions: int | None, framing: Framing) -> type[UniProcExecutor]:
    """One that takes no more KV memory than that many sessions can use."""

    class ThriftyExecutor(UniProcExecutor):
        def determine_available_memory(self) -> list[int]:
            available_bytes: list[int] = super().determine_available_memory()
            config = self.vllm_config
            if sessions is None or config.cache_config.kv_cache_memory_bytes:
                return available_bytes
            groups = kv_cache_utils.get_kv_cache_groups(config, self.get_kv_cache_specs()[0])
            blocks = blocks_per_request(groups, config.model_config.max_model_len, framing)
            request_bytes = blocks * kv_cache_utils._pool_bytes_per_block(config, groups)
            return [min(available_bytes[0], (sessions + _SPARE_REQUESTS) * request_bytes)]

    return ThriftyExecutor
