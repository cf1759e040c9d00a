"""Reads an audio file or a pipe of any common kind, judged by its content.

Everything here blocks, so keep it off the event loop, and raises `AudioFileError`.
"""

import contextlib
import io
import re
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from antiphon_engine.audio.files import wav
from antiphon_engine.audio.files.blocks import (
    BLOCK_SAMPLES,
    AudioFileError,
    AudioTooLong,
    Block,
    Nameless,
    Pipe,
)
from antiphon_engine.audio.files.mixing import Mixer
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, from_float, join

__all__ = ["AudioFileError", "AudioTooLong", "read_audio", "stream_audio"]

MIN_RATE_HZ = 1_000
MAX_RATE_HZ = 768_000
MAX_CHANNELS = 8
"""More than this are mixed as they are read, since channels are compared in pairs."""
# Formats in which libsndfile knows the true length. FFmpeg copes better with the rest.
_SOUNDFILE_FORMATS = {"WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST"}
# What FFmpeg reads from start to end: FLAC, Ogg, AMR, Matroska, MP3, AAC and both MPEG streams.
_STREAMABLE = re.compile(
    rb"fLaC|OggS|#!AMR|\x1a\x45\xdf\xa3|ID3|\xff[\xe0-\xff]|\x47|\x00\x00\x01\xba"
)
_CORRECTED_SIZE = re.compile(r"(?:SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
_MAX_LIVE_HEADER_BYTES = 1 << 16


def read_audio(
    source: Path | BinaryIO, *, rate_hz: int = LISTEN_RATE_HZ, max_duration_s: float | None = None
) -> Pcm:
    """Decode a whole file to mono at `rate_hz`."""
    mixer, blocks = Mixer(), _resampled(_blocks(source, None, max_duration_s), rate_hz)
    return join([from_float(mixer.mix(block)) for block in blocks])


def stream_audio(
    source: Path | BinaryIO, *, raw_rate_hz: int | None = None, max_duration_s: float | None = None
) -> Generator[NDArray[np.float32]]:
    """Decode at the engines' rate as the samples are asked for, shaped (samples, channels).

    With `raw_rate_hz`, the source is 16-bit little-endian mono with no header. A pipe gives its
    audio as it comes, provided that its `read` returns what there is without waiting for more.
    Some blocks are empty, so that the caller can stop or turn to other work.
    """
    return _resampled(_blocks(source, raw_rate_hz, max_duration_s), LISTEN_RATE_HZ)


def _blocks(
    source: Path | BinaryIO, raw_rate_hz: int | None, max_duration_s: float | None
) -> Iterator[Block]:
    duration_s = 0.0
    try:
        with source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(source) as f:
            for block, rate_hz in _decode(f, raw_rate_hz, max_duration_s):
                if len(block):
                    _check_rate(rate_hz)
                    duration_s += len(block) / rate_hz
                if max_duration_s is not None and duration_s > max_duration_s + 1e-6:
                    raise AudioTooLong(max_duration_s)
                yield block, rate_hz
    except OSError as error:
        raise AudioFileError(f"The file cannot be read: {error.strerror or error}.") from error
    if not duration_s:
        raise AudioFileError("The file holds no audio.")


def _check_rate(rate_hz: int) -> None:
    if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        raise AudioFileError(
            f"The sample rate of {rate_hz} Hz is outside {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz."
        )


def _decode(
    file: BinaryIO, raw_rate_hz: int | None, max_duration_s: float | None
) -> Iterator[Block]:
    if file.seekable():
        file.seek(0)
    if raw_rate_hz:
        return wav.decode_samples(file, wav.Layout(raw_rate_hz))
    if file.seekable():
        return _decode_file(file, max_duration_s)
    return _decode_pipe(Pipe(file), max_duration_s)


def _decode_file(file: BinaryIO, max_duration_s: float | None) -> Iterator[Block]:
    file.seek(0)
    if not (head := file.read(12)):
        raise AudioFileError("The file is empty.")
    if _STREAMABLE.match(head):
        return _decode_container(file, max_duration_s)
    if wav.is_wav(head):
        file.seek(0)
        layout, start = wav.read_header(file), file.tell()
        layout.check_length(file.seek(0, io.SEEK_END) - start)
        if layout.subtype == wav.WIDE:
            file.seek(start)
            return wav.decode_samples(file, layout)
    file.seek(0)
    try:
        sound = soundfile.SoundFile(Nameless(file))
    except soundfile.SoundFileError:
        return _decode_container(file, max_duration_s)
    # A streamed WAV may give its length as 0, which libsndfile believes.
    if sound.format not in _SOUNDFILE_FORMATS or not sound.frames:
        sound.close()
        return _decode_container(file, max_duration_s)
    if _is_cut_short(sound):
        sound.close()
        raise AudioFileError("The file is cut short: it holds less audio than its header says.")
    if max_duration_s is not None and sound.frames > max_duration_s * sound.samplerate:
        sound.close()
        raise AudioTooLong(max_duration_s)
    return _decode_soundfile(sound)


def _is_cut_short(sound: soundfile.SoundFile) -> bool:
    """Whether the file holds less audio than its header states.

    libsndfile reads what there is, and only its log tells what the header promised.
    """
    sizes = _CORRECTED_SIZE.findall(sound.extra_info)
    return any(wav.is_cut_short(int(held), int(promised)) for promised, held in sizes)


def _decode_pipe(pipe: Pipe, max_duration_s: float | None) -> Iterator[Block]:
    head = pipe.peek(12)
    if wav.is_wav(head) and (layout := _take_plain_wav_header(pipe)):
        yield from wav.decode_samples(pipe, layout)
    elif _STREAMABLE.match(head):
        yield from _decode_container(pipe, None)
    else:
        # The rest may need their end first, as most M4A files do.
        with tempfile.TemporaryFile() as copy:
            copy.writelines(iter(lambda: pipe.read(io.DEFAULT_BUFFER_SIZE), b""))
            yield from _decode_file(copy, max_duration_s)


def _take_plain_wav_header(pipe: Pipe) -> wav.Layout | None:
    """Read the header of a plain WAV from a pipe.

    Takes nothing from the pipe if it returns None.
    """
    size = 0
    while size < len(head := pipe.peek(size + 1)) <= _MAX_LIVE_HEADER_BYTES:
        size, header = len(head), io.BytesIO(head)
        with contextlib.suppress(AudioFileError):  # The rest of the header may be on its way.
            layout = wav.read_header(header)
            if layout.subtype is None:
                return None
            pipe.read(header.tell())
            return layout
    return None


def _decode_soundfile(sound: soundfile.SoundFile) -> Iterator[Block]:
    frames = BLOCK_SAMPLES // sound.channels
    with sound:
        try:
            while len(block := sound.read(frames, dtype="float32", always_2d=True)):
                yield block, sound.samplerate
        except soundfile.SoundFileError as error:
            raise AudioFileError(f"The file is damaged: {error}") from error


def _decode_container(file: BinaryIO | Pipe, max_duration_s: float | None) -> Iterator[Block]:
    from antiphon_engine.audio.files import containers  # FFmpeg is slow to load.

    if max_duration_s is not None and not isinstance(file, Pipe):
        yield from containers.refuse_if_far_too_long(file, max_duration_s)
    yield from containers.decode(file)


def _resampled(blocks: Iterator[Block], to_hz: int) -> Generator[NDArray[np.float32]]:
    mixer, stream, kind = Mixer(), None, (to_hz, 1)
    for raw, from_hz in blocks:
        block = np.nan_to_num(raw).clip(-1, 1).astype(np.float32, order="C")
        if block.shape[1] > MAX_CHANNELS:
            block = mixer.mix(block).astype(np.float32)[:, np.newaxis]
        if len(block) and kind != (from_hz, block.shape[1]):
            if stream:
                yield stream.resample_chunk(np.zeros((0, kind[1]), np.float32), last=True)
            kind = from_hz, block.shape[1]
            stream = None if from_hz == to_hz else soxr.ResampleStream(from_hz, to_hz, kind[1])
        yield stream.resample_chunk(block) if stream and len(block) else block
    if stream:
        yield stream.resample_chunk(np.zeros((0, kind[1]), np.float32), last=True)
