"""OpenAI's audio formats, written as a stream: no header is ever gone back to."""

from typing import Literal, NamedTuple, TypeAlias, cast

import av

from antiphon_engine.audio import pcm

RATE_HZ = 24_000

FormatName: TypeAlias = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


class _Format(NamedTuple):
    container: str
    codec: str
    media_type: str
    bits_per_s: int = 0


_FORMATS: dict[FormatName, _Format] = {
    "mp3": _Format("mp3", "libmp3lame", "audio/mpeg", 64_000),
    "opus": _Format("ogg", "libopus", "audio/ogg", 32_000),
    "aac": _Format("adts", "aac", "audio/aac", 64_000),
    "flac": _Format("flac", "flac", "audio/flac"),
    "wav": _Format("wav", "pcm_s16le", "audio/wav"),
    "pcm": _Format("s16le", "pcm_s16le", "audio/pcm"),
}
_MUXER_OPTIONS = {"flush_packets": "1", "fflags": "bitexact"}
# Ogg would otherwise hold a second of audio back. Other muxers warn of an option that they lack.
_OGG_OPTIONS = _MUXER_OPTIONS | {"page_duration": "100000"}


class _Sink:
    """Collects a muxer's output. It cannot seek, which tells a muxer that this is a stream."""

    def __init__(self) -> None:
        self._written = b""

    def write(self, data: bytes) -> None:
        self._written += data

    def take(self) -> bytes:
        written, self._written = self._written, b""
        return written


class Encoder:
    """Encodes one answer's audio. Its calls block, so they belong in a thread."""

    def __init__(self, name: FormatName) -> None:
        chosen = _FORMATS[name]
        self.media_type = chosen.media_type
        self._sink = _Sink()
        options = _OGG_OPTIONS if chosen.container == "ogg" else _MUXER_OPTIONS
        self._container = av.open(self._sink, "w", chosen.container, options)
        stream = self._container.add_stream(chosen.codec, RATE_HZ, layout="mono")
        self._stream = cast(av.AudioStream, stream)
        self._stream.bit_rate = chosen.bits_per_s
        self._samples = 0

    def push(self, audio: bytes) -> bytes:
        samples = pcm.decode(audio, "audio/pcm")
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = RATE_HZ, self._samples
        self._samples += len(samples)
        self._container.mux(self._stream.encode(frame))
        return self._sink.take()

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._sink.take()
