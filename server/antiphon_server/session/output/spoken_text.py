"""A reply's text aligned with its audio, which gives the words that any moment has reached."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from antiphon_engine.text.spacing import split_words

_CLOSING_MARKS = ".,;:!?\"')\u3001\u3002\uff01\uff0c\uff1f"
# A brisk speaker, assumed for a clause whose audio was cut short.
_MIN_MS_PER_CHAR = 55


@dataclass(slots=True)
class _Clause:
    start_ms: float
    start_char: int
    spoken_ends: list[int] = field(default_factory=list)
    """For each written character, how many spoken ones have been said by its end."""
    words: list[tuple[int, int]] | None = None
    """Each word's end, in spoken and in written characters. Found when it is first needed."""

    @property
    def spoken_chars(self) -> int:
        return self.spoken_ends[-1] if self.spoken_ends else 0

    def find_words(self, text: str) -> list[tuple[int, int]]:
        words, end = [], 0
        for word in map(str.rstrip, split_words(text)):
            sound_end = end + len(word.rstrip(_CLOSING_MARKS))
            end += len(word)
            words.append((self.spoken_ends[sound_end - 1] if sound_end else 0, end))
        return words


class SpokenText:
    """A reply's text, and when each word of it is said.

    Each clause begins where the audio had got when its text came.

    Within a clause, time is shared evenly among the spoken characters. A player asks for its place
    with every frame, so that is found by bisection.
    """

    def __init__(self) -> None:
        self.text = ""
        self.audio_ms = 0.0
        """The audio that the voice has made so far."""
        self.complete = False
        """Every word of the text has all of its audio."""
        self._clauses: list[_Clause] = []

    def add(self, text: str, spoken_ends: Sequence[int] | None = None) -> None:
        """Take a clause. `spoken_ends` is as in `ReplyText`."""
        if not self._clauses or self._clauses[-1].start_ms != self.audio_ms:
            self._clauses.append(_Clause(self.audio_ms, len(self.text)))
        clause = self._clauses[-1]
        offset = clause.spoken_chars
        clause.spoken_ends += (offset + end for end in spoken_ends or range(1, len(text) + 1))
        clause.words = None
        self.text += text

    def chars_until(self, at_ms: float) -> int:
        """The length of the text up to the last word that has been said in full."""
        index = bisect_left(self._clauses, at_ms, key=attrgetter("start_ms")) - 1
        if index < 0:
            return 0
        clause = self._clauses[index]
        if clause.words is None:
            end_char = clause.start_char + len(clause.spoken_ends)
            clause.words = clause.find_words(self.text[clause.start_char : end_char])
        said_chars = clause.spoken_chars * (at_ms - clause.start_ms) / self._duration_ms(index)
        count = bisect_right(clause.words, said_chars, key=itemgetter(0))
        return clause.start_char + (clause.words[count - 1][1] if count else 0)

    def _duration_ms(self, index: int) -> float:
        clause = self._clauses[index]
        if index + 1 < len(self._clauses):
            return self._clauses[index + 1].start_ms - clause.start_ms
        shortest_ms = 0 if self.complete else clause.spoken_chars * _MIN_MS_PER_CHAR
        return max(self.audio_ms - clause.start_ms, shortest_ms, 1)
