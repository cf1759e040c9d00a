"""Where the caller's turns are on the record's clock, and which of their audio has no words yet."""

import math
from dataclasses import dataclass

from antiphon_server.records.cards.watch import Span

# Turn detection takes a moment to find speech, and a streaming recogniser to write it.
_ONSET_MS = 1000
_TEXT_LAG_MS = 2000
# No recogniser is further behind than its backlog of 10 s and a window of 30 s.
_MAX_TEXT_LAG_MS = 45_000
_MAX_WITHHELD_MS = 60_000


@dataclass(frozen=True, slots=True)
class Speech:
    """The `Sound` of a piece of a transcript, or of a key press."""

    span: Span

    def spans(self) -> dict[str, list[Span]]:
        return {"caller": [self.span]}

    def is_over(self, now_ms: int) -> bool:
        return self.span.end_ms < now_ms


@dataclass(slots=True, eq=False)
class Turn:
    start_ms: float
    end_ms: float | None = None
    speech_end_ms: float | None = None
    is_whole: bool = False
    """It came as one item, so the time of its text says nothing of its audio."""
    is_held: bool = False
    """An assent over a reply, which is committed once the reply has played."""
    text: str = ""
    read_ms: float = -math.inf
    """How much audio there was when its words last came."""

    def speech_of_new_text(self, audio_end_ms: float) -> Speech:
        """Recognisers do not time their words, so this is all that can have said them."""
        start_ms = self.start_ms
        if not self.is_whole:
            start_ms = max(start_ms, self.read_ms - _MAX_TEXT_LAG_MS)
        return Speech(Span(start_ms, audio_end_ms if self.end_ms is None else self.end_ms))


class CallerTurns:
    def __init__(self) -> None:
        self.current: Turn | None = None
        self.last_end_ms = 0.0
        self._awaited: dict[str, Turn] = {}

    def find(self, item_id: str) -> Turn:
        """A turn with no id so far is the current one, or else the audio since the last."""
        if item_id not in self._awaited:
            self.current = self._awaited[item_id] = self.current or Turn(self.last_end_ms)
        return self._awaited[item_id]

    def knows(self, item_id: str) -> bool:
        return item_id in self._awaited

    def add(self, item_id: str, turn: Turn) -> None:
        self._awaited[item_id] = turn

    def end(self, turn: Turn, end_ms: float) -> None:
        turn.end_ms = end_ms if turn.end_ms is None else turn.end_ms
        if turn is self.current:
            self.current, self.last_end_ms = None, turn.end_ms

    def resolve(self, item_id: str) -> None:
        self._awaited.pop(item_id, None)

    def drop_current(self, audio_end_ms: float) -> None:
        self._awaited = {name: t for name, t in self._awaited.items() if t is not self.current}
        self.current, self.last_end_ms = None, audio_end_ms

    def unread(self, turn: Turn, audio_end_ms: float, *, is_wary: bool) -> Span:
        """The audio whose words have not come. When wary, it allows for any lag."""
        end_ms = audio_end_ms if turn.end_ms is None else turn.end_ms
        lag_ms = _MAX_TEXT_LAG_MS if is_wary or turn.is_whole else _TEXT_LAG_MS
        oldest_ms = -math.inf if turn.is_whole else end_ms - _MAX_WITHHELD_MS
        return Span(max(turn.start_ms, turn.read_ms - lag_ms, oldest_ms), end_ms)

    def all_unread(self, audio_end_ms: float, *, is_wary: bool) -> list[Span]:
        turns = {*self._awaited.values(), *filter(None, [self.current])}
        return [self.unread(t, audio_end_ms, is_wary=is_wary) for t in turns if not t.is_held]

    def undetected(self, audio_end_ms: float) -> Span:
        """The audio in which turn detection may yet find the start of a turn."""
        return Span(max(self.last_end_ms, audio_end_ms - _ONSET_MS), audio_end_ms)
