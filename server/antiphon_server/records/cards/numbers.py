"""Reads the digits in a text, whether they are written as figures or as words."""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple


class Number(NamedTuple):
    start: int
    end: int
    digits: str


def _counting(words: str, first: int = 0, step: int = 1) -> dict[str, int]:
    """Spellings of one value are joined by a slash."""
    return {
        word: first + index * step
        for index, spellings in enumerate(words.split())
        for word in spellings.split("/")
    }


_VALUES = {
    **_counting("zero/oh/o/nought one two three four five six seven eight nine"),
    **_counting("ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen", 10),
    **_counting("nineteen twenty", 19),
    **_counting("thirty forty fifty sixty seventy eighty ninety", 30, 10),
    **_counting("null eins zwei/zwo drei vier fünf sechs sieben acht neun"),
    **_counting("cero uno dos tres cuatro cinco seis siete ocho nueve"),
    **_counting("zéro un deux trois quatre cinq six sept huit neuf"),
    **_counting("zero uno due tre quattro cinque sei sette otto nove"),
    **_counting("nul een/één twee drie vier vijf zes zeven acht negen"),
    **_counting("零/\u3007 一/幺 二 三 四 五 六 七 八 九"),
}
# These are also everyday words, so they are digits only beside another number.
_AMBIGUOUS = frozenset({"oh", "o", "null", "un", "due", "sei", "een"})
_REPEATS = {"double": 2, "triple": 3, "treble": 3}
_SCALES = {"hundred": 100, "thousand": 1000}

_LETTERS = "A-Za-zÀ-ÖØ-öø-ÿ"
_TOKEN = re.compile(
    # Dates, times and long fractions fill tools' results, and are never part of a card number.
    # Nor is an international telephone number, which has a plus and at most 15 digits.
    r"(?P<other>(?<![\d-])(?:19|20)\d\d-[01]\d-[0-3]\d(?![\d-])|\b\d\d?(?::\d\d){1,2}\b"
    r"|(?<![\d.])\d{1,3}\.\d{5,}(?![\d.])|(?<!\w)\+\d(?:[ -]?\d){7,14}(?![ -]?\d))"
    rf"|(?P<figures>\d+)|[{_LETTERS}]+|[零\u3007一幺二三四五六七八九]"
)
_LETTER = re.compile(f"[{_LETTERS}]")
_WITHIN_NUMBER = re.compile(r"[\s-]+")
_BESIDE = re.compile(r"[\s,.-]*")
# Shorter figures that touch a letter are part of a name, as in "mp3" or an id.
_MIN_EMBEDDED_DIGITS = 13


def find_numbers(text: str) -> list[Number]:
    """In their order. "Forty-one", "double one" and "four thousand and ten" are one each."""
    numbers: list[Number] = []
    doubtful: set[Number] = set()
    phrase: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text):
        word = token[0].lower()
        is_part = word in _VALUES or word in _REPEATS or word in _SCALES
        if phrase and not _WITHIN_NUMBER.fullmatch(text, phrase[-1].end(), token.start()):
            _read_phrase(phrase, numbers, doubtful)
        if is_part or (phrase and word == "and"):
            phrase.append(token)
            continue
        if phrase:
            _read_phrase(phrase, numbers, doubtful)
        if token.lastgroup == "figures" and _stands_alone(token):
            digits = word if word.isascii() else "".join(str(unicodedata.digit(c)) for c in word)
            numbers.append(Number(*token.span(), digits))
    _read_phrase(phrase, numbers, doubtful)
    return _without_lone(numbers, doubtful, text) if doubtful else numbers


def _stands_alone(figures: re.Match[str]) -> bool:
    text, (start, end) = figures.string, figures.span()
    touches = (start and _LETTER.match(text, start - 1)) or _LETTER.match(text, end)
    return not touches or end - start >= _MIN_EMBEDDED_DIGITS


def _read_phrase(phrase: list[re.Match[str]], numbers: list[Number], doubtful: set[Number]) -> None:
    """Move a string of number words into `numbers`."""
    words = [token[0].lower() for token in phrase]
    index = 0
    while index < len(words):
        digits, count = _read_number(words[index : index + 8])
        if digits:
            numbers.append(Number(phrase[index].start(), phrase[index + count - 1].end(), digits))
            if count == 1 and words[index] in _AMBIGUOUS:
                doubtful.add(numbers[-1])
        index += count
    phrase.clear()


def _read_number(words: list[str]) -> tuple[str, int]:
    """The digits of the first number, and how many words it takes."""
    if words[0] in _REPEATS and len(words) > 1 and words[1] in _VALUES:
        return str(_VALUES[words[1]]) * _REPEATS[words[0]], 2
    value, count = _read_below(10_000, words)
    return (str(value), count) if count else ("", 1)


def _read_below(limit: int, words: list[str]) -> tuple[int, int]:
    value = _VALUES.get(words[0]) if words else None
    if value is None:
        return 0, 0
    count, following = 1, _VALUES.get(words[1], 0) if len(words) > 1 else 0
    if value >= 20 and 0 < following < 10:
        value, count = value + following, 2
    scale = _SCALES.get(words[count], 0) if count < len(words) else 0
    if not 0 < value * scale < limit:
        return value, count
    count += 1
    skipped = words[count : count + 1] == ["and"]
    rest, rest_count = _read_below(scale, words[count + skipped :])
    return value * scale + rest, count + (skipped + rest_count if rest else 0)


def _without_lone(numbers: list[Number], doubtful: set[Number], text: str) -> list[Number]:
    beside = set()
    for before, after in pairwise(numbers):
        if _BESIDE.fullmatch(text, before.end, after.start):
            beside |= {before, after}
    return [number for number in numbers if number not in doubtful or number in beside]
