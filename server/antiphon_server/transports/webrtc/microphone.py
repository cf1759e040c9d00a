"""A caller's RTP packets as one unbroken stream of samples.

Nothing here is played, so a packet that comes in order is passed on at once, however late it is.
Only a gap makes the packets behind it wait.
"""

import asyncio
from typing import NamedTuple

import numpy as np

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Pcm
from antiphon_server.transports.webrtc.opus import CLOCK_HZ, Decoder

# A missing packet is given up after so many later ones, or after a tick in which none comes.
_REORDER_PACKETS = 4
_TICK_S = 0.1
# A sender that stops must not leave a turn open for ever. Ticks are counted, and not time,
# so that a stall of this process is not taken for the caller's silence.
_TICKS_BEFORE_SILENCE = 10
# One that stops amid sound is more likely held up, and silence would split a word or a sentence.
_TICKS_BEFORE_SILENCE_AMID_SOUND = 40
_SOUND_PEAK = 1000
# Longer than the gap between two words.
_AMID_SOUND_SAMPLES = CLOCK_HZ // 4
_MAX_GAP_SAMPLES = 5 * CLOCK_HZ
_MAX_WAITING_PACKETS = 3000
# With one for each pass of the event loop, a busy server would never catch up.
_MAX_PACKETS_PER_READ = 16
_SEQUENCE_NUMBERS = 1 << 16
_TIMESTAMPS = 1 << 32


class Overrun(Exception):
    """So much audio waits for the session that some could not be kept."""


class _Packet(NamedTuple):
    source: int
    timestamp: int
    payload: bytes


class Microphone:
    """Puts packets in order, decodes them, and conceals those that are lost."""

    def __init__(self) -> None:
        self._now_s = asyncio.get_running_loop().time
        self.last_packet_at_s = self._now_s()
        self.decoded_samples = self.concealed_samples = 0
        self._decoder = Decoder()
        self._waiting: dict[int, _Packet] = {}
        """By their place in the call, which neither wraps nor restarts with a new source."""
        self._arrived = asyncio.Event()
        self._overrun = False
        self._next_place = 0
        self._source: int | None = None
        self._sequence_at_place_0 = 0
        self._last_played: _Packet | None = None
        self._due_timestamp = 0
        self._quiet_ticks = 0
        self._samples_since_sound = _AMID_SOUND_SAMPLES

    def receive(self, source: int, sequence: int, timestamp: int, payload: bytes) -> None:
        self.last_packet_at_s = self._now_s()
        self._quiet_ticks = 0
        if source != self._source:
            first_free = max(self._waiting, default=self._next_place - 1) + 1
            self._source, self._sequence_at_place_0 = source, sequence - first_free
        ahead = _signed(sequence - self._sequence_at_place_0 - self._next_place, _SEQUENCE_NUMBERS)
        if len(self._waiting) >= _MAX_WAITING_PACKETS:
            self._overrun = True
        elif ahead >= 0:
            self._waiting[self._next_place + ahead] = _Packet(source, timestamp, payload)
        self._arrived.set()

    @property
    def has_waiting(self) -> bool:
        return self._next_place in self._waiting

    async def read(self) -> Pcm:
        """The next samples, at `CLOCK_HZ`. Raises `Overrun`."""
        await asyncio.sleep(0)  # A backlog must not hold up other sessions.
        while not self.has_waiting:
            if len(self._waiting) < _REORDER_PACKETS and await self._packet_comes():
                continue
            if self._waiting:
                self._next_place = min(self._waiting)
            elif self._last_played and self._quiet_ticks >= self._ticks_before_silence:
                self._due_timestamp += (count := round(_TICK_S * CLOCK_HZ))
                return np.zeros(count, np.int16)
        if self._overrun:
            raise Overrun
        chunks: list[Pcm] = []
        while self.has_waiting and len(chunks) < _MAX_PACKETS_PER_READ:
            chunks.append(self._play(self._waiting.pop(self._next_place)))
            self._next_place += 1
        return pcm.join(chunks)

    @property
    def _ticks_before_silence(self) -> int:
        amid_sound = self._samples_since_sound < _AMID_SOUND_SAMPLES
        return _TICKS_BEFORE_SILENCE_AMID_SOUND if amid_sound else _TICKS_BEFORE_SILENCE

    async def _packet_comes(self) -> bool:
        self._arrived.clear()
        try:
            async with asyncio.timeout(_TICK_S):
                return await self._arrived.wait()
        except TimeoutError:
            self._quiet_ticks += 1
            return self._arrived.is_set()

    def _play(self, packet: _Packet) -> Pcm:
        """A packet's samples, after any gap before it. Late ones are kept, even after silence."""
        gap = 0
        if self._last_played and self._last_played.source == packet.source:
            gap = _signed(packet.timestamp - self._due_timestamp, _TIMESTAMPS)
        concealed = self._decoder.conceal(min(max(gap, 0), _MAX_GAP_SAMPLES))
        decoded = self._decoder.decode(packet.payload)
        self._last_played, self._due_timestamp = packet, packet.timestamp + len(decoded)
        self.concealed_samples += len(concealed)
        self.decoded_samples += len(decoded)
        is_sound = decoded.max(initial=0) > _SOUND_PEAK
        self._samples_since_sound = 0 if is_sound else self._samples_since_sound + len(decoded)
        return pcm.join([concealed, decoded])


def _signed(difference: int, modulus: int) -> int:
    return (difference + modulus // 2) % modulus - modulus // 2
