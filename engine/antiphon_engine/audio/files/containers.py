"""Compressed audio and the sound of videos, through FFmpeg, on the container's own clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NoReturn

import av
import numpy as np
from av.container import InputContainer

from antiphon_engine.audio.files.blocks import (
    BLOCK_SAMPLES,
    AudioFileError,
    AudioTooLong,
    Block,
    Nameless,
    Pipe,
)

# FFmpeg's demuxers that hold their own audio. Playlists and the like name other files and URLs.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
# The others' timestamps only count the samples.
_WITH_A_CLOCK = {"asf", "avi", "matroska", "mov", "mpeg", "mpegts"}
_CODEC_PADDING_S = 1
# Recorders stamp audio by the wall clock, and silence must never land inside a word.
_JITTER_S = 0.25
# A longer jump is a new clock. Broadcast streams start one wherever two recordings are joined.
_LONGEST_HOLE_S = 3600
_LONGEST_BROADCAST_HOLE_S = 60
_LIVE_ANALYSIS_US = 500_000
_PACKETS_PER_STEP = 1000


class _Clock:
    """Finds the times at which a container has no audio."""

    def __init__(self, container: InputContainer) -> None:
        self._kind = container.format.name.partition(",")[0]
        self._longest_hole_s = _LONGEST_HOLE_S
        self._due_s = (container.start_time or 0) / av.time_base

    def hole_before(self, start_s: float | None, duration_s: float) -> float:
        """How much silence belongs before the next audio. Audio that overlaps is all kept."""
        hole_s = 0.0
        if self._kind in _WITH_A_CLOCK and start_s is not None:
            late_s = start_s - self._due_s
            if _JITTER_S < late_s <= self._longest_hole_s:
                hole_s = late_s
            if not -_CODEC_PADDING_S <= late_s <= _JITTER_S:
                self._due_s = start_s
        if self._kind.startswith("mpeg"):
            self._longest_hole_s = _LONGEST_BROADCAST_HOLE_S
        self._due_s += duration_s
        return hole_s


def decode(file: BinaryIO | Pipe) -> Iterator[Block]:
    converter, kind = av.AudioResampler("fltp"), None
    with _opened(file) as container:
        clock = _Clock(container)
        for frame in _frames(container):
            rate_hz = frame.sample_rate
            hole = round(clock.hole_before(frame.time, frame.samples / (rate_hz or 1)) * rate_hz)
            for start in range(0, hole, BLOCK_SAMPLES):
                yield np.zeros((min(BLOCK_SAMPLES, hole - start), 1), np.float32), rate_hz
            if kind != (kind := (frame.format.name, frame.layout.name, rate_hz)):
                converter = av.AudioResampler("fltp")
            for floats in converter.resample(frame):
                yield floats.to_ndarray().astype(np.float32).T, floats.sample_rate


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # MP3 files that were joined or padded have tags or zeros between their frames.
            if container.format.name != "mp3":
                raise


def refuse_if_far_too_long(file: BinaryIO, max_duration_s: float) -> Iterator[Block]:
    """Adds up packets without decoding them. A header's length may be missing, or a guess.

    It yields empty blocks, at which its caller may stop or turn to other work.
    """
    with _opened(file) as container:
        stream, clock = container.streams.audio[0], _Clock(container)
        tick_s, left_s = float(stream.time_base or 0), max_duration_s + _CODEC_PADDING_S
        for count, packet in enumerate(container.demux(stream), 1):
            if duration_s := (packet.duration or 0) * tick_s:
                start_s = None if packet.pts is None else packet.pts * tick_s
                left_s -= duration_s + clock.hole_before(start_s, duration_s)
            if left_s < 0:
                raise AudioTooLong(max_duration_s)
            if count % _PACKETS_PER_STEP == 0:
                yield np.zeros((0, 1), np.float32), 0


@contextmanager
def _opened(file: BinaryIO | Pipe) -> Iterator[InputContainer]:
    def refuse_to_open(*_: object) -> NoReturn:
        raise AudioFileError("The file points to other files, which are never opened.")

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if isinstance(file, Pipe):
        options["analyzeduration"] = str(_LIVE_ANALYSIS_US)
    else:
        file.seek(0)
    try:
        with av.open(
            file if isinstance(file, Pipe) else Nameless(file),
            "r",
            container_options=options,
            metadata_errors="ignore",
            io_open=refuse_to_open,
        ) as container:
            if not container.streams.audio:
                raise AudioFileError("The file has no audio track.")
            yield container
    except av.FFmpegError as error:
        raise AudioFileError(f"The file is damaged or is not audio: {error.strerror}.") from error
