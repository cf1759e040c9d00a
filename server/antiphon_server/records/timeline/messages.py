"""What each side said, as words with their times."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import itemgetter

from antiphon_engine.text.spacing import split_words
from antiphon_server.records.layout import Json


@dataclass(slots=True)
class Message:
    """A typed one. The others add their audio."""

    id: str
    role: str
    start_ms: int
    text: str = ""
    status: str = "completed"

    def render(self) -> Json:
        return {
            "id": self.id,
            "role": self.role,
            "kind": "text",
            "status": self.status,
            "text": self.text,
            "start_ms": self.start_ms,
            "end_ms": self.start_ms,
            "words": [],
        }


@dataclass(slots=True)
class CallerTurn(Message):
    end_ms: int = 0
    speech_end_ms: int | None = None
    committed_ms: int | None = None
    committed_by: str | None = None
    word_times_ms: Sequence[Sequence[int]] = ()

    def render(self) -> Json:
        end_ms = max(self.start_ms, self.end_ms)
        speech_end_ms = max(self.start_ms, self.speech_end_ms or end_ms)
        words, times = words_of(self.text), self.word_times_ms
        if len(times) != len(words):
            times = _shared_out(words, self.start_ms, speech_end_ms)
        return Message.render(self) | {
            "kind": "speech",
            "end_ms": end_ms,
            "speech_end_ms": speech_end_ms,
            "committed_ms": self.committed_ms,
            "committed_by": self.committed_by,
            "words": [_word(word, *span) for word, span in zip(words, times, strict=True)],
        }


@dataclass(slots=True)
class Reply(Message):
    response_id: str = ""
    sent_ms: int = 0
    clause_starts: list[tuple[int, int]] = field(default_factory=list)
    """In the text, and in the reply's audio."""
    stretches: list[tuple[int, int]] = field(default_factory=list)
    """Where each starts, in the reply's audio and on the record's clock."""
    heard_ms: int | None = None
    heard_words: int | None = None
    is_cut: bool = False
    is_recited: bool = False

    @property
    def end_ms(self) -> int:
        played_ms = (self.heard_ms or 0) if self.is_cut else self.sent_ms
        return self._place(played_ms)

    def add_text(self, text: str) -> None:
        if not self.clause_starts or self.clause_starts[-1][1] != self.sent_ms:
            self.clause_starts.append((len(self.text), self.sent_ms))
        self.text += text

    def render(self) -> Json:
        words = self._words() if self.sent_ms else []
        heard = "".join(word["text"] for word in words if word["heard"])
        return Message.render(self) | {
            "kind": "speech" if self.sent_ms else "text",
            "start_ms": self._place(0),
            "end_ms": self.end_ms,
            "words": words,
            "response_id": self.response_id,
            "heard_text": heard if words else self.text,
            "heard_ms": self.sent_ms if self.heard_ms is None else self.heard_ms,
            "cut": self.is_cut,
            "recited": self.is_recited,
        }

    def _words(self) -> list[Json]:
        words: list[Json] = []
        marks = [*self.clause_starts, (len(self.text), self.sent_ms)]

        def time_of(char: int) -> int:
            index = min(bisect_right(marks, char, key=itemgetter(0)), len(marks) - 1)
            (first, from_ms), (last, to_ms) = marks[index - 1], marks[index]
            return from_ms + (to_ms - from_ms) * (char - first) // max(1, last - first)

        char, end_ms = 0, self.end_ms
        for word in words_of(self.text):
            from_ms, to_ms = time_of(char), time_of(char + len(word))
            char += len(word)
            if self.heard_words is not None:
                is_heard = len(words) < self.heard_words
            else:
                is_heard = self.heard_ms is None or to_ms <= self.heard_ms
            span = (min(self._place(at_ms), end_ms) for at_ms in (from_ms, to_ms))
            words.append(_word(word, *span) | {"heard": is_heard})
        return words

    def _place(self, into_ms: int) -> int:
        count = bisect_right(self.stretches, into_ms, key=itemgetter(0))
        from_ms, start_ms = self.stretches[count - 1] if count else (into_ms, self.start_ms)
        return start_ms + into_ms - from_ms


def words_of(text: str) -> list[str]:
    """A masked number is a word, though its stars would pass for punctuation."""
    ends = accumulate(map(len, split_words(text.replace("*", "0"))))
    return [text[start:end] for start, end in pairwise([0, *ends])]


def _word(text: str, start_ms: int, end_ms: int) -> Json:
    return {"text": text, "start_ms": start_ms, "end_ms": end_ms, "heard": True}


def _shared_out(words: list[str], start_ms: int, end_ms: int) -> list[tuple[int, int]]:
    """Time for each word in proportion to its letters."""
    total, chars, edges = sum(map(len, words)), 0, [start_ms]
    for word in words:
        chars += len(word)
        edges.append(start_ms + (end_ms - start_ms) * chars // total)
    return list(pairwise(edges))
