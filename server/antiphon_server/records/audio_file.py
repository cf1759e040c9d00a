"""A record's audio: a stereo WAV file that is valid at every moment, and its waveform's peaks."""

import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.records import layout

Frames: TypeAlias = NDArray[np.int16]
"""A row for each moment, and a column for each `Side`."""

PEAK_MS = 20
FRAME_BYTES = 4
_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
HEADER_BYTES = _HEADER.size
MAX_FRAMES = ((1 << 32) - 1 - HEADER_BYTES) // FRAME_BYTES
_CHUNK_BYTES = 1 << 18
_RATE_WITHOUT_AUDIO_HZ = 24_000


class Side(IntEnum):
    CALLER = 0
    REPLY = 1


class AudioTooLong(Exception):
    """A WAV file holds at most 4 GiB."""


def wav_header(frames: int, rate_hz: int) -> bytes:
    size = frames * FRAME_BYTES
    layout_fields = (1, len(Side), rate_hz, rate_hz * FRAME_BYTES, FRAME_BYTES, 16)
    return _HEADER.pack(b"RIFF", size + 36, b"WAVE", b"fmt ", 16, *layout_fields, b"data", size)


def _read_frames(descriptor: int, start: int, end: int) -> Frames:
    """Silence stands in for what is past the file's end."""
    frames = np.zeros((end - start, len(Side)), "<i2")
    if len(frames):
        os.preadv(descriptor, [frames.data], HEADER_BYTES + start * FRAME_BYTES)
    return frames


class AudioWriter:
    """Either side can be written at any place, because a cut or a card number changes the past."""

    def __init__(self, folder: Path, rate_hz: int) -> None:
        self.frames = 0
        self._rate_hz = rate_hz
        self._peak_frames = rate_hz * PEAK_MS // 1000
        self._audio = layout.create_file(folder / layout.AUDIO)
        try:
            self._write_header()
            self._peaks = layout.create_file(folder / layout.PEAKS)
        except OSError:
            os.close(self._audio)
            raise

    def read(self, side: Side, start: int, end: int) -> Pcm:
        return _read_frames(self._audio, start, end)[:, side].copy()

    def write(self, side: Side, start: int, samples: Pcm) -> None:
        end, step = start + len(samples), self._peak_frames
        self.grow(end)
        first, last = start // step * step, -(-end // step) * step
        frames = _read_frames(self._audio, first, last)
        changed = frames[start - first : end - first]
        changed[:, side] = samples
        layout.write_at(self._audio, changed.data, HEADER_BYTES + start * FRAME_BYTES)
        # numpy is many times faster along the last axis.
        blocks = np.ascontiguousarray(frames.T).reshape(len(Side), -1, step)
        peaks = np.maximum(blocks.max(axis=2), ~blocks.min(axis=2)) >> 7
        layout.write_at(self._peaks, peaks.T.astype(np.uint8).tobytes(), first // step * len(Side))

    def grow(self, frames: int) -> None:
        if frames > self.frames:
            self.resize(frames)

    def resize(self, frames: int) -> None:
        if frames > MAX_FRAMES:
            raise AudioTooLong
        os.ftruncate(self._audio, HEADER_BYTES + frames * FRAME_BYTES)
        self.frames = frames
        self._write_header()

    def close(self) -> None:
        os.close(self._audio)
        os.close(self._peaks)

    def _write_header(self) -> None:
        layout.write_at(self._audio, wav_header(self.frames, self._rate_hz), 0)


class AudioReader:
    """The audio as it stood when this was made. A call that had none reads as empty."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.rate_hz, self.frames = _RATE_WITHOUT_AUDIO_HZ, 0
        try:
            with (folder / layout.AUDIO).open("rb") as file:
                self.rate_hz = _HEADER.unpack(file.read(HEADER_BYTES))[7]
                self.frames = (file.seek(0, os.SEEK_END) - HEADER_BYTES) // FRAME_BYTES
        except (FileNotFoundError, struct.error):
            pass

    @property
    def duration_ms(self) -> int:
        return self.frames * 1000 // self.rate_hz

    def frames_of(self, from_ms: int, to_ms: int | None) -> range:
        end = self.frames if to_ms is None else min(self.frames, to_ms * self.rate_hz // 1000)
        return range(min(end, from_ms * self.rate_hz // 1000), end)

    def read(self, frames: range) -> Frames:
        if not frames:
            return np.zeros((0, len(Side)), np.int16)
        with (self._folder / layout.AUDIO).open("rb") as file:
            return _read_frames(file.fileno(), frames.start, frames.stop)

    def peaks(self, from_ms: int, to_ms: int, count: int) -> NDArray[np.uint8]:
        """At most `count` rows, each with both sides' loudest sample on a scale of 0 to 255."""
        first, last = from_ms // PEAK_MS, -(-to_ms // PEAK_MS)
        peaks = np.zeros((max(0, last - first), len(Side)), np.uint8)
        if self.frames and len(peaks):
            with (self._folder / layout.PEAKS).open("rb") as file:
                os.preadv(file.fileno(), [peaks.data], first * len(Side))
        if len(peaks) <= count:
            return peaks
        return np.maximum.reduceat(peaks, np.arange(count) * len(peaks) // count)


class WavSlice:
    """Some of a record's audio as a WAV file of its own, which is made as it is read."""

    def __init__(self, audio: AudioReader, frames: range) -> None:
        self.size_bytes = HEADER_BYTES + len(frames) * FRAME_BYTES
        self._audio = audio
        self._frames = frames

    def read(self, part: range) -> Iterator[bytes]:
        """`part` is in bytes."""
        yield wav_header(len(self._frames), self._audio.rate_hz)[part.start : part.stop]
        body = range(max(0, part.start - HEADER_BYTES), part.stop - HEADER_BYTES)
        for start in body[::_CHUNK_BYTES]:
            count = min(_CHUNK_BYTES, body.stop - start)
            first, skipped = divmod(start, FRAME_BYTES)
            frames = self._frames[first:][: count // FRAME_BYTES + 2]
            yield self._audio.read(frames).tobytes()[skipped : skipped + count]
