"""Decodes a voice's WAV as it arrives, without the thread that a blocking reader would hold."""

import io
import sys
from dataclasses import replace

from antiphon_engine.audio.files import MAX_RATE_HZ, MIN_RATE_HZ, AudioFileError, wav
from antiphon_engine.audio.pcm import Pcm, Resampler, from_float, join

WAV_MAGIC = b"RIFF"
_MAX_HEADER_BYTES = 1 << 20


class WavStream:
    """Decodes a WAV as its bytes arrive.

    Gives mono at `to_hz`, and raises `AudioFileError` for what it cannot read.

    Some servers start a new file for each sentence. With `raw_hz`, the stream has no header, and is
    16-bit mono at that rate.
    """

    def __init__(self, to_hz: int, raw_hz: int | None = None) -> None:
        self._to_hz = to_hz
        self._unread = b""
        self._audio_bytes_left = 0
        self._layout = wav.Layout(to_hz)
        self._resampler = Resampler(to_hz, to_hz)
        if raw_hz is not None:
            self._begin(wav.Layout(raw_hz))

    def push(self, data: bytes) -> Pcm:
        self._unread += data
        pieces = self._take_audio()
        while not self._audio_bytes_left and self._take_header():
            pieces += self._take_audio()
        return join(pieces)

    def flush(self) -> Pcm:
        return self._resampler.flush()

    def _take_audio(self) -> list[Pcm]:
        size = min(self._audio_bytes_left, len(self._unread))
        if size < self._audio_bytes_left:
            size -= size % self._layout.frame_bytes
        data, self._unread = self._unread[:size], self._unread[size:]
        self._audio_bytes_left -= size
        blocks = wav.decode_samples(io.BytesIO(data), self._layout)
        return [self._resampler.push(from_float(block.mean(axis=1))) for block, _ in blocks]

    def _take_header(self) -> bool:
        """Parse a header from the waiting bytes.

        False until a whole one has come. Tags may lie between it and the audio before it.
        """
        _, magic, rest = self._unread.partition(WAV_MAGIC)
        file = io.BytesIO(magic + rest)
        try:
            layout = wav.read_header(file)
        except AudioFileError:
            if len(self._unread) > _MAX_HEADER_BYTES:
                raise
            return False
        self._unread = file.read()
        self._begin(layout)
        return True

    def _begin(self, layout: wav.Layout) -> None:
        if layout.subtype is None or not MIN_RATE_HZ <= layout.rate_hz <= MAX_RATE_HZ:
            raise AudioFileError(f"This is not PCM at a usable rate ({layout.rate_hz} Hz).")
        if layout.rate_hz != self._layout.rate_hz:
            self._resampler = Resampler(layout.rate_hz, self._to_hz)
        self._audio_bytes_left = layout.data_bytes or sys.maxsize
        self._layout = replace(layout, data_bytes=0)
