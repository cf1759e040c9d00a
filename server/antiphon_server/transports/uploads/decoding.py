"""From an uploaded file to samples in which turn detection finds even quiet speech."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

import numpy as np

from antiphon_engine.audio.files import AudioFileError, AudioTooLong, read_audio
from antiphon_engine.audio.pcm import FULL_SCALE, LISTEN_RATE_HZ, Pcm
from antiphon_server.session import limits
from antiphon_server.session.errors import Refused

# Few, so that live sessions keep the CPU.
_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="upload")

_BLOCK_SAMPLES = LISTEN_RATE_HZ // 10
_REACH_BLOCKS = 6
_QUIET_PEAK = 0.1 * FULL_SCALE
_MAX_GAIN = 100


class _Revocable:
    """A file that ends early once nobody waits for it, which stops its decoder."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()

    def revoke(self) -> None:
        with self._lock:
            self._file = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        with self._lock:
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            return self._file.seek(offset, whence)

    def tell(self) -> int:
        with self._lock:
            return self._file.tell()

    def seekable(self) -> bool:
        return True


async def decode(file: BinaryIO) -> Pcm:
    """Raises `Refused`. The file may be closed as soon as this ends, even by cancellation."""
    source = _Revocable(file)
    try:
        return await asyncio.wrap_future(_DECODERS.submit(_decode, cast(BinaryIO, source)))
    except AudioTooLong as error:
        raise Refused("audio_too_long", str(error), "file") from None
    except AudioFileError as error:
        raise Refused("invalid_audio", str(error), "file") from None
    finally:
        source.revoke()


def _decode(file: BinaryIO) -> Pcm:
    samples = read_audio(file, max_duration_s=limits.MAX_UPLOAD_S)
    raise_quiet_passages(samples)
    return samples


def raise_quiet_passages(samples: Pcm) -> None:
    """Amplify, in place, whatever has nothing loud near it. The rest is left as it is."""
    starts = np.arange(0, len(samples), _BLOCK_SAMPLES)
    if not len(starts):
        return
    highs, lows = np.maximum.reduceat(samples, starts), np.minimum.reduceat(samples, starts)
    peaks = np.pad(np.maximum(highs, -lows.astype(np.float32)), _REACH_BLOCKS)
    # One gain for each edge of a block, from the blocks on both sides, so a ramp cannot clip.
    nearby = np.lib.stride_tricks.sliding_window_view(peaks, 2 * _REACH_BLOCKS).max(axis=1)
    gains = np.clip(_QUIET_PEAK / np.maximum(nearby, 1), 1, _MAX_GAIN)
    for index in np.flatnonzero(np.maximum(gains[:-1], gains[1:]) > 1):
        block = samples[starts[index] : starts[index] + _BLOCK_SAMPLES]
        block[:] = block * np.linspace(gains[index], gains[index + 1], len(block))
