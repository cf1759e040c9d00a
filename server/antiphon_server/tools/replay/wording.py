"""What a text is expected to say, with no regard to case or punctuation."""

import re
import unicodedata
from dataclasses import dataclass

from antiphon_engine.text.spacing import UNSPACED

# Scripts written without spaces are compared character by character.
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_APOSTROPHES = str.maketrans("", "", "'\u2019")


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold().translate(_APOSTROPHES)
    spaced = "".join(" " if unicodedata.category(c)[0] in "PZC" else c for c in plain)
    return _WORD.findall(spaced)


@dataclass(frozen=True, slots=True)
class Wording:
    text: str | None = None
    contains: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    min_words: int | None = None
    max_words: int | None = None

    def unmet_by(self, actual: str) -> str | None:
        """The first thing expected that the text does not give."""
        words = words_of(actual)
        if self.text is not None and words != words_of(self.text):
            return repr(self.text)
        for phrase in self.contains:
            if not _holds(words, phrase):
                return f"text with {phrase!r}"
        for phrase in self.lacks:
            if _holds(words, phrase):
                return f"text without {phrase!r}"
        if self.min_words is not None and len(words) < self.min_words:
            return f"at least {self.min_words} words"
        if self.max_words is not None and len(words) > self.max_words:
            return f"at most {self.max_words} words"
        return None


def _holds(words: list[str], phrase: str) -> bool:
    return f" {' '.join(words_of(phrase))} " in f" {' '.join(words)} "
