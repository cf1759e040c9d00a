"""Decodes a voice's WAV as it arrives. A library would wait for the whole file."""

import io
import struct
import sys

import soundfile

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm, Resampler, from_float, join

_HEADER = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHI6xH")
_RIFF_HEADER_BYTES = 12
_MAX_HEADER_BYTES = 1 << 20
_EXTENSIBLE = 0xFFFE
_SUBFORMAT_AT = 24
# By a WAV's format code and its bits per sample.
_SUBTYPES = {
    (1, 8): "PCM_U8",
    (1, 16): "PCM_16",
    (1, 24): "PCM_24",
    (1, 32): "PCM_32",
    (3, 32): "FLOAT",
    (3, 64): "DOUBLE",
    (6, 8): "ALAW",
    (7, 8): "ULAW",
}


class WavStream:
    """Gives mono at `to_hz`, and raises `ValueError` for what it cannot read.

    A streamed header gives its length as zero or as huge, and some servers start a new file for
    each sentence. With `raw_hz`, the stream has no header, and is 16-bit mono at that rate.
    """

    def __init__(self, to_hz: int, raw_hz: int | None = None) -> None:
        self._to_hz = to_hz
        self._unread = b""
        self._audio_bytes_left = 0
        self._pad_bytes = 0
        self._format: tuple[str, int, int] | None = None
        if raw_hz is not None:
            self._set_format(1, 1, raw_hz, 16)
            self._audio_bytes_left = sys.maxsize

    def push(self, data: bytes) -> Pcm:
        self._unread += data
        pieces = []
        while True:
            if self._audio_bytes_left:
                pieces.append(self._take_audio())
            if self._audio_bytes_left or not self._take_header():
                return join(pieces)

    def flush(self) -> Pcm:
        return self._resampler.flush() if self._format else NO_SAMPLES

    def _take_audio(self) -> Pcm:
        assert self._format
        subtype, channels, rate_hz = self._format
        size = min(self._audio_bytes_left, len(self._unread))
        if size < self._audio_bytes_left:
            size -= size % self._frame_bytes
        data, self._unread = self._unread[:size], self._unread[size:]
        self._audio_bytes_left -= size
        if size < self._frame_bytes:
            return NO_SAMPLES
        frames, _ = soundfile.read(
            io.BytesIO(data),
            dtype="float32",
            always_2d=True,
            format="RAW",
            subtype=subtype,
            endian="LITTLE",
            channels=channels,
            samplerate=rate_hz,
        )
        return self._resampler.push(from_float(frames.mean(axis=1)))

    def _take_header(self) -> bool:
        """Pass over one chunk, or the start of one that holds others or audio. False: wait."""
        start = self._pad_bytes
        end = start + _HEADER.size
        if len(self._unread) < end:
            return False
        tag, size = _HEADER.unpack_from(self._unread, start)
        body_bytes = {b"RIFF": _RIFF_HEADER_BYTES - _HEADER.size, b"data": 0}.get(tag, size)
        if body_bytes > _MAX_HEADER_BYTES or (tag == b"data" and not self._format):
            raise ValueError("a damaged WAV header")
        body = self._unread[end : end + body_bytes]
        if len(body) < body_bytes:
            return False
        self._unread = self._unread[end + body_bytes :]
        self._pad_bytes = 0 if tag == b"RIFF" else size % 2
        if tag == b"data":
            self._audio_bytes_left = size or sys.maxsize
        elif tag == b"fmt " and size >= _FORMAT.size:
            code, *layout = _FORMAT.unpack_from(body)
            if code == _EXTENSIBLE:
                code = int.from_bytes(body[_SUBFORMAT_AT : _SUBFORMAT_AT + 2], "little")
            self._set_format(code, *layout)
        return True

    def _set_format(self, code: int, channels: int, rate_hz: int, bits: int) -> None:
        subtype = _SUBTYPES.get((code, bits))
        if not (subtype and 1 <= channels <= 8 and 1000 <= rate_hz <= 768_000):
            raise ValueError(f"format {code}, {bits} bits, {channels} channels, {rate_hz} Hz")
        if self._format != (subtype, channels, rate_hz):
            self._format = subtype, channels, rate_hz
            self._frame_bytes = channels * bits // 8
            self._resampler = Resampler(rate_hz, self._to_hz)
