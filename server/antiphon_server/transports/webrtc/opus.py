"""Mono Opus, through PyAV."""

from fractions import Fraction
from typing import Any, TypeAlias

import av
import numpy as np

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Pcm

Packet: TypeAlias = "av.Packet[Any]"

CLOCK_HZ = 48_000
"""The rate of Opus's RTP timestamps, and of decoded audio."""

_BITS_PER_S = 32_000
_COMPLEXITY = 5
# By then the decoder's guess has faded, and silence costs less.
_MAX_GUESS_SAMPLES = CLOCK_HZ // 10
# A packet's first byte without its count of frames, and nothing after it, stands for a lost frame.
_ONE_FRAME_MASK = 0xFC


class Encoder:
    def __init__(self, rate_hz: int) -> None:
        self._codec = av.CodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = rate_hz, "mono", "s16"
        self._codec.bit_rate = _BITS_PER_S
        self._codec.time_base = Fraction(1, rate_hz)
        self._codec.options = {"application": "voip", "compression_level": str(_COMPLEXITY)}
        self._samples_in = 0

    def encode(self, samples: Pcm) -> list[Packet]:
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="mono")
        frame.sample_rate, frame.pts = self._codec.sample_rate, self._samples_in
        self._samples_in += len(samples)
        return self._codec.encode(frame)


class Decoder:
    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "r")
        self._codec.sample_rate, self._codec.layout, self._codec.format = CLOCK_HZ, "mono", "s16"
        self._lost_frame = b""

    def decode(self, payload: bytes) -> Pcm:
        """A packet's samples.

        A packet that is empty or broken gives no samples, like one that was lost.
        """
        if not payload:
            return pcm.NO_SAMPLES
        try:
            frames = self._codec.decode(av.Packet(payload))
        except av.FFmpegError:
            return pcm.NO_SAMPLES
        self._lost_frame = bytes([payload[0] & _ONE_FRAME_MASK])
        return pcm.join([np.asarray(frame.to_ndarray()[0], np.int16) for frame in frames])

    def conceal(self, count: int) -> Pcm:
        """Exactly that many samples, in place of audio that never came."""
        samples, filled = np.zeros(count, np.int16), 0
        while filled < min(count, _MAX_GUESS_SAMPLES):
            if not len(guess := self.decode(self._lost_frame)[: count - filled]):
                break
            samples[filled : filled + len(guess)] = guess
            filled += len(guess)
        return samples
