"""Reads an audio file of any common kind, judged by its content."""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NoReturn, TypeAlias

import numpy as np
import soundfile
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, Resampler, from_float, join, to_float

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

MIN_RATE_HZ = 1_000
MAX_RATE_HZ = 768_000
_BLOCK_SAMPLES = 1 << 18
_CODEC_PADDING_S = 1
_WAV_MAGIC = (b"RIFF", b"RIFX", b"RF64")
_MAX_WAV_CHUNKS = 1000
# Writers that cannot seek back put a huge length in the header; some others count the header in.
_UNKNOWN_WAV_BYTES = 0x7FFF0000
_WAV_SLACK_BYTES = 128
# Formats in which libsndfile knows the true length. FFmpeg copes better with the rest.
_SOUNDFILE_FORMATS = {"WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST"}
# FFmpeg's demuxers that hold their own audio. Playlists and the like name other files and URLs.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"

_Block: TypeAlias = tuple[NDArray[np.floating], int]
"""Samples shaped (frames, channels) with full scale at 1, and their rate."""


class AudioFileError(Exception):
    """The file cannot be read as audio. The message gives the cause, and not the file's name."""


class AudioTooLong(AudioFileError):
    def __init__(self, max_duration_s: float) -> None:
        super().__init__(f"The audio is longer than the limit of {max_duration_s:g} s.")


def read_audio(
    source: Path | BinaryIO, *, rate_hz: int = LISTEN_RATE_HZ, max_duration_s: float | None = None
) -> Pcm:
    """Decode a whole file to mono at `rate_hz`. Blocks, so keep it off the event loop."""
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                return read_audio(file, rate_hz=rate_hz, max_duration_s=max_duration_s)
        seekable = source if source.seekable() else io.BytesIO(source.read())
        return _to_mono(_decode(seekable, max_duration_s), rate_hz, max_duration_s)
    except OSError as error:
        raise AudioFileError(f"The file cannot be read: {error.strerror or error}.") from error


def _decode(file: BinaryIO, max_duration_s: float | None) -> Iterator[_Block]:
    file.seek(0)
    magic = file.read(12)
    if not magic:
        raise AudioFileError("The file is empty.")
    if magic[:4] in _WAV_MAGIC and magic[8:] == b"WAVE":
        wav = _read_wav_header(file, ">" if magic[:4] == b"RIFX" else "<")
        if wav.is_wide_pcm:
            return _decode_wide_pcm(file, wav)
    file.seek(0)
    try:
        sound = soundfile.SoundFile(_Nameless(file))
    except soundfile.SoundFileError:
        return _decode_ffmpeg(file, max_duration_s)
    # A streamed WAV may give its length as 0, which libsndfile believes.
    if sound.format not in _SOUNDFILE_FORMATS or not sound.frames:
        sound.close()
        return _decode_ffmpeg(file, max_duration_s)
    if max_duration_s is not None and sound.frames > max_duration_s * sound.samplerate:
        sound.close()
        raise AudioTooLong(max_duration_s)
    return _decode_soundfile(sound)


@dataclass(frozen=True, slots=True)
class _WavHeader:
    is_wide_pcm: bool
    """Integers of more than 32 bits, which neither library reads."""
    channels: int
    rate_hz: int
    frame_bytes: int
    data_bytes: int


def _read_wav_header(file: BinaryIO, order: str) -> _WavHeader:
    """Stop at the first sample. The libraries would pass over a cut-off file in silence."""
    layout, long_size = b"", None
    for _ in range(_MAX_WAV_CHUNKS):
        chunk = file.read(8)
        if len(chunk) < 8:
            break
        name, size = struct.unpack(f"{order}4sI", chunk)
        start = file.tell()
        if name == b"fmt ":
            layout = file.read(16)
        elif name == b"ds64":  # RF64 keeps the length of its audio here.
            long_size = int.from_bytes(file.read(16)[8:], "little", signed=True)
        elif name == b"data" and len(layout) == 16:
            held = file.seek(0, io.SEEK_END) - start
            if long_size is not None:
                size = max(long_size, 0)
            elif size >= _UNKNOWN_WAV_BYTES:
                size = 0
            if held + _WAV_SLACK_BYTES < size:
                raise AudioFileError(
                    f"The WAV file is cut short: it holds {held} of its {size} bytes of audio."
                )
            file.seek(start)
            tag, channels, rate_hz, _, frame_bytes, _ = struct.unpack(f"{order}HHIIHH", layout)
            if not channels:
                raise AudioFileError("The WAV file's header is damaged: it has no channels.")
            wide = tag == 1 and order == "<" and frame_bytes / channels in (5, 6, 7, 8)
            return _WavHeader(wide, channels, rate_hz, frame_bytes, min(size or held, held))
        file.seek(start + size + size % 2)
    missing = "data" if len(layout) == 16 else "format"
    raise AudioFileError(f"The WAV file is cut short or damaged: it has no {missing} chunk.")


def _decode_wide_pcm(file: BinaryIO, wav: _WavHeader) -> Iterator[_Block]:
    total, step = wav.data_bytes // wav.frame_bytes, _BLOCK_SAMPLES // wav.channels
    for start in range(0, total, step):
        frames = min(step, total - start)
        data = np.frombuffer(file.read(frames * wav.frame_bytes), np.uint8)
        top_bytes = data.reshape(frames, wav.channels, -1)[..., -2:].copy()
        yield to_float(top_bytes.view("<i2")[..., 0]), wav.rate_hz


def _decode_soundfile(sound: soundfile.SoundFile) -> Iterator[_Block]:
    frames = _BLOCK_SAMPLES // sound.channels
    with sound:
        try:
            while len(block := sound.read(frames, dtype="float32", always_2d=True)):
                yield block, sound.samplerate
        except soundfile.SoundFileError as error:
            raise AudioFileError(f"The file is damaged: {error}") from error


def _decode_ffmpeg(file: BinaryIO, max_duration_s: float | None) -> Iterator[_Block]:
    import av

    if max_duration_s is not None:
        _refuse_if_far_too_long(file, max_duration_s)
    converter, kind = av.AudioResampler("fltp"), None
    with _opened_by_ffmpeg(file) as container:
        for frame in _frames(container):
            if kind != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
                converter = av.AudioResampler("fltp")
            for floats in converter.resample(frame):
                yield floats.to_ndarray().astype(np.float32).T, floats.sample_rate


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # MP3 files that were joined or padded have tags or zeros between their frames.
            if container.format.name != "mp3":
                raise


def _refuse_if_far_too_long(file: BinaryIO, max_duration_s: float) -> None:
    """Adds up packets without decoding them. A header's length may be missing, or a guess."""
    with _opened_by_ffmpeg(file) as container:
        stream = container.streams.audio[0]
        if stream.time_base:
            ticks_left = int((max_duration_s + _CODEC_PADDING_S) / stream.time_base)
            for packet in container.demux(stream):
                ticks_left -= packet.duration or 0
                if ticks_left < 0:
                    raise AudioTooLong(max_duration_s)


@contextmanager
def _opened_by_ffmpeg(file: BinaryIO) -> Iterator["InputContainer"]:
    import av

    def refuse_to_open(*_: object) -> NoReturn:
        raise AudioFileError("The file points to other files, which are never opened.")

    file.seek(0)
    try:
        with av.open(
            _Nameless(file),
            "r",
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"},
            metadata_errors="ignore",
            io_open=refuse_to_open,
        ) as container:
            if not container.streams.audio:
                raise AudioFileError("The file has no audio track.")
            yield container
    except av.FFmpegError as error:
        raise AudioFileError(f"The file is damaged or is not audio: {error.strerror}.") from error


class _Nameless:
    """Hides a file's name, from which the libraries would guess its format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """A damaged header sends C code anywhere, and an exception cannot pass through it."""
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OverflowError, OSError):
            return -1


class _Mixer:
    """Averages channels. A miswired microphone's two are opposed, and would cancel to silence."""

    def __init__(self) -> None:
        self._sum_energy = self._difference_energy = 0.0

    def mix(self, block: NDArray[np.floating]) -> NDArray[np.floating]:
        mean: NDArray[np.floating] = block.mean(axis=1)
        if block.shape[1] != 2:
            return mean
        difference = (block[:, 0] - block[:, 1]) / 2
        self._sum_energy += float(np.square(mean).sum())
        self._difference_energy += float(np.square(difference).sum())
        return difference if self._difference_energy > 20 * self._sum_energy else mean


def _to_mono(blocks: Iterable[_Block], rate_hz: int, max_duration_s: float | None) -> Pcm:
    chunks: list[Pcm] = []
    mixer = _Mixer()
    resampler, source_hz, duration_s = Resampler(rate_hz, rate_hz), rate_hz, 0.0
    for block, block_hz in blocks:
        if not MIN_RATE_HZ <= block_hz <= MAX_RATE_HZ:
            raise AudioFileError(
                f"The sample rate of {block_hz} Hz is outside {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz."
            )
        if block_hz != source_hz:
            chunks.append(resampler.flush())
            resampler, source_hz = Resampler(block_hz, rate_hz), block_hz
        duration_s += len(block) / block_hz
        if max_duration_s is not None and duration_s > max_duration_s + 1e-6:
            raise AudioTooLong(max_duration_s)
        chunks.append(resampler.push(from_float(mixer.mix(np.nan_to_num(block).clip(-1, 1)))))
    if not duration_s:
        raise AudioFileError("The file holds no audio.")
    return join([*chunks, resampler.flush()])
