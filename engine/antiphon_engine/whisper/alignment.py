"""Times tokens by where Whisper's decoder looks in the audio, as Whisper's own code does."""

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.onnx_kit.weights import Floats

_MEDIAN_STEPS = 7


def first_steps(attention: Floats, skipped_tokens: int) -> list[int]:
    """Where each token after the skipped ones begins. `attention` is (heads, tokens, steps)."""
    shares = attention / (attention.sum(axis=2, keepdims=True) + 1e-20)
    scores = (shares - shares.mean(axis=1, keepdims=True)) / (
        shares.std(axis=1, keepdims=True) + 1e-20
    )
    reach = _MEDIAN_STEPS // 2
    padded = np.pad(scores[:, skipped_tokens:-1], [(0, 0), (0, 0), (reach, reach)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _MEDIAN_STEPS, axis=2)
    smooth = np.mean([np.sort(head)[..., reach] for head in windows], axis=0)
    return _cheapest_path(-smooth.astype(np.float64))


def _cheapest_path(costs: NDArray[np.float64]) -> list[int]:
    """The column at which the path enters each row, on its way from corner to corner."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, cost in enumerate(costs):
        # The best way in from above, and from there along the row.
        entering, along = np.minimum(totals[row, :-1], totals[row, 1:]), np.cumsum(cost)
        totals[row + 1, 1:] = along + np.minimum.accumulate(entering + cost - along)
    entries = [0] * len(costs)
    row, column = costs.shape
    while row:
        entries[row - 1] = column - 1
        moves = (row - 1, column - 1), (row - 1, column), (row, column - 1)
        row, column = min(moves, key=totals.__getitem__)
    return entries
