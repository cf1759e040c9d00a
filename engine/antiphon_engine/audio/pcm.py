"""PCM, streaming resampling and G.711."""

import io
from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

Pcm: TypeAlias = NDArray[np.int16]
"""Mono 16-bit samples. Whoever hands an array over never writes to it again."""

Encoding: TypeAlias = Literal["audio/pcm", "audio/pcmu", "audio/pcma"]

LISTEN_RATE_HZ = 16_000
G711_RATE_HZ = 8_000
FULL_SCALE = 32768.0
NO_SAMPLES: Pcm = np.zeros(0, np.int16)

_G711_SUBTYPES = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}


def join(chunks: Sequence[Pcm]) -> Pcm:
    return np.concatenate(chunks) if chunks else NO_SAMPLES


def to_float(samples: Pcm) -> NDArray[np.float32]:
    return samples.astype(np.float32) / np.float32(FULL_SCALE)


def from_float(wave: NDArray[np.floating]) -> Pcm:
    return _round_to_pcm(wave * FULL_SCALE)


def _round_to_pcm(scaled: NDArray[np.floating]) -> Pcm:
    """Round and clip in place; `np.clip` costs several times as much on short arrays."""
    np.rint(scaled, out=scaled)
    np.minimum(scaled, 32767, out=scaled)
    np.maximum(scaled, -32768, out=scaled)
    return scaled.astype(np.int16)


class Resampler:
    """Resamples a stream so that the result does not depend on where its chunks were cut."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        # Through floats, because soxr dithers integer output and silence would become noise.
        self._stream = (
            None if from_hz == to_hz else soxr.ResampleStream(from_hz, to_hz, 1, dtype="float32")
        )

    def push(self, samples: Pcm, *, last: bool = False) -> Pcm:
        """Resample a chunk. With `last`, the filter's tail comes too and the stream is spent."""
        if self._stream is None:
            return samples
        return _round_to_pcm(self._stream.resample_chunk(samples.astype(np.float32), last=last))

    def flush(self) -> Pcm:
        return self.push(NO_SAMPLES, last=True)


def resample(samples: Pcm, from_hz: int, to_hz: int) -> Pcm:
    return Resampler(from_hz, to_hz).push(samples, last=True)


def bytes_per_sample(encoding: Encoding) -> int:
    return 2 if encoding == "audio/pcm" else 1


def decode(data: bytes, encoding: Encoding) -> Pcm:
    """Decode a whole number of samples."""
    if encoding == "audio/pcm":
        return np.frombuffer(data, "<i2")
    return _g711_expansion(encoding)[np.frombuffer(data, np.uint8)]


def encode(samples: Pcm, encoding: Encoding) -> bytes:
    if encoding == "audio/pcm":
        return samples.astype("<i2", copy=False).tobytes()
    return _g711_compression(encoding)[samples.view(np.uint16)].tobytes()


def to_wav(samples: Pcm, rate_hz: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, rate_hz, format="WAV", subtype="PCM_16")
    return file.getvalue()


@cache
def _g711_expansion(encoding: Encoding) -> Pcm:
    table: Pcm = soundfile.read(
        io.BytesIO(bytes(range(256))),
        dtype="int16",
        samplerate=G711_RATE_HZ,
        channels=1,
        format="RAW",
        subtype=_G711_SUBTYPES[encoding],
    )[0]
    return table


@cache
def _g711_compression(encoding: Encoding) -> NDArray[np.uint8]:
    every_sample = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    codes = io.BytesIO()
    # libsndfile negates a sample to look it up, which overflows at -32768.
    soundfile.write(
        codes,
        np.maximum(every_sample, -32767),
        G711_RATE_HZ,
        format="RAW",
        subtype=_G711_SUBTYPES[encoding],
    )
    return np.frombuffer(codes.getvalue(), np.uint8)
