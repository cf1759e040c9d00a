"""Kokoro's vocoder, which is most of its arithmetic: it shapes a buzz at the right pitch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from antiphon_engine.kokoro import RATE_HZ
from antiphon_engine.kokoro.network.layers import (
    ApplyNorm,
    Conv,
    Norm,
    Span,
    interleaving,
    windowed,
)
from antiphon_engine.kokoro.network.weights import Weights

FRAME_SAMPLES = 600
_ROOT = "/decoder/decoder/generator"
_NAMES = "decoder.decoder.generator"
_HALF_FRAME_SAMPLES = FRAME_SAMPLES // 2
_WINDOW, _HOP, _BINS = 20, 5, 11
_STRIDES = (10, 6)
_MIN_VOICED_HZ = 10
_HARMONIC_LEVEL = 0.1
_ROUNDING = 1e-6


class _SnakeBlock:
    """The vocoder's residual block, with snake activations.

    Leaves `bias` for the caller to add: inside the block, only norms would see it.
    """

    def __init__(self, weights: Weights, name: str, apply_norm: ApplyNorm) -> None:
        def layer(half: int, index: int, dilation: int) -> tuple[Norm, Conv]:
            snake = weights.named(f"{_NAMES}.{name}.alpha{half}.{index}").flatten()
            norm = Norm.load(weights, f"{_ROOT}/{name}/adain{half}.{index}", snake)
            return norm, Conv.load(weights, f"{_ROOT}/{name}/convs{half}.{index}", dilation)

        self._apply_norm = apply_norm
        self._pairs = [(layer(1, n, 2 * n + 1), layer(2, n, 1)) for n in range(3)]
        self.bias = sum(conv.bias.float() for _, (_, conv) in self._pairs)

    def __call__(self, x: Tensor, style: Tensor, span: Span) -> Tensor:
        for pair in self._pairs:
            y = x
            for norm, conv in pair:
                y = conv(self._apply_norm(norm, y, style, span))
            x = x + y
        return x


class _Stage:
    """Multiplies the rows, mixes in the source, and averages three blocks."""

    def __init__(self, weights: Weights, index: int, apply_norm: ApplyNorm) -> None:
        self._stride = stride = _STRIDES[index]
        self._is_last = index == len(_STRIDES) - 1
        kernel, bias = weights.of(f"{_ROOT}/ups.{index}/ConvTranspose")
        self._stretch = Conv(interleaving(kernel, stride, stride // 2), bias, weights.dtype)
        source_kernel, source_bias = weights.of(f"{_ROOT}/noise_convs.{index}/Conv")
        self._source_kernel = source_kernel.to(weights.dtype)
        self._source_block = _SnakeBlock(weights, f"noise_res.{index}", apply_norm)
        self._blocks = [
            _SnakeBlock(weights, f"resblocks.{3 * index + n}", apply_norm) for n in range(3)
        ]
        of_blocks = sum(block.bias for block in self._blocks) / len(self._blocks)
        self._bias = (bias + source_bias + self._source_block.bias + of_blocks).to(weights.dtype)

    def __call__(self, x: Tensor, source: Tensor, style: Tensor, span: Span) -> tuple[Tensor, Span]:
        x = self._stretch(span.masked(functional.leaky_relu(x, 0.1)))
        x = x.view(span.rows * self._stride, -1)
        span = span.scaled(self._stride, self._is_last)
        if self._is_last:
            x = torch.cat([x[1:2], x])
        step = len(source) // span.rows
        x = x + self._source_block(
            windowed(source, self._source_kernel, step, step // 2), style, span
        )
        first, second, third = (block(x, style, span) for block in self._blocks)
        return torch.add(self._bias, first + second + third, alpha=1 / 3), span


class Vocoder:
    def __init__(self, weights: Weights, apply_norm: ApplyNorm) -> None:
        self._dtype = weights.dtype
        (self._harmonics,) = weights.of(f"{_ROOT}/m_source/l_sin_gen/Mul")[0]
        (self._mix,) = weights.of(f"{_ROOT}/m_source/l_linear/MatMul")
        (self._mix_bias,) = weights.of(f"{_ROOT}/m_source/l_linear/Add")
        (window,) = weights.of(f"{_ROOT}/STFT")
        basis = torch.fft.rfft(torch.diag(window.cpu().double())).T
        self._analysis = torch.cat([basis.real, basis.imag])[:, None].float().to(weights.device)
        self._stages = [_Stage(weights, index, apply_norm) for index in range(len(_STRIDES))]
        self._exit = Conv.load(weights, f"{_ROOT}/conv_post")
        inverse = weights.named(f"{_NAMES}.stft.istft.stft.inverse_basis") * (_WINDOW / _HOP)
        self._synthesis = interleaving(inverse, _HOP, _WINDOW // 2).contiguous()

    def source(self, pitch_hz: Tensor, halves: Span) -> Tensor:
        """The buzz's magnitudes and phases. It needs float32, and a pitch of 0 in the padding."""
        turns = (pitch_hz * self._harmonics / RATE_HZ % 1).T.cumsum(1)
        angles = (turns * math.tau * _HALF_FRAME_SAMPLES)[None]
        angles = functional.interpolate(angles, scale_factor=_HALF_FRAME_SAMPLES, mode="linear")[0]
        buzz = (self._mix * angles.sin()).sum(0).view(halves.rows, -1)
        level = (pitch_hz > _MIN_VOICED_HZ) * _HARMONIC_LEVEL
        buzz = torch.tanh(buzz * level + self._mix_bias).view(-1, 1)
        # Both ends are mirrored, and the far one is the clause's own.
        last = halves.count * _HALF_FRAME_SAMPLES - 1
        places = torch.arange(-_WINDOW // 2, len(buzz) + _WINDOW // 2, device=buzz.device)
        mirrored = buzz.index_select(0, (last - (last - places.abs()).abs()).clamp(min=0))
        real, imaginary = windowed(mirrored, self._analysis, _HOP, 0).chunk(2, 1)
        magnitude = torch.hypot(real, imaginary)
        # What is only rounding has no sign and no phase, which keeps all devices alike.
        phase = torch.atan2(imaginary.masked_fill(imaginary.abs() < _ROUNDING, 0), real)
        phase = phase.masked_fill(magnitude < _ROUNDING, 0)
        hops = halves.scaled(_HALF_FRAME_SAMPLES // _HOP, 1)
        return hops.masked(torch.cat([magnitude, phase], 1))

    def __call__(self, x: Tensor, source: Tensor, style: Tensor, span: Span) -> Tensor:
        source = source.to(self._dtype)
        for stage in self._stages:
            x, span = stage(x, source, style, span)
        x = self._exit(span.masked(functional.leaky_relu(x))).float() + self._exit.bias
        magnitude, phase = x[:, :_BINS].exp(), x[:, _BINS : 2 * _BINS].sin()
        spectrum = span.masked(torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1))
        reach = self._synthesis.shape[2] // 2
        return windowed(spectrum, self._synthesis, 1, reach)[:-1].flatten()
