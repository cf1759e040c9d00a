"""Follows a call's text as it comes, and keeps a verdict on every piece that may yet change.

A number can span turns, so its first digits cannot be judged when they come. They are hidden for
now, and shown if no card follows. So what is on disk is safe whenever the server is killed.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple, Protocol

from antiphon_server.records.cards import finding
from antiphon_server.records.cards.finding import Group, Run
from antiphon_server.records.cards.numbers import Number

# How long a caller may take between two parts of a number, with the second part's transcript.
_DICTATION_PAUSE_MS = 45_000
_CARD_WORD_MS = 90_000
# The next piece may finish a word that this one began.
_MIN_UNSETTLED_MS = 5_000
_MAX_UNSETTLED_MS = 300_000
# A card's first six digits name its bank, and are no secret.
_MIN_SUSPECT_DIGITS = 6
_SHARED_DIGITS = 4
# Near the number itself, even one of its digits is taken for a part of it.
_LEAD_MS = 500
_READ_BACK_MS = 15_000
_MAX_CARDS = 256
_MAX_CARD_DIGITS = 256


class Span(NamedTuple):
    start_ms: float
    end_ms: float


class Sound(Protocol):
    """Where a piece of text was said."""

    def spans(self) -> dict[str, list[Span]]:
        """For the channels "caller" and "reply"."""

    def is_over(self, now_ms: int) -> bool: ...


@dataclass(slots=True, eq=False)
class Piece:
    """A delta, a typed message or a key press."""

    text: str
    at_ms: int
    sound: Sound | None = None
    shown: str = ""
    """The text as it may be stored."""

    def __post_init__(self) -> None:
        self.shown = self.text

    @property
    def is_hidden(self) -> bool:
        return self.shown != self.text


class _Card(NamedTuple):
    """The digits of a card number, or of what may be the start of one, and when they were given."""

    digits: str
    first_ms: int
    last_ms: int

    def is_repeated_by(self, digits: str, at_ms: int) -> bool:
        is_near = self.first_ms - _LEAD_MS <= at_ms <= self.last_ms + _READ_BACK_MS
        if is_near and digits in self.digits:
            return True
        starts = range(len(digits) - _SHARED_DIGITS + 1)
        return any(digits[start : start + _SHARED_DIGITS] in self.digits for start in starts)


@dataclass(slots=True)
class _Stream:
    """The unsettled pieces of one text."""

    is_dictated: bool
    pieces: list[Piece] = field(default_factory=list)
    is_complete: bool = False
    text: str = ""
    offsets: list[int] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def read(self) -> None:
        if len(self.offsets) != len(self.pieces) + 1:
            self.text = "".join(piece.text for piece in self.pieces)
            self.offsets = [0, *accumulate(len(piece.text) for piece in self.pieces)]
            self.runs = finding.find_runs(self.text, is_dictated=self.is_dictated)

    def index_at(self, char: int) -> int:
        return bisect_right(self.offsets, char) - 1

    def time_at(self, char: int) -> int:
        return self.pieces[self.index_at(char)].at_ms

    def card_of(self, groups: Iterable[Group]) -> _Card:
        run = list(groups)
        first_ms, last_ms = self.time_at(run[0].start), self.time_at(run[-1].end - 1)
        return _Card(finding.digits_of(run), first_ms, last_ms)

    def open_run(self, now_ms: int) -> Run | None:
        """The last run, if more digits may join it."""
        if self.is_complete or not self.runs:
            return None
        end = self.runs[-1][-1].end
        is_near = finding.words_between(self.text, end, len(self.text)) <= finding.MAX_GAP_WORDS
        is_recent = now_ms - self.time_at(end - 1) < _DICTATION_PAUSE_MS
        return self.runs[-1] if is_near and is_recent else None

    def settle(self, before_ms: int, now_ms: int) -> list[Piece]:
        """Give up the pieces from before a time, but never a part of a run or of a sound."""
        count = 0
        for piece in self.pieces:
            is_sounding = piece.is_hidden and piece.sound and not piece.sound.is_over(now_ms)
            if piece.at_ms >= before_ms or is_sounding:
                break
            count += 1
        for run in reversed(self.runs):
            first = self.index_at(run[0].start)
            is_endless = now_ms - self.pieces[first].at_ms > _MAX_UNSETTLED_MS
            if first < count <= self.index_at(run[-1].end - 1) and not is_endless:
                count = first
        settled, self.pieces = self.pieces[:count], self.pieces[count:]
        if settled:
            self.offsets = []
        return settled


class CardWatch:
    def __init__(self) -> None:
        self.revision = 0
        """It changes whenever `mask` may give another answer for the same text."""
        self._streams: dict[Hashable, _Stream] = {}
        self._last_turn: dict[Hashable, str] = {}
        self._cards: dict[tuple[str, int], _Card] = {}
        self._suspects: list[_Card] = []
        self._card_words_ms: list[int] = []
        self._open_since_ms: int | None = None
        self._settled_ms = -_MIN_UNSETTLED_MS
        # Several events repeat each text, and settings may be long.
        self._runs_in = lru_cache(32)(partial(finding.find_runs, is_dictated=False))

    def add_dictated(self, source: str, turn_id: str, piece: Piece) -> None:
        """More from the caller, whose number may go on in the next turn from the same source."""
        stream = self._streams.setdefault(source, _Stream(is_dictated=True))
        if self._last_turn.get(source) != turn_id:
            self._last_turn[source] = turn_id
            stream.pieces.append(Piece(finding.TURN_BREAK, piece.at_ms))
        self._add(stream, piece)

    def add_written(self, text_id: Hashable, piece: Piece) -> None:
        """More of a reply, or of a tool's arguments."""
        self._add(self._streams.setdefault(text_id, _Stream(is_dictated=False)), piece)

    def complete(self, text_id: Hashable) -> None:
        if stream := self._streams.get(text_id):
            stream.is_complete = True

    def expects_card(self, at_ms: int) -> bool:
        """Whether speech at this time is likely to hold a part of a card number."""
        return bool(self._suspects) or self._follows_card_word(at_ms, at_ms)

    def learn(self, text: str, at_ms: int) -> bool:
        """Remember any card number in a whole text. Returns whether it has a number of any kind."""
        runs = self._runs_in(text)
        for run in runs:
            for groups in finding.find_cards(run, text):
                self._remember(_Card(finding.digits_of(groups), at_ms, at_ms))
        return bool(runs)

    def mask(self, text: str, at_ms: int) -> str:
        hidden = []
        for run in self._runs_in(text):
            own = {group.start for card in finding.find_cards(run, text) for group in card}
            for group in run:
                if group.start in own or self._is_known(group, at_ms):
                    hidden += group.numbers
        return finding.masked(text, hidden)

    def review(self, now_ms: int, *, is_last: bool = False) -> None:
        """Bring each unsettled piece's `shown` up to date."""
        suspects, open_ms = [], []
        found: dict[Hashable, set[int]] = {}
        for name, stream in self._streams.items():
            stream.read()
            found[name] = self._find_cards(stream)
            if not is_last and (run := stream.open_run(now_ms)):
                suspect = stream.card_of(run)
                open_ms.append(suspect.first_ms)
                if len(suspect.digits) >= _MIN_SUSPECT_DIGITS:
                    suspects.append(suspect)
        self._open_since_ms = min(open_ms, default=None)
        if suspects != self._suspects:
            self._suspects = suspects
            self.revision += 1
        for name, stream in self._streams.items():
            self._show(stream, found[name])

    def hidden_sounds(self) -> list[Sound]:
        pieces = (piece for stream in self._streams.values() for piece in stream.pieces)
        return [piece.sound for piece in pieces if piece.sound and piece.is_hidden]

    def settle(self, now_ms: int) -> tuple[int, list[Sound]]:
        """After `review`: the time before which nothing will change, and what stays hidden."""
        before_ms = now_ms - _MIN_UNSETTLED_MS
        if self._open_since_ms is not None:
            # A suspect also hides earlier texts that share its digits, and they may yet be shown.
            open_ms = self._settled_ms if self._suspects else self._open_since_ms
            before_ms = max(min(before_ms, open_ms), now_ms - _MAX_UNSETTLED_MS)
        self._settled_ms = before_ms
        settled = [p for stream in self._streams.values() for p in stream.settle(before_ms, now_ms)]
        self._streams = {name: stream for name, stream in self._streams.items() if stream.pieces}
        oldest_ms = [stream.pieces[0].at_ms for stream in self._streams.values()]
        sounds = [piece.sound for piece in settled if piece.sound and piece.is_hidden]
        return min([before_ms, *oldest_ms]) - _LEAD_MS, sounds

    def _add(self, stream: _Stream, piece: Piece) -> None:
        recent = "".join(earlier.text for earlier in stream.pieces[-3:])[-20:]
        stream.pieces.append(piece)
        if any(
            word.end() > len(recent) for word in finding.CARD_WORD.finditer(recent + piece.text)
        ):
            self._card_words_ms.append(piece.at_ms)

    def _follows_card_word(self, first_ms: int, last_ms: int) -> bool:
        count = bisect_right(self._card_words_ms, last_ms)
        return bool(count) and self._card_words_ms[count - 1] > first_ms - _CARD_WORD_MS

    def _find_cards(self, stream: _Stream) -> set[int]:
        """Where each group of a card number starts."""
        starts = set()
        for run in stream.runs:
            _, first_ms, last_ms = stream.card_of(run)
            is_expected = stream.is_dictated and self._follows_card_word(first_ms, last_ms)
            for groups in finding.find_cards(run, stream.text, is_expected=is_expected):
                self._remember(stream.card_of(groups))
                starts |= {group.start for group in groups}
        return starts

    def _remember(self, card: _Card) -> None:
        card = card._replace(digits=card.digits[:_MAX_CARD_DIGITS])
        if (card.digits, card.first_ms) not in self._cards:
            self._cards[card.digits, card.first_ms] = card
            self.revision += 1
            if len(self._cards) > _MAX_CARDS:
                del self._cards[next(iter(self._cards))]

    def _is_known(self, group: Group, at_ms: int) -> bool:
        digits = group.digits
        cards = (*self._suspects, *self._cards.values())
        return any(card.is_repeated_by(digits, at_ms) for card in cards)

    def _show(self, stream: _Stream, card_starts: set[int]) -> None:
        for piece in stream.pieces:
            piece.shown = piece.text
        hidden: dict[int, list[Number]] = {}
        for group in (group for run in stream.runs for group in run):
            if group.start in card_starts or self._is_known(group, stream.time_at(group.start)):
                for number in group.numbers:
                    first, last = stream.index_at(number.start), stream.index_at(number.end - 1)
                    for index in range(first, last + 1):
                        hidden.setdefault(index, []).append(number)
        for index, numbers in hidden.items():
            piece = stream.pieces[index]
            piece.shown = finding.masked(piece.text, numbers, stream.offsets[index])
