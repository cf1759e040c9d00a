"""From a file to tracks in which turn detection finds even quiet speech, off the event loop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.files import AudioFileError, AudioTooLong, stream_audio
from antiphon_engine.audio.files.channels import Speakers, TrackAudio, find_speakers, to_tracks
from antiphon_engine.audio.pcm import FULL_SCALE, LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.audio.vad import Floats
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


@dataclass(frozen=True, slots=True)
class Survey:
    """What reading a file through has shown."""

    duration_s: float
    speakers: Speakers


async def survey(
    file: BinaryIO, *, raw_rate_hz: int | None = None, max_duration_s: float | None = None
) -> Survey:
    """Read a file through.

    Raises `Refused` now for what would stop the file's transcription later.
    """
    samples = 0

    def blocks() -> Iterator[Floats]:
        nonlocal samples
        for block in stream_audio(file, raw_rate_hz=raw_rate_hz, max_duration_s=max_duration_s):
            samples += len(block)
            yield block

    def steps() -> Generator[Speakers]:
        due_s, speakers = 0.0, Speakers()
        for speakers in find_speakers(blocks()):
            if time.monotonic() > due_s:
                yield speakers
                due_s = time.monotonic() + _CHECK_STEP_S
        yield speakers

    *_, speakers = [speakers async for speakers in _in_threads(steps())]
    return Survey(samples / LISTEN_RATE_HZ, speakers)


def decode(
    file: BinaryIO,
    surveyed: Survey | None,
    *,
    raw_rate_hz: int | None = None,
    unblock: Callable[[], None] | None = None,
) -> AsyncGenerator[list[TrackAudio]]:
    """Decode a file's tracks.

    Yields the same stretch of each track, and raises `Refused`.

    A pipe has no survey. It needs `unblock`, which makes a read that is waiting return.
    """

    def steps() -> Generator[list[TrackAudio]]:
        damage = []

        def blocks() -> Iterator[Floats]:
            try:
                yield from stream_audio(file, raw_rate_hz=raw_rate_hz)
            except AudioFileError as error:
                damage.append(error)  # What the later stages still hold comes out first.

        if surveyed:
            yield from raise_quiet_passages(to_tracks(_gathered(blocks()), surveyed.speakers))
        else:
            yield from raise_quiet_passages(to_tracks(blocks(), None))
        if damage:
            raise damage[0]

    return _in_threads(steps(), unblock)


async def _in_threads(
    steps: Generator[_T], unblock: Callable[[], None] | None = None
) -> AsyncGenerator[_T]:
    """Run a blocking iterator off the event loop.

    No thread uses the file once this has ended, even by cancellation.
    """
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


def _gathered(blocks: Iterable[Floats]) -> Iterator[Floats]:
    """The same audio, in longer blocks.

    A codec's frames are too short to be worth a trip from the thread each.
    """
    held: list[Floats] = []
    held_samples = 0
    for block in blocks:
        if held and (held_samples >= _DECODE_STEP_SAMPLES or held[0].shape[1] != block.shape[1]):
            yield np.concatenate(held)
            held, held_samples = [], 0
        held.append(block)
        held_samples += len(block)
    if held:
        yield np.concatenate(held)


def raise_quiet_passages(steps: Iterable[list[TrackAudio]]) -> Generator[list[TrackAudio]]:
    """Amplify whatever has nothing loud near it, which holds the audio back by that reach."""
    amplifiers: list[_Amplifier] = []
    tracks: list[TrackAudio] = []
    for tracks in steps:
        # A track that begins late is padded to where the first has got to, so all keep step.
        behind_samples = amplifiers[0].held_samples if amplifiers else 0
        amplifiers += (_Amplifier(behind_samples) for _ in tracks[len(amplifiers) :])
        pairs = zip(tracks, amplifiers, strict=True)
        ready = [replace(track, samples=each.push(track.samples)) for track, each in pairs]
        if len(ready[0].samples):
            yield ready
    if tracks:
        yield [replace(t, samples=each.flush()) for t, each in zip(tracks, amplifiers, strict=True)]


class _Amplifier:
    def __init__(self, silent_samples: int) -> None:
        self._held: Pcm = np.zeros(silent_samples, np.int16)
        self._peaks_before: NDArray[np.floating] = np.zeros(_REACH_BLOCKS)

    @property
    def held_samples(self) -> int:
        return len(self._held)

    def push(self, samples: Pcm) -> Pcm:
        self._held = join([self._held, samples])
        return self._release(len(self._held) // _BLOCK_SAMPLES - _REACH_BLOCKS)

    def flush(self) -> Pcm:
        return self._release(-(-len(self._held) // _BLOCK_SAMPLES))

    def _release(self, blocks: int) -> Pcm:
        if blocks <= 0:
            return NO_SAMPLES
        peaks = np.concatenate([self._peaks_before, _peaks(self._held), np.zeros(_REACH_BLOCKS)])
        ready, self._held = np.split(self._held, [blocks * _BLOCK_SAMPLES])
        self._peaks_before = peaks[blocks : blocks + _REACH_BLOCKS]
        _amplify(ready, peaks[: blocks + 2 * _REACH_BLOCKS])
        return ready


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
