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


@dataclass(frozen=True, slots=True)
class TranscriptDetails:
    """A figure that the model does not give is None."""

    words: tuple[Word, ...] = ()
    """Empty unless they were asked for and the model can time them."""
    language: str | None = None
    """The ISO 639 code of the language that the text is in."""
    avg_logprob: float | None = None
    no_speech_prob: float | None = None

    def later_by(self, offset_s: float) -> Self:
        return replace(self, words=tuple(word.later_by(offset_s) for word in self.words))


NO_DETAILS = TranscriptDetails()
