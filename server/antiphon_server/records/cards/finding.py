"""Decides which of a text's numbers make up a card number."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from antiphon_server.records.cards.numbers import Number, find_numbers

TURN_BREAK = "|"
"""Stands between the turns of one speaker."""
CARD_WORD = re.compile(
    r"(?<![a-z])(?:cards?|visa|mastercard|amex|american express|tarjeta|carte|carta)(?![a-z])"
    r"|karte|kaart|卡",
    re.IGNORECASE,
)
MAX_GAP_WORDS = 8
"""Between two parts of a number, as in "and then the next four are"."""

# Each network's first digits, and the lengths that it issues.
_ISSUED = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})|(?:2[2-7]|5[1-5])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?"
    r"|(?:35|5[0678]|6\d|8[12])\d{14,17}"
)
_LENGTHS = range(13, 20)
# A recogniser drops and changes digits, so where a card is spoken of, the check is not asked for.
_MIN_DIGITS_AFTER_CARD_WORD = 12
_CARD_WORD_REACH_CHARS = 60
_MIN_GROUP_DIGITS = 3
_UNBROKEN = re.compile(r"[\s,.\u2010-\u2015\u3001\uff0c-]*")
_WORD = re.compile(r"[^\W_]+(?:'\w+)?")


@dataclass(slots=True)
class Group:
    """Numbers with nothing but spaces and punctuation between them."""

    numbers: list[Number]

    @property
    def digits(self) -> str:
        return "".join(number.digits for number in self.numbers)

    @property
    def start(self) -> int:
        return self.numbers[0].start

    @property
    def end(self) -> int:
        return self.numbers[-1].end


Run: TypeAlias = list[Group]
"""Groups that are near enough to be one number."""


def digits_of(groups: Iterable[Group]) -> str:
    return "".join(group.digits for group in groups)


def words_between(text: str, start: int, end: int) -> int:
    return len(_WORD.findall(text, start, end))


def find_runs(text: str, *, is_dictated: bool) -> list[Run]:
    """A caller may give one digit at a time. Elsewhere small numbers are counts and prices."""
    groups: list[Group] = []
    for number in find_numbers(text):
        if groups and _UNBROKEN.fullmatch(text, groups[-1].end, number.start):
            groups[-1].numbers.append(number)
        else:
            groups.append(Group([number]))
    runs: list[Run] = []
    for before, group in zip([None, *groups], groups, strict=False):
        if (
            before
            and (is_dictated or min(len(before.digits), len(group.digits)) >= _MIN_GROUP_DIGITS)
            and words_between(text, before.end, group.start) <= MAX_GAP_WORDS
        ):
            runs[-1].append(group)
        else:
            runs.append([group])
    return runs


def find_cards(run: Run, text: str, *, is_expected: bool = False) -> Iterator[Sequence[Group]]:
    """The groups that hold each card number. `is_expected` says that one has been asked for."""
    digits = digits_of(run)
    if len(digits) < _MIN_DIGITS_AFTER_CARD_WORD:
        return
    reach = max(0, run[0].start - _CARD_WORD_REACH_CHARS)
    if is_expected or CARD_WORD.search(text, reach, run[-1].end):
        yield run
        return
    group_edges = [0, *accumulate(len(group.digits) for group in run)]
    anchors = set(group_edges)
    edges = {0, *accumulate(len(number.digits) for group in run for number in group.numbers)}
    found: dict[tuple[int, int], None] = {}
    for start in sorted(edges):
        for end in (start + length for length in _LENGTHS if start + length in edges):
            # A false start may come before the number, or its expiry date after it. To allow both
            # at once would find a card in every long list, except where it stands as one figure.
            is_anchored = start in anchors or end in anchors
            is_one_figure = edges.isdisjoint(range(start + 1, end))
            if (is_anchored or is_one_figure) and is_card_number(digits[start:end]):
                found[bisect_left(group_edges, start + 1) - 1, bisect_left(group_edges, end)] = None
    yield from (run[first:last] for first, last in found)


def is_card_number(digits: str) -> bool:
    """Whether a network issues such numbers, and its Luhn check digit is right."""
    if not _ISSUED.fullmatch(digits):
        return False
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def masked(text: str, hidden: Iterable[Number], offset: int = 0) -> str:
    """A star for each digit. `text` may be a piece of what was searched, starting at `offset`."""
    parts, done = [], 0
    for number in hidden:
        start, end = number.start - offset, number.end - offset
        if end > 0 and start < len(text):
            parts += [text[done:start], "*" * len(number.digits)] if start >= 0 else []
            done = end
    return "".join(parts) + text[done:]
