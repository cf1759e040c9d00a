"""Gathers a turn's `TranscriptDetails` from what its segments report.

A model times pieces of text, which may be parts of a word or several words. So each letter gets a
share of its piece's time, and the words of the finished transcript take their letters' times.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import fmean

from antiphon_engine.contract.details import Gap, TranscriptDetails, Word
from antiphon_engine.text.spacing import split_words

# For a model that marks only where words end. It is a little slower than most people speak.
_LETTER_S = 0.09
_SHORTEST_WORD_S = 0.2


class DetailsRecord:
    """Gathers a turn's word times, languages and confidence.

    Times count from the start of the turn.
    """

    def __init__(self) -> None:
        self._pieces: list[Word] = []
        self._scores: list[tuple[float, float, float]] = []
        """Each phrase's avg_logprob, no_speech_prob and length in seconds."""
        self._spoken_ms: Counter[str] = Counter()
        self._gaps: list[Gap] = []
        self._warnings: dict[str, None] = {}
        self._until_s = 0.0

    def add_phrase(self, details: TranscriptDetails, until_s: float) -> None:
        """Take the details of the audio up to there, unless a replay has given them before."""
        length_s, self._until_s = until_s - self._until_s, max(until_s, self._until_s)
        if length_s <= 0:
            return
        self._pieces += details.words
        self._spoken_ms.update(dict.fromkeys(details.languages, round(1000 * length_s)))
        self._gaps += details.gaps
        self._warnings |= dict.fromkeys(details.warnings)
        if details.avg_logprob is not None and details.no_speech_prob is not None:
            self._scores.append((details.avg_logprob, details.no_speech_prob, length_s))

    def add_marked(self, text: str, end_s: float) -> None:
        """Take text of which only the end is known. Its start is judged from its length."""
        pieces = self._pieces
        if pieces and end_s <= pieces[-1].end_s:
            last = pieces.pop()
            text, end_s = last.text + text, last.end_s
        if letters := _count_letters(text):
            earliest_s = pieces[-1].end_s if pieces else 0.0
            start_s = end_s - max(letters * _LETTER_S, _SHORTEST_WORD_S)
            pieces.append(Word(text, max(start_s, earliest_s), max(end_s, earliest_s)))

    def of(self, transcript: str, more_gaps: Iterable[Gap] = ()) -> TranscriptDetails:
        words = tuple(self._words(transcript)) if self._pieces else ()
        languages = tuple(language for language, _ in self._spoken_ms.most_common())
        avg_logprob = no_speech_prob = None
        if self._scores:
            logprobs, odds, lengths_s = zip(*self._scores, strict=True)
            avg_logprob, no_speech_prob = fmean(logprobs, lengths_s), fmean(odds, lengths_s)
        gaps = (*self._gaps, *more_gaps)
        return TranscriptDetails(
            words, languages, avg_logprob, no_speech_prob, gaps, tuple(self._warnings)
        )

    def _words(self, transcript: str) -> Iterator[Word]:
        letters = (letter for piece in self._pieces for letter in _letters(piece))
        end_s = self._pieces[0].start_s
        for text in split_words(transcript):
            own = list(islice(letters, _count_letters(text)))
            start_s, end_s = (own[0].start_s, own[-1].end_s) if own else (end_s, end_s)
            odds = [letter.probability for letter in own if letter.probability is not None]
            yield Word(text, start_s, end_s, fmean(odds) if odds else None)


def _letters(piece: Word) -> Iterator[Word]:
    count, length_s = _count_letters(piece.text), piece.end_s - piece.start_s
    for index in range(count):
        start_s, end_s = (piece.start_s + length_s * n / count for n in (index, index + 1))
        yield Word("", start_s, end_s, piece.probability)


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))
