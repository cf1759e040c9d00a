"""How much of a spoken reply has been heard, and which words that is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# Scripts written without spaces are cut between characters.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]|[^\s{_UNSPACED}]+)")
_CLOSING_MARKS = ".,;:!?\"')"
# A brisk speaker, assumed for a clause whose audio was cut short.
_MIN_MS_PER_CHAR = 55


@dataclass(slots=True)
class _Clause:
    start_ms: float
    text: str = ""
    spoken_ends: Sequence[int] | None = None
    """As in `ReplyText`."""

    def spoken_chars(self, written_chars: int) -> int:
        """How much is said for the start of the text."""
        if self.spoken_ends is None or not written_chars:
            return written_chars
        return self.spoken_ends[written_chars - 1]

    def extend(self, text: str, spoken_ends: Sequence[int] | None) -> None:
        if spoken_ends or self.spoken_ends:
            known = self.spoken_ends or range(1, len(self.text) + 1)
            offset = self.spoken_chars(len(self.text))
            added = (offset + end for end in spoken_ends or range(1, len(text) + 1))
            self.spoken_ends = (*known, *added)
        self.text += text

    def whole_words(self, share: float) -> str:
        """The words that end within a share of its time, taken as even across what is said."""
        said_chars = share * self.spoken_chars(len(self.text))
        end = 0
        for word in _WORD.finditer(self.text):
            if self.spoken_chars(word.start() + len(word[0].rstrip(_CLOSING_MARKS))) > said_chars:
                break
            end = word.end()
        return self.text[:end]


class Playback:
    """A reply's four cursors: generated, sent, played and committed, in ms of its audio.

    The last two never go back and never pass what was sent.
    """

    def __init__(self, reply_id: str) -> None:
        self.reply_id = reply_id
        self.generated_ms = 0.0
        self.sent_ms = 0
        self.played_ms = 0
        self.committed_ms = 0
        self.complete = False
        """Every word of the text has all of its audio."""
        self._clauses: list[_Clause] = []
        self._reported = False
        self._truncated = False
        # Kept apart from the cursors, so that a real report may correct it downwards.
        self._estimate_ms: int | None = None

    def add_text(self, text: str, spoken_ends: Sequence[int] | None = None) -> None:
        if not self._clauses or self._clauses[-1].start_ms != self.generated_ms:
            self._clauses.append(_Clause(self.generated_ms))
        self._clauses[-1].extend(text, spoken_ends)

    def acknowledge(self, played_ms: int, committed_ms: int) -> None:
        if self._truncated:
            return
        self._reported = True
        self.played_ms = max(self.played_ms, min(played_ms, self.sent_ms))
        self.committed_ms = max(self.committed_ms, min(committed_ms, self.played_ms))

    def truncate(self, end_ms: int) -> None:
        self.acknowledge(end_ms, end_ms)
        self._truncated = True

    def interrupt(self, unplayed_ms: int) -> None:
        """Playback has stopped. The estimate counts unless the client reports."""
        self._estimate_ms = self.sent_ms - unplayed_ms

    @property
    def heard_ms(self) -> int:
        if self._reported:
            return self.committed_ms
        return self.sent_ms if self._estimate_ms is None else self._estimate_ms

    def heard_text(self) -> str:
        if self.complete and self.heard_ms >= self.sent_ms:
            return "".join(clause.text for clause in self._clauses)
        heard = ""
        for index, clause in enumerate(self._clauses):
            if self.heard_ms <= clause.start_ms:
                break
            share = (self.heard_ms - clause.start_ms) / self._duration_ms(index)
            heard += clause.text if share >= 1 else clause.whole_words(share)
        return heard.rstrip()

    def _duration_ms(self, index: int) -> float:
        clause = self._clauses[index]
        if index + 1 < len(self._clauses):
            return self._clauses[index + 1].start_ms - clause.start_ms
        known_ms = self.generated_ms - clause.start_ms
        shortest_ms = clause.spoken_chars(len(clause.text)) * _MIN_MS_PER_CHAR
        return max(known_ms, 1, 0 if self.complete else shortest_ms)
