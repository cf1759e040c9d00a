"""The reply's side of a record: what was played, and when. It follows the playout clock's rules."""

import math
from dataclasses import dataclass, field

from antiphon_server.records.cards.watch import Span
from antiphon_server.records.writing.tracks import Converter, Tape
from antiphon_server.session.settings import AudioFormat

# A report that is less late than this is jitter. Later than this, the reply had run dry.
_PLAYER_JITTER_MS = 100
_ECHO_MS = 500
# A client may report on a reply after later ones have begun.
_RECENT_REPLIES = 8


@dataclass(slots=True)
class Stretch:
    """A part of a reply that was played without a break."""

    from_ms: float
    to_ms: float
    start_ms: float
    """On the record's clock. The others count from the start of the reply."""

    @property
    def end_ms(self) -> float:
        return self.start_ms + self.to_ms - self.from_ms


@dataclass(slots=True, eq=False)
class Reply:
    audio_format: AudioFormat
    converter: Converter | None = None
    pcm: bytearray = field(default_factory=bytearray)
    sent_ms: float = 0.0
    stretches: list[Stretch] = field(default_factory=list)
    clause: "Clause | None" = None
    is_sent: bool = False
    is_cut: bool = False

    @property
    def played_ms(self) -> float:
        return self.stretches[-1].to_ms if self.stretches else 0

    @property
    def is_over(self) -> bool:
        return self.is_cut or (self.is_sent and self.sent_ms - self.played_ms < 2)

    def spans(self, from_ms: float, to_ms: float = math.inf) -> list[Span]:
        return [
            Span(each.start_ms + first_ms - each.from_ms, each.start_ms + last_ms - each.from_ms)
            for each in self.stretches
            if (first_ms := max(from_ms, each.from_ms)) < (last_ms := min(to_ms, each.to_ms))
        ]

    def begin_clause(self) -> "Clause":
        """For a text that has just come. The audio from here to the next text says it."""
        if self.clause is None or self.clause.from_ms != self.sent_ms:
            if self.clause:
                self.clause.to_ms = self.sent_ms
            self.clause = Clause(self, self.sent_ms)
        return self.clause


@dataclass(slots=True, eq=False)
class Clause:
    """The `Sound` of a piece of a reply."""

    reply: Reply
    from_ms: float
    to_ms: float = math.inf

    def spans(self) -> dict[str, list[Span]]:
        said = self.reply.spans(self.from_ms, self.to_ms)
        return {"reply": said, "caller": [Span(start, end + _ECHO_MS) for start, end in said]}

    def is_over(self, now_ms: int) -> bool:
        is_placed = self.reply.is_over or self.reply.played_ms >= self.to_ms
        return is_placed and all(span.end_ms < now_ms for span in self.spans()["caller"])


class ReplyTrack:
    """Each method that plays audio returns the stretch that it began, if it began one."""

    def __init__(self) -> None:
        self.has_player = False
        self.recent: dict[str, Reply] = {}

    def open(self, response_id: str, audio_format: AudioFormat) -> None:
        over = [name for name, reply in self.recent.items() if reply.is_over]
        for name in over[:-1]:
            self.recent[name].pcm = bytearray()
        for name in over[:-_RECENT_REPLIES]:
            del self.recent[name]
        self.recent[response_id] = Reply(audio_format)

    def add(self, tape: Tape, reply: Reply, data: bytes, now_ms: float) -> Stretch | None:
        reply.converter = reply.converter or Converter(reply.audio_format, tape.rate_hz)
        reply.pcm += reply.converter.push(data)
        reply.sent_ms += reply.audio_format.duration_ms(len(data))
        return self._play_unreported(tape, reply, now_ms)

    def finish(self, tape: Tape, reply: Reply) -> None:
        if reply.converter:
            reply.pcm += reply.converter.push(b"", last=True)
            reply.converter = None
            if reply.stretches and not reply.is_cut:
                self._play_unreported(tape, reply, reply.stretches[-1].end_ms)

    def on_played(self, tape: Tape, reply: Reply, played_ms: int, now_ms: float) -> Stretch | None:
        """A player's report, which comes as the audio ends."""
        if reply.is_cut:
            return None
        start_ms = now_ms - (played_ms - reply.played_ms)
        if reply.stretches and start_ms < reply.stretches[-1].end_ms + _PLAYER_JITTER_MS:
            start_ms = 0
        return self._play(tape, reply, played_ms, start_ms)

    def cut(self, tape: Tape, reply: Reply, heard_ms: int) -> None:
        """A client's report may follow the server's estimate, and be longer or shorter."""
        reply.is_cut = True
        if not reply.stretches:
            return
        end_ms = reply.stretches[-1].end_ms
        if heard_ms > reply.played_ms and tape.reply.end <= tape.frames_in(end_ms) + 1:
            self._play(tape, reply, heard_ms, end_ms)
        for span in reply.spans(heard_ms):
            tape.reply.erase(span)
        reply.stretches = [each for each in reply.stretches if each.from_ms <= heard_ms]
        reply.stretches[-1].to_ms = min(reply.played_ms, heard_ms)
        ends_ms = (each.stretches[-1].end_ms for each in self.recent.values() if each.stretches)
        tape.reply.end = tape.frames_in(max(ends_ms))

    def _play_unreported(self, tape: Tape, reply: Reply, now_ms: float) -> Stretch | None:
        """With no player, audio plays from when it was sent, or when the audio before it ends."""
        return None if self.has_player else self._play(tape, reply, math.inf, now_ms)

    def _play(self, tape: Tape, reply: Reply, to_ms: float, start_ms: float) -> Stretch | None:
        first = tape.frames_in(reply.played_ms)
        last = tape.frames_in(min(to_ms, tape.ms_of(len(reply.pcm) // 2)))
        if last <= first:
            return None
        start = max(tape.frames_in(start_ms), tape.reply.end)
        tape.reply.add(start, bytes(reply.pcm[2 * first : 2 * last]))
        stretch = Stretch(tape.ms_of(first), tape.ms_of(last), tape.ms_of(start))
        if reply.stretches and abs(reply.stretches[-1].end_ms - stretch.start_ms) < 1:
            reply.stretches[-1].to_ms = stretch.to_ms
            return None
        reply.stretches.append(stretch)
        return stretch
