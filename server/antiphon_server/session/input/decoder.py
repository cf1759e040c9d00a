"""Turns a client's bytes into samples at the listening rate."""

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, Resampler
from antiphon_server.session.settings import AudioFormat


class InputDecoder:
    """Turns a client's bytes into samples at the engines' rate.

    Holds half a sample and the resampler's tail, and gives both up in `finish`.
    """

    def __init__(self, audio_format: AudioFormat) -> None:
        self._encoding = audio_format.type
        self._rate_hz = audio_format.rate_hz
        self._sample_bytes = pcm.bytes_per_sample(self._encoding)
        self._odd_byte = b""
        self._resampler: Resampler | None = None
        self._samples_in = 0
        self._samples_out = 0

    @property
    def pending_bytes(self) -> int:
        """Input that has been taken and has not come out."""
        released = self._samples_out * self._rate_hz // LISTEN_RATE_HZ
        return len(self._odd_byte) + (self._samples_in - released) * self._sample_bytes

    def push(self, data: bytes) -> Pcm:
        data = self._odd_byte + data
        whole = len(data) - len(data) % self._sample_bytes
        self._odd_byte = data[whole:]
        if self._resampler is None:
            self._resampler = Resampler(self._rate_hz, LISTEN_RATE_HZ)
        samples = self._resampler.push(pcm.decode(data[:whole], self._encoding))
        self._samples_in += whole // self._sample_bytes
        self._samples_out += len(samples)
        return samples

    def finish(self) -> Pcm:
        """The tail. Half a sample is no sound, and kept it would shift every later sample."""
        resampler, self._resampler = self._resampler, None
        self._odd_byte = b""
        self._samples_in = self._samples_out = 0
        return resampler.flush() if resampler else NO_SAMPLES
