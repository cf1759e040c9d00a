"""Replays a function's kernels with one launch, for models whose host code would be the limit."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Padded: TypeAlias = Callable[..., tuple[Tensor, ...]]
"""Takes a padded length, which alone decides its kernels, and then tensors."""


class Graphs:
    """A `Padded` that replays. All graphs share their memory, so a result is copied out at once."""

    def __init__(
        self,
        function: Padded,
        lengths: Sequence[int],
        examples: Sequence[Tensor],
        stream: torch.cuda.Stream,
        pool: tuple[int, int],
    ) -> None:
        self._function = function
        self._inputs = [example.clone() for example in examples]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        stream.wait_stream(torch.cuda.current_stream())
        # The longest goes first, so that the others fit in its memory.
        for length in sorted(lengths, reverse=True):
            with torch.cuda.stream(stream):
                # Libraries choose and load their kernels on first use, which cannot be captured.
                function(length, *self._inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                self._graphs[length] = graph, function(length, *self._inputs)
            # A first replay uploads the graph, and no caller should wait for that.
            graph.replay()
            torch.cuda.synchronize()

    def __call__(self, length: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """An input may have fewer rows than its example. The rest keep their old values."""
        if length not in self._graphs:
            return self._function(length, *inputs)
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed[: len(given)].copy_(given, non_blocking=True)
        graph, outputs = self._graphs[length]
        graph.replay()
        return tuple(output.clone() for output in outputs)
