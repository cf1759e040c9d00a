"""The record's audio file, and the caller's place on its one clock.

The clock is the time since the session opened, except that audio which comes faster than real time
pushes it ahead. So no audio is ever dropped or squeezed to fit.
"""

from bisect import bisect_left
from collections.abc import Callable
from enum import Enum, auto
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from antiphon_engine.audio import pcm
from antiphon_server.records.audio_file import AudioWriter, Side
from antiphon_server.records.cards.watch import Span
from antiphon_server.records.writing.channel import Channel
from antiphon_server.session.settings import AudioFormat

# Audio that is less late than this is jitter.
_JITTER_MS = 250
# A shorter break is never left in a turn, where it would split a word.
_MIN_PAUSE_IN_TURN_MS = 2000
# Audio that keeps the pace of real time for this long is not catching up.
_STEADY_MS = 500


class Sending(Enum):
    """What the caller is doing, which decides whether late audio means that it had stopped."""

    IN_TURN = auto()
    BETWEEN_TURNS = auto()
    """With turn detection on, so its microphone is open."""
    PUSHING_TO_TALK = auto()


class Arrival(NamedTuple):
    """A chunk of the caller's audio, measured against a late one that came before it."""

    after_ms: float
    gained_ms: float
    """How far the audio has caught up since that one."""


class Tape:
    """The audio file and its two channels."""

    def __init__(self, folder: Path, rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self.file = AudioWriter(folder, rate_hz)
        self.caller = Channel(self.file, Side.CALLER, rate_hz)
        self.reply = Channel(self.file, Side.REPLY, rate_hz)
        self.channels = {"caller": self.caller, "reply": self.reply}

    def frames_in(self, duration_ms: float) -> int:
        return round(duration_ms * self.rate_hz / 1000)

    def ms_of(self, frames: int) -> float:
        return frames * 1000 / self.rate_hz


class Converter:
    """Turns a stream in one of the session's formats into PCM at the tape's rate."""

    def __init__(self, audio_format: AudioFormat, rate_hz: int) -> None:
        self.format = audio_format
        self._sample_bytes = pcm.bytes_per_sample(audio_format.type)
        self._resampler = pcm.Resampler(audio_format.rate_hz, rate_hz)
        self._odd_byte = b""

    def push(self, data: bytes, *, last: bool = False) -> bytes:
        data = self._odd_byte + data
        whole = len(data) - len(data) % self._sample_bytes
        self._odd_byte = data[whole:]
        return self._resampler.push(pcm.decode(data[:whole], self.format.type), last=last).tobytes()


class CallerTrack:
    def __init__(self) -> None:
        self.end_ms = 0.0
        self.streamed_ms = 0.0
        """The session's audio clock."""
        self._converter: Converter | None = None
        self._arrived_ms = 0.0
        self._anchors: list[tuple[float, float]] = []
        """Where each unbroken stretch starts, on the session's audio clock and on the record's."""

    def add(
        self,
        tape: Tape,
        data: bytes,
        audio_format: AudioFormat,
        now_ms: float,
        *,
        sending: Sending,
        look_ahead: Callable[[], list[Arrival]],
    ) -> None:
        """`look_ahead` gives this chunk and those soon after. If it raises, nothing is added."""
        if self._converter is None or self._converter.format is not audio_format:
            self._change_format(tape, audio_format)
        assert self._converter
        start = tape.caller.end
        late_ms = now_ms - audio_format.duration_ms(len(data)) - self.end_ms
        if not self._anchors or self._has_paused(late_ms, now_ms, sending, look_ahead):
            start = max(start, tape.frames_in(round(self.end_ms + late_ms)))
            self._anchors.append((self.streamed_ms, tape.ms_of(start)))
        self._arrived_ms = now_ms
        self._stream(tape, start, self._converter.push(data))

    def finish(self, tape: Tape) -> None:
        """A commit or a clear ends the stream, as it does in the session's decoder."""
        if self._converter:
            self._stream(tape, tape.caller.end, self._converter.push(b"", last=True))
            self._converter = None

    def add_whole(self, tape: Tape, data: bytes, audio_format: AudioFormat, now_ms: float) -> Span:
        """An item's audio, which the session's audio clock does not count."""
        start_ms = max(now_ms, self.end_ms)
        samples = Converter(audio_format, tape.rate_hz).push(data, last=True)
        tape.caller.add(tape.frames_in(start_ms), samples)
        self.end_ms = tape.ms_of(tape.caller.end)
        self._anchors.append((self.streamed_ms, self.end_ms))
        return Span(start_ms, self.end_ms)

    def place(self, streamed_ms: float, *, is_end: bool = False) -> int:
        """A time of the session's audio clock, on the record's. An end stays before a gap."""
        # The session rounds its times down to whole milliseconds.
        count = bisect_left(self._anchors, streamed_ms + (-1 if is_end else 1), key=itemgetter(0))
        anchor_ms, at_ms = self._anchors[max(0, count - 1)] if self._anchors else (0, 0)
        return round(at_ms + streamed_ms - anchor_ms)

    def place_start(self, streamed_ms: float) -> int:
        """Of a turn that has just been found. Its lead-in may be from before a long gap."""
        return max(self.place(streamed_ms), round(self._anchors[-1][1]) if self._anchors else 0)

    def _has_paused(
        self,
        late_ms: float,
        now_ms: float,
        sending: Sending,
        look_ahead: Callable[[], list[Arrival]],
    ) -> bool:
        """Whether the caller stopped sending. Audio that was only held up comes fast afterwards."""
        if late_ms <= _JITTER_MS or sending is Sending.PUSHING_TO_TALK:
            return late_ms > _JITTER_MS
        if sending is Sending.IN_TURN and now_ms - self._arrived_ms < _MIN_PAUSE_IN_TURN_MS:
            return False
        arrivals = look_ahead()
        gained_ms = max(arrival.gained_ms for arrival in arrivals)
        if sending is Sending.IN_TURN:
            return gained_ms <= _JITTER_MS and arrivals[-1].after_ms >= _STEADY_MS
        # More than makes up the delay is a recording that was sent all at once.
        return abs(late_ms - gained_ms) > _JITTER_MS

    def _change_format(self, tape: Tape, audio_format: AudioFormat) -> None:
        if self._converter and self._converter.format == audio_format:
            self._converter.format = audio_format  # Comparing them for each chunk would be slow.
        else:
            self.finish(tape)
            self._converter = Converter(audio_format, tape.rate_hz)

    def _stream(self, tape: Tape, start: int, samples: bytes) -> None:
        tape.caller.add(start, samples)
        self.end_ms = tape.ms_of(tape.caller.end)
        self.streamed_ms += tape.ms_of(len(samples) // 2)
