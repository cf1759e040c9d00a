"""How far what was heard is from what was said."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def _scored_words(text: str) -> list[str]:
    """The words that are compared.

    Case and punctuation aside, any difference counts: "10" is not "ten".
    """
    return re.findall(r"[\w']+", text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def count_errors(said: str, heard: str) -> int:
    """Words changed, lost or added."""
    return Levenshtein.distance(_scored_words(said), _scored_words(heard))


def word_error_rate(said: Sequence[str], heard: Sequence[str]) -> float:
    errors = sum(count_errors(*pair) for pair in zip(said, heard, strict=True))
    return errors / max(1, sum(len(_scored_words(text)) for text in said))
