"""Probes of vLLM's Voxtral model code."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from mistral_common.tokens.tokenizers import audio as mistral_audio
from vllm.model_executor.models import voxtral, voxtral_realtime, whisper_causal

from antiphon_engine.audio import framing
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, from_float, to_float
from antiphon_engine.voxtral.decode.checkpoint import GEOMETRY
from antiphon_engine.voxtral.decode.probes import expect
from antiphon_engine.voxtral.decode.stem import Stem
from antiphon_engine.voxtral.decode.stream_audio import (
    MEL_HOP_SAMPLES,
    MEL_WINDOW_SAMPLES,
    StreamAudio,
)

_MODEL = voxtral_realtime.VoxtralRealtimeGeneration
_MEL_BINS = 16
_LONGEST_CONTEXT = 131_072


def profiles_one_frame() -> None:
    info = _MODEL._processor_factory.info(
        SimpleNamespace(model_config=SimpleNamespace(max_model_len=_LONGEST_CONTEXT))
    )
    info.get_tokenizer = _tokenizer
    samples = info.get_max_audio_array_len()
    expect(
        samples <= framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens * framing.TOKEN_SAMPLES,
        f"it profiles with {samples:,} samples at a limit of {_LONGEST_CONTEXT:,} tokens",
    )


def stops_at_the_limit() -> None:
    limit = framing.MIN_MODEL_LEN
    frames = asyncio.run(_stock_frames(_noise(2 * limit * framing.TOKEN_SAMPLES), limit))
    tokens = framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens + len(frames)
    expect(tokens <= limit, f"a stream ran to {tokens} tokens at a limit of {limit}")


def frames_audio_as_we_do() -> None:
    pcm = _noise(LISTEN_RATE_HZ + 77)
    frames = asyncio.run(_stock_frames(pcm, _LONGEST_CONTEXT))
    steps = framing.VOXTRAL_DEFAULT_FRAMING.total_steps(len(pcm))
    expect(len(frames) == steps, f"it takes {len(frames)} steps where {steps} are expected")

    model = _stem_only_model()
    audio = StreamAudio(framing.VOXTRAL_DEFAULT_FRAMING)
    audio.append(pcm.tobytes())
    audio.flushing = True
    positions = range(audio.ready_tokens)
    samples = torch.frombuffer(bytearray().join(map(audio.window, positions)), dtype=torch.int16)
    with torch.no_grad():
        theirs = torch.cat(_MODEL.embed_multimodal(model, audio_arrays=frames))
        ours = Stem(model.whisper_encoder)(
            samples.view(len(positions), -1), torch.tensor(positions)
        ).flatten(1)
    error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
    expect(error < 1e-3, f"a token's audio embedding differs by {error:.1%}")


def _noise(samples: int) -> Pcm:
    return from_float(np.random.default_rng(0).normal(0, 0.1, samples))


def _tokenizer(*_: object) -> Any:
    """The part of Voxtral's tokenizer that frames audio."""
    mel = mistral_audio.AudioSpectrogramConfig(_MEL_BINS, MEL_HOP_SAMPLES, MEL_WINDOW_SAMPLES)
    config = mistral_audio.AudioConfig(
        encoding_config=mel,
        transcription_delay_ms=framing.VOXTRAL_DEFAULT_FRAMING.delay_ms,
        transcription_format=mistral_audio.TranscriptionFormat.STREAMING,
        **{name: value for name, value in GEOMETRY.items() if not hasattr(mel, name)},
    )
    encoder = mock.MagicMock(audio_config=config)
    encoder.encode_streaming_tokens.return_value = [0] * (
        framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens - 1
    )
    encoder.get_padding_audio.return_value = [
        SimpleNamespace(audio_array=np.zeros(tokens * framing.TOKEN_SAMPLES, np.float32))
        for tokens in (config.n_left_pad_tokens, config.n_right_pad_tokens())
    ]
    return SimpleNamespace(instruct=SimpleNamespace(audio_encoder=encoder, start=lambda: [0]))


async def _stock_frames(pcm: Pcm, max_model_len: int) -> list[torch.Tensor]:
    async def microphone() -> AsyncIterator[Any]:
        yield to_float(pcm)

    feedback: asyncio.Queue[list[int]] = asyncio.Queue()
    limit = SimpleNamespace(max_model_len=max_model_len)
    frames = []
    with mock.patch.object(voxtral_realtime, "cached_tokenizer_from_config", _tokenizer):
        async with asyncio.timeout(60):
            async for prompt in _MODEL.buffer_realtime_audio(microphone(), feedback, limit):
                frames.append(torch.from_numpy(prompt["multi_modal_data"]["audio"][0]))
                feedback.put_nowait([0])
    return frames


def _stem_only_model() -> Any:
    """vLLM's own spectrogram and convolutions, with random weights and no layers after them."""
    torch.manual_seed(0)
    layers = object.__new__(whisper_causal.WhisperCausalEncoder)
    torch.nn.Module.__init__(layers)
    layers.conv1 = whisper_causal.WhisperCausalConv1d(_MEL_BINS, 8, kernel_size=3)
    layers.conv2 = whisper_causal.WhisperCausalConv1d(8, 8, kernel_size=3, stride=2)
    layers.total_stride = 2
    encoder = SimpleNamespace(
        whisper_encoder=layers,
        dtype=torch.float32,
        mel_filters=torch.rand(MEL_WINDOW_SAMPLES // 2 + 1, _MEL_BINS) ** 20,
        config=SimpleNamespace(
            window_size=MEL_WINDOW_SAMPLES, hop_length=MEL_HOP_SAMPLES, global_log_mel_max=1.5
        ),
    )
    spectrogram = voxtral.VoxtralEncoderModel.compute_whisper_melspec
    encoder.compute_whisper_melspec = partial(spectrogram, encoder)
    return SimpleNamespace(
        whisper_encoder=encoder,
        config=SimpleNamespace(audio_config=SimpleNamespace(block_pool_size=4)),
        _parse_and_validate_audio_arrays=lambda audio_arrays: audio_arrays,
    )
