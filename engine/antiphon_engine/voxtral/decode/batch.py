"""Packs a stage's spans into one vector for the device, and gives vLLM's attention its view."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from antiphon_engine.voxtral.decode.stream import Span


class LayerGroup(NamedTuple):
    """Layers that have one block table."""

    attention: Sequence[Any]
    """vLLM's `AttentionGroup`s of those layers."""
    block_tokens: int
    table: NDArray[np.int32]


class Rows(NamedTuple):
    """One value for each row of a batch."""

    tokens: Tensor
    positions: Tensor
    store_rows: Tensor
    """Where each position's encoded audio is kept. Padding has row 0."""


class BatchLayout:
    """A vector's layout depends only on its counts of rows and streams, so a CUDA graph can read
    it. Zeros are padding throughout, and a vector of zeros is an empty batch."""

    def __init__(self, config: Any, groups: Sequence[LayerGroup], span_tokens: int) -> None:
        self._config = config
        self._groups = groups
        self._span_tokens = span_tokens

    def sizes(self, rows: int, streams: int) -> list[int]:
        of_groups = [size for g in self._groups for size in (rows, streams * g.table.shape[1])]
        return [rows, rows, rows, streams + 1, streams, *of_groups]

    def pack(self, spans: Sequence[Span], tokens: Sequence[int], rows: int, streams: int) -> Tensor:
        slots, starts, counts = np.array([(s.slot, start, n) for s, start, n in spans]).T
        ends = counts.cumsum()
        positions = np.arange(ends[-1]) + np.repeat(starts + counts - ends, counts)
        row_slots = np.repeat(slots, counts)
        query_starts = np.full(streams + 1, ends[-1])
        query_starts[: len(ends)] = ends - counts
        store_rows = 1 + row_slots * self._span_tokens + positions % self._span_tokens
        parts: list[Any] = [tokens, positions, store_rows, query_starts, starts + counts]
        for _, block_tokens, table in self._groups:
            blocks, offsets = np.divmod(positions, block_tokens)
            parts += [1 + table[row_slots, blocks] * block_tokens + offsets, table[slots].ravel()]
        sizes = self.sizes(rows, streams)
        packed, at = np.zeros(sum(sizes), np.int32), 0
        for part, size in zip(parts, sizes, strict=True):
            packed[at : at + len(part)] = part
            at += size
        return torch.from_numpy(packed)

    @contextmanager
    def unpacked(self, packed: Tensor, rows: int, streams: int) -> Iterator[Rows]:
        """Inside it, the groups' attention layers work on this batch."""
        sizes = self.sizes(rows, streams)
        # Copies, because kernels are compiled for the alignment of their arguments.
        parts = [part.clone() for part in packed[: sum(sizes)].split(sizes)]
        tokens, positions, store_rows, query_starts, lengths, *of_groups = parts
        metadata: dict[str, Any] = {}
        cache_slots: dict[str, Tensor] = {}
        for group, slots, table in zip(self._groups, of_groups[::2], of_groups[1::2], strict=True):
            common = CommonAttentionMetadata(
                query_start_loc=query_starts,
                # Only the GPU's copy can change between replays, and our back ends read no other.
                query_start_loc_cpu=torch.zeros(streams + 1, dtype=torch.int32),
                seq_lens=lengths,
                num_reqs=streams,
                num_actual_tokens=rows,
                max_query_len=min(rows, self._span_tokens),
                max_seq_len=self._config.model_config.max_model_len,
                block_table_tensor=table.view(streams, -1),
                slot_mapping=slots.long() - 1,
            )
            for layers in group.attention:
                metadata |= dict.fromkeys(layers.layer_names, layers.build_metadata(common))
                cache_slots |= dict.fromkeys(layers.layer_names, common.slot_mapping)
        with set_forward_context(metadata, self._config, rows, slot_mapping=cache_slots):
            yield Rows(tokens, positions.long(), store_rows.long())
