"""Compressed audio and the sound of videos, through FFmpeg, on the container's own clock."""

import re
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
# Those whose header may state a length. Ogg's is read from its end, and the streams have none.
_STATING_A_LENGTH = {"asf", "avi", "flac", "matroska", "mov", "wv"}
# A last packet may not say how long it is, and a header may count the codec's padding.
_LENGTH_SLACK_S = 0.3
# An MP3's first frame may count the rest, in a Xing or Info header with that flag or a VBRI one.
_MP3_FRAME_COUNT = re.compile(
    rb"\0*\xff.{3,37}?(?:(?:Xing|Info)\0{3}[\1\3\5\7\11\13\15\17]|VBRI.{10})(.{4})", re.DOTALL
)
_ID3_HEADER_BYTES, _MAX_ID3_BYTES, _MP3_HEADER_BYTES = 10, 16 << 20, 64


class _Clock:
    """Finds the times at which a container has no audio."""

    def __init__(self, container: InputContainer) -> None:
        self._kind = _kind(container)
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
    mp3_frames = _stated_mp3_frames(file)
    with _opened(file) as container:
        clock = _Clock(container)
        for frame in _frames(container, _stated_length_s(container, file, mp3_frames)):
            rate_hz = frame.sample_rate
            hole = round(clock.hole_before(frame.time, frame.samples / (rate_hz or 1)) * rate_hz)
            for start in range(0, hole, BLOCK_SAMPLES):
                yield np.zeros((min(BLOCK_SAMPLES, hole - start), 1), np.float32), rate_hz
            if kind != (kind := (frame.format.name, frame.layout.name, rate_hz)):
                converter = av.AudioResampler("fltp")
            for floats in converter.resample(frame):
                yield floats.to_ndarray().astype(np.float32).T, floats.sample_rate


def _kind(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def _stated_mp3_frames(file: BinaryIO | Pipe) -> int:
    """The frame count in an MP3's header.

    FFmpeg ignores this count in a pipe, and in a file does not tell it from its own guess.
    """
    if not isinstance(file, Pipe):
        file.seek(0)
        file = Pipe(file)
    start = 0
    if (head := file.peek(_ID3_HEADER_BYTES)).startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        start = _ID3_HEADER_BYTES + min(size, _MAX_ID3_BYTES)
    count = _MP3_FRAME_COUNT.match(file.peek(start + _MP3_HEADER_BYTES), start)
    return int.from_bytes(count[1]) if count else 0


def _stated_length_s(container: InputContainer, file: BinaryIO | Pipe, mp3_frames: int) -> float:
    """What the header promises, or 0.

    Where a header says nothing, FFmpeg guesses from the file's size. It cannot in a pipe.
    """
    rate_hz = container.streams.audio[0].rate
    if _kind(container) == "mp3" and rate_hz:
        return mp3_frames * (1152 if rate_hz >= 32_000 else 576) / rate_hz
    if _kind(container) == "caf" and rate_hz:  # Its duration is of what there is.
        return container.streams.audio[0].frames / rate_hz
    if _kind(container) not in _STATING_A_LENGTH:
        return 0
    if isinstance(file, Pipe) or _kind(container) == "mov":
        return (container.duration or 0) / av.time_base
    position = file.tell()
    file.seek(0)
    try:
        with _opened(Pipe(file)) as piped:
            return (piped.duration or 0) / av.time_base
    finally:
        file.seek(position)


def _frames(container: InputContainer, stated_s: float) -> Iterator[av.AudioFrame]:
    """The first sound track's frames.

    The stated length is that of the longest track, which may be the picture.
    """
    sound, end_s = container.streams.audio[0], 0.0
    for packet in container.demux() if stated_s else container.demux(sound):
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            end_s = max(end_s, float((ticks + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not sound:
            continue
        try:
            yield from sound.decode(packet)
        except av.InvalidDataError:
            # MP3 files that were joined or padded have tags or zeros between their frames.
            if container.format.name != "mp3":
                raise
    if end_s + _LENGTH_SLACK_S < stated_s:
        share = f"{end_s:.1f} of its {stated_s:.1f} s"
        raise AudioFileError(f"The file is cut short: it holds {share}.")


def refuse_if_far_too_long(file: BinaryIO, max_duration_s: float) -> Iterator[Block]:
    """Refuse a file that is far past the longest duration.

    Adds up packets without decoding them. A header's length may be missing, or a guess.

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
            if container.streams.audio[0].codec_context is None:
                raise AudioFileError("The file is damaged, or its audio is in an unknown encoding.")
            yield container
    except av.FFmpegError as error:
        raise AudioFileError(f"The file is damaged or is not audio: {error.strerror}.") from error
