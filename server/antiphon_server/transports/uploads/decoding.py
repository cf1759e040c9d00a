"""From a file to samples in which turn detection finds even quiet speech, off the event loop."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.files import AudioFileError, AudioTooLong, check_audio, stream_audio
from antiphon_engine.audio.pcm import FULL_SCALE, LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_server.session.errors import Refused

# Few, so that live sessions keep the CPU. Files share them in short steps.
_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="upload")
_CHECK_STEP_S = 0.02
_DECODE_STEP_SAMPLES = 4 * LISTEN_RATE_HZ

_BLOCK_SAMPLES = LISTEN_RATE_HZ // 10
_REACH_BLOCKS = 6
_QUIET_PEAK = 0.1 * FULL_SCALE
_MAX_GAIN = 100

_T = TypeVar("_T")


async def check(
    file: BinaryIO, *, raw_rate_hz: int | None = None, max_duration_s: float | None = None
) -> float:
    """The file's duration. Raises `Refused` now for what would stop its transcription later."""

    def steps() -> Generator[float]:
        due_s = read_s = 0.0
        for read_s in check_audio(file, raw_rate_hz=raw_rate_hz, max_duration_s=max_duration_s):
            if time.monotonic() > due_s:
                yield read_s
                due_s = time.monotonic() + _CHECK_STEP_S
        yield read_s

    return max([read_s async for read_s in _in_threads(steps())])


def decode(
    file: BinaryIO, *, raw_rate_hz: int | None = None, unblock: Callable[[], None] | None = None
) -> AsyncGenerator[Pcm]:
    """Raises `Refused`. A pipe needs `unblock`, which makes a read that is waiting return."""
    chunks = stream_audio(file, raw_rate_hz=raw_rate_hz)
    return _in_threads(raise_quiet_passages(chunks if unblock else _gathered(chunks)), unblock)


async def _in_threads(
    steps: Generator[_T], unblock: Callable[[], None] | None = None
) -> AsyncGenerator[_T]:
    """No thread uses the file once this has ended, even by cancellation."""
    try:
        while True:
            step = _DECODERS.submit(next, steps, None)
            if (result := await asyncio.wrap_future(step)) is None:
                return
            yield result
    except AudioTooLong as error:
        raise Refused("audio_too_long", str(error), "file") from None
    except AudioFileError as error:
        raise Refused("invalid_audio", str(error), "file") from None
    finally:
        step.add_done_callback(lambda _: steps.close())
        if not step.done():
            if unblock:
                unblock()
            with contextlib.suppress(AudioFileError):
                await asyncio.wrap_future(step)


def _gathered(chunks: Iterable[Pcm]) -> Iterator[Pcm]:
    """A codec's frames are too short to be worth a trip from the thread each."""
    held, held_samples = [], 0
    for chunk in chunks:
        held.append(chunk)
        held_samples += len(chunk)
        if held_samples >= _DECODE_STEP_SAMPLES:
            yield join(held)
            held, held_samples = [], 0
    yield join(held)


def raise_quiet_passages(chunks: Iterable[Pcm]) -> Generator[Pcm]:
    """Amplify whatever has nothing loud near it, which holds the audio back by that reach."""
    held = NO_SAMPLES
    peaks_before: NDArray[np.floating] = np.zeros(_REACH_BLOCKS)
    for chunk in itertools.chain(chunks, [None]):
        if chunk is None:
            blocks = -(-len(held) // _BLOCK_SAMPLES)
        else:
            held = join([held, chunk])
            blocks = len(held) // _BLOCK_SAMPLES - _REACH_BLOCKS
        if blocks > 0:
            peaks = np.concatenate([peaks_before, _peaks(held), np.zeros(_REACH_BLOCKS)])
            ready, held = np.split(held, [blocks * _BLOCK_SAMPLES])
            peaks_before = peaks[blocks : blocks + _REACH_BLOCKS]
            _amplify(ready, peaks[: blocks + 2 * _REACH_BLOCKS])
            yield ready


def _peaks(samples: Pcm) -> NDArray[np.floating]:
    starts = np.arange(0, len(samples), _BLOCK_SAMPLES)
    return np.maximum.reduceat(abs(samples.astype(np.float32)), starts)


def _amplify(samples: Pcm, peaks: NDArray[np.floating]) -> None:
    # One gain for each edge of a block, from the blocks on both sides, so a ramp cannot clip.
    nearby = np.lib.stride_tricks.sliding_window_view(peaks, 2 * _REACH_BLOCKS).max(axis=1)
    gains = np.clip(_QUIET_PEAK / np.maximum(nearby, 1), 1, _MAX_GAIN)
    for index in np.flatnonzero(np.maximum(gains[:-1], gains[1:]) > 1):
        block = samples[index * _BLOCK_SAMPLES : (index + 1) * _BLOCK_SAMPLES]
        block[:] = block * np.linspace(gains[index], gains[index + 1], len(block))
