"""The layers that Kokoro is made of. None lets padding change what it gives for the real rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from antiphon_engine.kokoro.network.weights import Weights

EPSILON = 1e-5
LEAK = 0.2
# Tensor cores need the channels in whole groups.
_CHANNEL_GROUP = 16


@dataclass
class Span:
    """How many of an activation's rows are real."""

    rows: int
    count: Tensor

    def scaled(self, factor: int, extra: int = 0) -> "Span":
        return Span(self.rows * factor + extra, self.count * factor + extra)

    @cached_property
    def positions(self) -> Tensor:
        return torch.arange(self.rows, device=self.count.device)

    @cached_property
    def padding(self) -> Tensor:
        return (self.positions >= self.count)[:, None]

    @cached_property
    def backwards(self) -> Tensor:
        """Indices that reverse the real rows, and leave the padding after them."""
        return torch.where(self.padding[:, 0], self.positions, self.count - 1 - self.positions)

    def masked(self, x: Tensor) -> Tensor:
        return x.masked_fill(self.padding, 0)


def widened(x: Tensor, dim: int) -> Tensor:
    """With zero channels added, up to a whole group."""
    after = (0, 0) * (x.dim() - 1 - dim)
    return functional.pad(x, (*after, 0, -x.shape[dim] % _CHANNEL_GROUP))


class Linear:
    def __init__(self, weights: Weights, *paths: str) -> None:
        """Several layers with the same input give their outputs side by side."""
        matrices = [weights.of(f"{path}/MatMul")[0] for path in paths]
        self._matrix = torch.cat(matrices, 1).to(weights.dtype)
        self._bias = torch.cat([weights.of(f"{path}/Add")[0] for path in paths]).to(weights.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self._bias, x, self._matrix)


class LayerNorm:
    def __init__(self, weights: Weights, path: str, epsilon: float = EPSILON) -> None:
        gain, shift = weights.of(f"{path}/LayerNormalization")
        self._gain, self._shift = gain.to(weights.dtype), shift.to(weights.dtype)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], self._gain, self._shift, self._epsilon)


class Conv:
    """A convolution over time.

    Keeps the length, and wants zeros in the padding. The caller adds `bias` where it counts: a norm
    over time would only take it away again.
    """

    def __init__(self, kernel: Tensor, bias: Tensor, dtype: torch.dtype, dilation: int = 1) -> None:
        kernel = widened(widened(kernel, 0), 1)[:, :, None].to(dtype)
        self._kernel = kernel.contiguous(memory_format=torch.channels_last)
        self._dilation = (1, dilation)
        self._padding = (0, dilation * (kernel.shape[3] // 2))
        self.bias = widened(bias, 0).to(dtype)

    @classmethod
    def load(cls, weights: Weights, path: str, dilation: int = 1) -> "Conv":
        kernel, bias = weights.of(f"{path}/Conv")
        return cls(kernel, bias, weights.dtype, dilation)

    def __call__(self, x: Tensor) -> Tensor:
        image = x.reshape(1, 1, *x.shape).permute(0, 3, 1, 2)
        out = functional.conv2d(image, self._kernel, None, 1, self._padding, self._dilation)
        return out[0, :, 0].T.contiguous()


def interleaving(kernel: Tensor, stride: int, padding: int) -> Tensor:
    """A transposed convolution's kernel as an ordinary one, which gives `stride` rows in each."""
    reach = -(-padding // stride)
    lead = reach * stride - padding
    taps = functional.pad(kernel, (lead, (2 * reach + 1) * stride - lead - kernel.shape[2]))
    return taps.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)


def windowed(x: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor:
    """A convolution as a matrix product: for few channels, or where float32 must mean float32."""
    windows = functional.pad(x, (0, 0, padding, padding)).unfold(0, kernel.shape[2], stride)
    return windows.flatten(1) @ kernel.flatten(1).T


class TwoWayLstm:
    """Both directions as one LSTM of twice the width, half of which reads the rows reversed.

    That keeps the padding last for both, in half the steps of two LSTMs.
    """

    def __init__(self, weights: Weights, path: str) -> None:
        of_input, of_state, biases = weights.of(f"{path}/LSTM")[:3]
        lstm = torch.nn.LSTM(2 * of_input.shape[2], 2 * of_state.shape[2], device="meta")
        merged = {
            "weight_ih_l0": torch.cat([torch.block_diag(*gate) for gate in _gates(of_input)]),
            "weight_hh_l0": torch.cat([torch.block_diag(*gate) for gate in _gates(of_state)]),
        }
        for name, bias in zip(("bias_ih_l0", "bias_hh_l0"), biases.chunk(2, 1), strict=True):
            merged[name] = torch.cat([gate.flatten() for gate in _gates(bias)])
        lstm.load_state_dict(merged, assign=True)
        self._lstm = lstm.to(weights.dtype).eval().requires_grad_(False)
        self._lstm.flatten_parameters()

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        both = torch.cat([x, x.index_select(0, span.backwards)], 1)
        forwards, backwards = self._lstm(both[:, None])[0][:, 0].chunk(2, 1)
        return torch.cat([forwards, backwards.index_select(0, span.backwards)], 1)


def _gates(stacked: Tensor) -> tuple[Tensor, ...]:
    """An LSTM's weights, with the gates moved from ONNX's order to torch's."""
    entry, output, forget, cell = stacked.chunk(4, 1)
    return entry, forget, cell, output


class Norm(NamedTuple):
    """A norm over time whose gain and shift follow the style, and the activation after it."""

    matrix: Tensor
    """(gain or shift, channels, style)"""
    bias: Tensor
    snake: Tensor | None
    """The snake activation's frequency for each channel. With none, it is a leaky ReLU."""

    @classmethod
    def load(cls, weights: Weights, path: str, snake: Tensor | None = None) -> "Norm":
        matrix, bias = (widened(t.unflatten(0, (2, -1)), 1) for t in weights.of(f"{path}/fc/Gemm"))
        return cls(matrix.contiguous(), bias.contiguous(), snake)


ApplyNorm: TypeAlias = Callable[[Norm, Tensor, Tensor, Span], Tensor]
"""Takes the activation and then the style. The padding comes out as zeros."""


def apply_norm(norm: Norm, x: Tensor, style: Tensor, span: Span) -> Tensor:
    gain, shift = norm.matrix @ style + norm.bias
    y = span.masked(x.float())
    y = span.masked(y - y.sum(0) / span.count)
    scale = (1 + gain) * torch.rsqrt(y.square().sum(0) / span.count + EPSILON)
    y = torch.addcmul(shift, y, scale)
    if norm.snake is None:
        y = functional.leaky_relu(y, LEAK)
    else:
        y = torch.addcdiv(y, torch.sin(y * norm.snake).square(), norm.snake)
    return span.masked(y.to(x.dtype))
