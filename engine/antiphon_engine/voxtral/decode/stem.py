"""The mel spectrogram and the two convolutions, for a whole batch as matrix products."""

from typing import Any

import torch
from torch.nn import functional

from antiphon_engine.audio.pcm import FULL_SCALE
from antiphon_engine.voxtral.decode.stream_audio import MEL_HOP_SAMPLES, MEL_WINDOW_SAMPLES

_KERNEL = 3
_DYNAMIC_RANGE = 8.0


class Stem:
    """Gives what the model's `embed_multimodal` gives, which loops over streams in Python."""

    def __init__(self, encoder: Any) -> None:
        self._first, self._second = encoder.whisper_encoder.conv1, encoder.whisper_encoder.conv2
        device = self._first.weight.device
        self._power_floor = 10 ** (encoder.config.global_log_mel_max - _DYNAMIC_RANGE)
        # Real and imaginary parts lie side by side, so doubled filters sum their squares.
        self._filters = encoder.mel_filters.repeat_interleave(2, 0).to(device, torch.float32)
        taper = torch.hann_window(MEL_WINDOW_SAMPLES, dtype=torch.float64, device="cpu")
        fourier = torch.view_as_real(torch.fft.rfft(torch.diag(taper / FULL_SCALE)))
        self._fourier = fourier.flatten(1).to(device, torch.float32)

    def __call__(self, samples: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """From each token's window of samples to its frames, as [token, frame, channel]."""
        frames = samples.unfold(1, MEL_WINDOW_SAMPLES, MEL_HOP_SAMPLES).float()
        power = (frames @ self._fourier).square_() @ self._filters
        mel = power.clamp_(min=self._power_floor).log10_().add_(4).div_(4)
        mel = mel.to(self._first.weight.dtype)
        # Before a stream's first token the convolutions see zeros, not the features of silence.
        is_first = (positions == 0)[:, None, None]
        mel[:, :_KERNEL].masked_fill_(is_first, 0)
        hidden = _convolve(mel, self._first)
        hidden[:, :1].masked_fill_(is_first, 0)
        return _convolve(hidden, self._second)


def _convolve(frames: torch.Tensor, layer: Any) -> torch.Tensor:
    patches = frames.unfold(1, _KERNEL, layer.stride[0]).flatten(2)
    return functional.gelu(functional.linear(patches, layer.weight.flatten(1), layer.bias))
