"""How much of a spoken reply has been heard, and which words that is."""

import re
from dataclasses import dataclass

# Scripts written without spaces are cut between characters.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]|[^\s{_UNSPACED}]+)")
_CLOSING_MARKS = ".,;:!?\"')"
# A brisk speaker, assumed for a clause whose audio was cut short.
_MIN_MS_PER_CHAR = 55


@dataclass(slots=True)
class _Clause:
    text: str
    start_ms: float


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

    def add_text(self, text: str) -> None:
        if self._clauses and self._clauses[-1].start_ms == self.generated_ms:
            self._clauses[-1].text += text
        else:
            self._clauses.append(_Clause(text, self.generated_ms))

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
            heard += clause.text if share >= 1 else _whole_words(clause.text, share)
        return heard.rstrip()

    def _duration_ms(self, index: int) -> float:
        clause = self._clauses[index]
        if index + 1 < len(self._clauses):
            return self._clauses[index + 1].start_ms - clause.start_ms
        known_ms = self.generated_ms - clause.start_ms
        return max(known_ms, 1 if self.complete else len(clause.text) * _MIN_MS_PER_CHAR)


def _whole_words(text: str, share: float) -> str:
    """The words that end within a share of the clause's time, taken as even across its letters."""
    end = 0
    for word in _WORD.finditer(text):
        if word.start() + len(word.group().rstrip(_CLOSING_MARKS)) > share * len(text):
            break
        end = word.end()
    return text[:end]
