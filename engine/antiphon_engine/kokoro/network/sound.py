"""The second half of Kokoro: from timed phonemes to pitch, and on to what the vocoder takes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from antiphon_engine.kokoro.network.layers import (
    ApplyNorm,
    Conv,
    Norm,
    Span,
    TwoWayLstm,
    widened,
    windowed,
)
from antiphon_engine.kokoro.network.vocoder import Vocoder
from antiphon_engine.kokoro.network.weights import Weights

_SOUND_CHANNELS = 512


class _Block:
    """Two styled convolutions and a shortcut. One that has a `pool` doubles the rows."""

    def __init__(self, weights: Weights, path: str, apply_norm: ApplyNorm) -> None:
        self._apply_norm = apply_norm
        self._norms = [Norm.load(weights, f"{path}/norm{index}") for index in (1, 2)]
        self._convs = [Conv.load(weights, f"{path}/conv{index}") for index in (1, 2)]
        self._shortcut = self._pool = None
        if weights.has(node := f"{path}/conv1x1/Conv"):
            self._shortcut = widened(weights.of(node)[0][:, :, 0], 1).to(weights.dtype)
        if weights.has(node := f"{path}/pool/ConvTranspose"):
            kernel, bias = weights.of(node)
            self._pool = widened(torch.cat([kernel[:, 0].T, bias[None]]), 1).to(weights.dtype)

    def __call__(self, x: Tensor, style: Tensor, span: Span) -> Tensor:
        y = self._apply_norm(self._norms[0], x, style, span)
        if self._shortcut is not None:
            x = x @ self._shortcut.T
        if self._pool is not None:
            of_next, of_even, of_odd, bias = self._pool
            odd = y * of_odd + functional.pad(y[1:], (0, 0, 0, 1)) * of_next
            span = span.scaled(2)
            y = span.masked(torch.stack([y * of_even, odd], 1).flatten(0, 1) + bias)
            x = torch.stack([x, x], 1).flatten(0, 1)
        y = self._apply_norm(self._norms[1], self._convs[0](y), style, span)
        return (x + self._convs[1](y) + self._convs[1].bias) * math.sqrt(0.5)


class _Curve:
    """Pitch or loudness, at two values a frame."""

    def __init__(self, weights: Weights, name: str, apply_norm: ApplyNorm) -> None:
        self._blocks = [_Block(weights, f"/encoder/{name}.{n}", apply_norm) for n in range(3)]
        self._exit = weights.of(f"/encoder/{name}_proj/Conv")
        self._to_frames = weights.of(f"/decoder/decoder/{name}_conv/Conv")

    def __call__(self, x: Tensor, style: Tensor, frames: Span, halves: Span) -> Tensor:
        for block, span in zip(self._blocks, (frames, frames, halves), strict=True):
            x = block(x, style, span)
        kernel, bias = self._exit
        return halves.masked(torch.addmm(bias, x.float(), kernel[0]))

    def by_frame(self, curve: Tensor) -> Tensor:
        kernel, bias = self._to_frames
        return windowed(curve, kernel, 2, 1) + bias


class SoundModel:
    def __init__(self, weights: Weights, apply_norm: ApplyNorm) -> None:
        self._lstm = TwoWayLstm(weights, "/encoder/shared")
        self._pitch = _Curve(weights, "F0", apply_norm)
        self._loudness = _Curve(weights, "N", apply_norm)
        root = "/decoder/decoder"
        self._entry = _Block(weights, f"{root}/encode", apply_norm)
        self._reminder = Conv.load(weights, f"{root}/asr_res/asr_res.0")
        self._blocks = [_Block(weights, f"{root}/decode.{n}", apply_norm) for n in range(4)]
        self.vocoder = Vocoder(weights, apply_norm)

    def __call__(self, phonemes: Tensor, ends: Tensor, style: Tensor, rows: int) -> Tensor:
        """Takes what `TextModel` gave, and gives the samples of `rows` frames."""
        x, pitch_hz, halves = self.decode(phonemes, ends, style, rows)
        source = self.vocoder.source(pitch_hz, halves)
        return self.vocoder(x, source, style.chunk(2)[0], halves)

    def decode(
        self, phonemes: Tensor, ends: Tensor, style: Tensor, rows: int
    ) -> tuple[Tensor, Tensor, Span]:
        """The vocoder's input and the pitch, for each half of a frame."""
        timbre, manner = style.chunk(2)
        frames = Span(rows, ends[-1].int())
        halves = frames.scaled(2)
        spoken = torch.searchsorted(ends, frames.positions, right=True).clamp(max=len(ends) - 1)
        x = phonemes.index_select(0, spoken)
        prosody = self._lstm(x[:, :-_SOUND_CHANNELS], frames)
        sounds = x[:, -_SOUND_CHANNELS:].contiguous()
        pitch_hz = self._pitch(prosody, manner, frames, halves)
        loudness = self._loudness(prosody, manner, frames, halves)
        curves = torch.cat([self._pitch.by_frame(pitch_hz), self._loudness.by_frame(loudness)], 1)
        curves = widened(curves, 1).to(x.dtype)
        reminder = self._reminder(sounds) + self._reminder.bias
        x = self._entry(torch.cat([sounds, curves], 1), timbre, frames)
        for block in self._blocks:
            x = block(torch.cat([x, reminder, curves], 1), timbre, frames)
        return x, pitch_hz, halves
