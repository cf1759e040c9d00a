"""How far what was heard is from what was said."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def words_of(text: str) -> list[str]:
    """Case and punctuation aside, any difference counts: "10" is not "ten"."""
    return re.findall(r"[\w']+", text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def count_errors(said: str, heard: str) -> int:
    """Words changed, lost or added."""
    return Levenshtein.distance(words_of(said), words_of(heard))


def word_error_rate(said: Sequence[str], heard: Sequence[str]) -> float:
    errors = sum(count_errors(*pair) for pair in zip(said, heard, strict=True))
    return errors / max(1, sum(len(words_of(text)) for text in said))
