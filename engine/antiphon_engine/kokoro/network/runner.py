"""Runs the network: on a GPU in half precision, with a CUDA graph for each padded length."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon_engine.host.cuda_graphs import Graphs, Padded
from antiphon_engine.kokoro.gpu_memory import lanes_on
from antiphon_engine.kokoro.network import layers
from antiphon_engine.kokoro.network.sound import SoundModel
from antiphon_engine.kokoro.network.text import TextModel
from antiphon_engine.kokoro.network.vocoder import FRAME_SAMPLES
from antiphon_engine.kokoro.network.weights import Weights
from antiphon_engine.kokoro.phrase import CPU_MAX_PHONEMES, CPU_STRAINED_S, STYLE_SIZE, Phrase, Wave

logger = logging.getLogger(__name__)

ID_LENGTHS = (16, 32, 48, 64, 96, 128, 176, 224)
FRAME_LENGTHS = (64, 96, 128, 160, 192, 240, 304, 384, 480, 608, 768)
_MAX_IDS = ID_LENGTHS[-1]
# A phrase goes to the device as one row of floats: its style, speed, length and ids.
_SPEED, _COUNT, _IDS = STYLE_SIZE, STYLE_SIZE + 1, STYLE_SIZE + 2


class TorchLane:
    """A `Lane`. One phrase is mostly small kernels, which leave the GPU room for others."""

    def __init__(
        self, read: Padded, voice: Padded, device: torch.device, stream: torch.cuda.Stream | None
    ) -> None:
        self.read = read
        self._voice = voice
        self._device = device
        self._stream = stream

    def start(self, phrase: Phrase) -> None:
        self._stages = self._say(phrase)
        self._next_stage()

    def wave(self) -> Wave | None:
        return None if self._stream and not self._stream.query() else self._next_stage()

    @torch.no_grad()
    def _next_stage(self) -> Wave | None:
        with torch.cuda.stream(self._stream):
            return next(self._stages)

    def _say(self, phrase: Phrase) -> Iterator[Wave | None]:
        """Yields None wherever it needs the GPU to have finished."""
        request = upload(phrase, self._device)
        phonemes, ends = self.read(padded(len(phrase.ids), ID_LENGTHS), request)
        last_end = ends[-1].to("cpu", non_blocking=True)
        yield None
        frames = int(last_end)
        (wave,) = self._voice(padded(frames, FRAME_LENGTHS), request, phonemes, ends)
        samples = wave[: frames * FRAME_SAMPLES].to("cpu", non_blocking=True)
        yield None
        yield samples.numpy()


def upload(phrase: Phrase, device: torch.device) -> Tensor:
    row = np.zeros(_IDS + _MAX_IDS, np.float32)
    row[:_SPEED] = phrase.style
    row[_SPEED : _IDS + len(phrase.ids)] = phrase.speed, len(phrase.ids), *phrase.ids
    return torch.from_numpy(row).to(device, non_blocking=True)


class TorchRunner:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        weights = Weights(path, device, dtype)
        is_gpu = device.type == "cuda"
        self.apply_norm = _quickest_norm(weights) if is_gpu else layers.apply_norm
        self.text = TextModel(weights)
        self.sound = SoundModel(weights, self.apply_norm)
        self.name = f"torch on {torch.cuda.get_device_name(device) if is_gpu else 'the CPU'}"
        if is_gpu and self.apply_norm is layers.apply_norm:
            self.name += ", without Triton"
        self.max_phonemes = _MAX_IDS - 2 if is_gpu else CPU_MAX_PHONEMES
        self.strained_s = 0.1 if is_gpu else CPU_STRAINED_S
        self.lanes = [TorchLane(self._read, self._voice, device, None)]
        self.device = device

    @classmethod
    def for_this_machine(cls, path: Path) -> "TorchRunner":
        if not torch.cuda.is_available():
            return cls(path, torch.device("cpu"), torch.float32)
        runner = cls(path, torch.device("cuda"), torch.float16)
        card_mib = torch.cuda.mem_get_info()[1] >> 20
        runner.lanes = [runner._capture() for _ in range(lanes_on(card_mib))]
        torch.cuda.empty_cache()
        return runner

    @torch.no_grad()
    def _capture(self) -> TorchLane:
        request = upload(Phrase([0, 0], np.zeros(STYLE_SIZE, np.float32), 4.0), self.device)
        phonemes, ends = self._read(ID_LENGTHS[0], request)
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        voice = Graphs(self._voice, FRAME_LENGTHS, (request, phonemes, ends), stream, pool)
        read = Graphs(self._read, ID_LENGTHS, (request,), stream, pool)
        return TorchLane(read, voice, self.device, stream)

    def _read(self, rows: int, request: Tensor) -> tuple[Tensor, ...]:
        ids, span = request[_IDS : _IDS + rows].long(), layers.Span(rows, request[_COUNT].int())
        phonemes, ends = self.text(ids, span, request[:STYLE_SIZE], request[_SPEED])
        spare = _MAX_IDS - rows
        return functional.pad(phonemes, (0, 0, 0, spare)), torch.cat([ends, ends[-1].expand(spare)])

    def _voice(self, rows: int, request: Tensor, *reading: Tensor) -> tuple[Tensor, ...]:
        phonemes, ends = reading
        return (self.sound(phonemes, ends, request[:STYLE_SIZE], rows),)


def padded(length: int, lengths: Sequence[int]) -> int:
    """Past the last there is no graph, but cuDNN is still quicker on a length that it has met."""
    return next((fit for fit in lengths if fit >= length), length + -length % 256)


def _quickest_norm(weights: Weights) -> layers.ApplyNorm:
    """Triton needs a C compiler and a card that it knows. Without it, the voice is slower."""
    norm = layers.Norm.load(weights, "/encoder/F0.0/norm1")
    x = torch.randn(40, norm.bias.shape[1], device=weights.device, dtype=weights.dtype)
    span = layers.Span(len(x), torch.tensor(33, dtype=torch.int32, device=weights.device))
    trial = (norm, x, x[0, : STYLE_SIZE // 2].float() / 8, span)
    try:
        from antiphon_engine.kokoro.network.kernels import apply_norm

        torch.testing.assert_close(
            apply_norm(*trial), layers.apply_norm(*trial), atol=0.01, rtol=0.01
        )
    except Exception:
        logger.exception("Kokoro runs without its Triton kernels")
        return layers.apply_norm
    return apply_norm
