"""The mel spectrogram and the two convolutions, for a whole batch as matrix products."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional

from antiphon_engine.audio.pcm import FULL_SCALE
from antiphon_engine.host.cuda_graphs import Graphs
from antiphon_engine.voxtral.decode.stream_audio import (
    MEL_HOP_SAMPLES,
    MEL_WINDOW_SAMPLES,
    WINDOW_SAMPLES,
    StreamAudio,
)

_KERNEL = 3
_DYNAMIC_RANGE = 8.0


class Stem:
    """Gives what the model's `embed_multimodal` gives, which loops over streams in Python."""

    def __init__(self, encoder: Any) -> None:
        self._first, self._second = encoder.whisper_encoder.conv1, encoder.whisper_encoder.conv2
        self._device = self._first.weight.device
        self._power_floor = 10 ** (encoder.config.global_log_mel_max - _DYNAMIC_RANGE)
        # Real and imaginary parts lie side by side, so doubled filters sum their squares.
        self._filters = encoder.mel_filters.repeat_interleave(2, 0).to(self._device, torch.float32)
        taper = torch.hann_window(MEL_WINDOW_SAMPLES, dtype=torch.float64, device="cpu")
        fourier = torch.view_as_real(torch.fft.rfft(torch.diag(taper / FULL_SCALE)))
        self._fourier = fourier.flatten(1).to(self._device, torch.float32)
        self._graph_rows: Sequence[int] = ()

    def capture(self, graph_rows: Sequence[int]) -> None:
        """Make a CUDA graph for each of these batch sizes. Others are padded to the next."""
        windows = self._fourier.new_zeros(max(graph_rows), WINDOW_SAMPLES, dtype=torch.int16)
        self._graphs = Graphs(
            lambda rows, samples: (self._transform(samples[:rows]),),
            graph_rows,
            [windows],
            torch.cuda.Stream(),
            torch.cuda.graph_pool_handle(),
        )
        self._graph_rows = sorted(graph_rows)

    def embed(self, spans: Iterable[tuple[StreamAudio, int, int]]) -> torch.Tensor:
        """One row for each token of each (audio, first position, token count)."""
        tokens = [(audio, first + i) for audio, first, count in spans for i in range(count)]
        pcm = bytearray().join([audio.window(position) for audio, position in tokens])
        samples = torch.frombuffer(pcm, dtype=torch.int16).view(-1, WINDOW_SAMPLES)
        if self._device.type != "cpu":
            samples = samples.pin_memory()
        # Before a stream's first token the convolutions see zeros, not the features of silence.
        openers = [row for row, (_, position) in enumerate(tokens) if position == 0]
        fit = bisect_left(self._graph_rows, len(tokens))
        if openers or fit == len(self._graph_rows):
            return self._transform(samples.to(self._device, non_blocking=True), openers)
        return self._graphs(self._graph_rows[fit], samples)[0][: len(tokens)]

    def _transform(self, samples: torch.Tensor, openers: Sequence[int] = ()) -> torch.Tensor:
        frames = samples.unfold(1, MEL_WINDOW_SAMPLES, MEL_HOP_SAMPLES).float()
        power = (frames @ self._fourier).square_() @ self._filters
        mel = power.clamp_(min=self._power_floor).log10_().add_(4).div_(4)
        mel = mel.to(self._first.weight.dtype)
        if openers:
            mel[openers, :_KERNEL] = 0
        hidden = _convolve(mel, self._first)
        if openers:
            hidden[openers, 0] = 0
        return _convolve(hidden, self._second).flatten(1)


def _convolve(frames: torch.Tensor, layer: Any) -> torch.Tensor:
    patches = frames.unfold(1, _KERNEL, layer.stride[0]).flatten(2)
    return functional.gelu(functional.linear(patches, layer.weight.flatten(1), layer.bias))
