"""Shares out the blocks of vLLM's KV cache among streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS

SILENCE_SLOT = 0


class CacheGroup(NamedTuple):
    """Layers that have one block table. Any block can serve any group."""

    block_tokens: int
    window_tokens: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def first_block_seen_from(self, position: int) -> int:
        return max(0, position + 1 - self.window_tokens) // self.block_tokens


class BlockCopy(NamedTuple):
    source: int
    target: int


@dataclass(slots=True)
class _Holding:
    columns: list[range]
    """For each group, the part of the slot's table whose blocks are its own."""
    tokens: int = 0
    """How many positions have a block in every group."""


class BlockPool:
    """Block 0 stands for no block. Every turn starts from the leading silence's KV: it reads the
    blocks that the silence fills, and gets copies of those that it will write to."""

    def __init__(
        self, groups: Sequence[CacheGroup], blocks: int, slots: int, max_model_len: int
    ) -> None:
        self.tables = [np.zeros((slots, g.blocks_for(max_model_len)), np.int32) for g in groups]
        self._groups = groups
        self._usable_blocks = blocks - 1
        self._free = list(range(self._usable_blocks, 0, -1))
        self._holdings = {SILENCE_SLOT: _Holding([range(0) for _ in groups])}
        self.extend(SILENCE_SLOT, SILENT_TOKENS)

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / self._usable_blocks

    def reserved_tokens(self, slot: int) -> int:
        """0 for a slot that has not been started."""
        holding = self._holdings.get(slot)
        return holding.tokens if holding else 0

    def held_blocks(self, slot: int) -> int:
        return sum(map(len, self._holdings[slot].columns))

    def blocks_to_start(self, tokens: int, span_tokens: int) -> int:
        """The most that a turn holds on its way to that length, in passes of `span_tokens`."""
        return sum(
            min(
                group.blocks_for(tokens) - SILENT_TOKENS // group.block_tokens,
                group.blocks_for(group.window_tokens + span_tokens) + 1,
            )
            for group in self._groups
        )

    def blocks_to_extend(self, slot: int, tokens: int) -> int:
        held = zip(self._groups, self._holdings[slot].columns, strict=True)
        return sum(max(0, group.blocks_for(tokens) - columns.stop) for group, columns in held)

    def start(self, slot: int) -> list[BlockCopy]:
        """Give the slot the leading silence. The copies must be made before its first pass."""
        shared = [SILENT_TOKENS // group.block_tokens for group in self._groups]
        self._holdings[slot] = holding = _Holding([range(count, count) for count in shared])
        for table in self.tables:
            table[slot] = table[SILENCE_SLOT]
        self.extend(slot, SILENT_TOKENS)
        return [
            BlockCopy(int(table[SILENCE_SLOT, column]), int(table[slot, column]))
            for table, columns in zip(self.tables, holding.columns, strict=True)
            for column in columns
        ]

    def extend(self, slot: int, tokens: int) -> None:
        holding = self._holdings[slot]
        for index, (group, table) in enumerate(zip(self._groups, self.tables, strict=True)):
            columns = holding.columns[index]
            stop = max(columns.stop, group.blocks_for(tokens))
            table[slot, columns.stop : stop] = [self._free.pop() for _ in range(columns.stop, stop)]
            holding.columns[index] = range(columns.start, stop)
        held = zip(self._groups, holding.columns, strict=True)
        holding.tokens = min(group.block_tokens * columns.stop for group, columns in held)

    def slide(self, slot: int, position: int) -> None:
        """Free the blocks that lie behind the window of every position from this one on."""
        holding = self._holdings[slot]
        for index, (group, table) in enumerate(zip(self._groups, self.tables, strict=True)):
            columns = holding.columns[index]
            start = max(columns.start, group.first_block_seen_from(position))
            self._free += table[slot, columns.start : start].tolist()
            table[slot, columns.start : start] = 0
            holding.columns[index] = range(start, columns.stop)

    def release(self, slot: int) -> None:
        if holding := self._holdings.pop(slot, None):
            for table, columns in zip(self.tables, holding.columns, strict=True):
                self._free += table[slot, columns.start : columns.stop].tolist()
