"""The ways to say numbers and letters in English."""

import re
from functools import lru_cache

import numeralform

NUMBER = (
    r"(?:[1-9]\d{0,2}(?:,\d{3}){1,4}(?!\d)|[1-9]\d?(?:,\d\d){1,3},\d{3}(?!\d)|\d+)"
    r"(?:\.\d+)?|(?<![\w.])\.\d+"
)
_MAX_CARDINAL_DIGITS = 12


@lru_cache(maxsize=4096)
def _render(value: int, form: str) -> str:
    return numeralform.render(value, locale="en-US", form=form)


def number(written: str) -> str:
    """Says anything that `NUMBER` matches."""
    whole, point, decimals = written.replace(",", "").partition(".")
    if len(whole) > _MAX_CARDINAL_DIGITS or whole.startswith("0"):
        said = digits(whole)
    else:
        said = _render(int(whole), "cardinal") if whole else ""
    return f"{said} point {digits(decimals)}".lstrip() if point else said


def ordinal(written: str) -> str:
    return _render(int(written.replace(",", "")), "ordinal")


def year(written: str) -> str:
    return _render(int(written), "year") if len(written) == 4 else pair(written)


def pair(written: str) -> str:
    """Two digits, as in a time or a year: "oh five"."""
    return f"oh {number(written[1])}" if int(written[0]) == 0 else number(written)


def letters(written: str) -> str:
    """Letters, as they are spelled aloud.

    One at a time. A voice reads "A" as the article, unless a pause follows it.
    """
    return " ".join(written.upper()).replace("A", "A,")


def digits(written: str) -> str:
    """Digits said one at a time, with a pause between the groups in which they were written."""
    groups = re.findall(r"\d+", written)
    return ", ".join(" ".join(_render(int(d), "cardinal") for d in group) for group in groups)
