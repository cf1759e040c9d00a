"""What a recogniser knows about its text, beyond the text itself."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    """With its punctuation and the space before it, so that words join into the transcript."""
    start_s: float
    end_s: float
    probability: float | None = None

    def later_by(self, offset_s: float) -> Self:
        return replace(self, start_s=self.start_s + offset_s, end_s=self.end_s + offset_s)


@dataclass(frozen=True, slots=True, order=True)
class Gap:
    """A stretch that sounds like speech, for which the model gave no text."""

    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class TranscriptDetails:
    """What is known of a transcript beside its text.

    A figure that the model does not give is None.
    """

    words: tuple[Word, ...] = ()
    """Empty unless they were asked for and the model can time them."""
    languages: tuple[str, ...] = ()
    """The ISO 639 codes of the text's languages, with the one spoken for longest first."""
    avg_logprob: float | None = None
    no_speech_prob: float | None = None
    gaps: tuple[Gap, ...] = ()
    warnings: tuple[str, ...] = ()
    """Sentences for the client, about hints that could not be used. They quote none of its text."""

    def later_by(self, offset_s: float) -> Self:
        words = tuple(word.later_by(offset_s) for word in self.words)
        gaps = tuple(Gap(gap.start_s + offset_s, gap.end_s + offset_s) for gap in self.gaps)
        return replace(self, words=words, gaps=gaps)


NO_DETAILS = TranscriptDetails()
