"""The ways to say a number in English."""

import re
from functools import lru_cache

import numeralform

NUMBER = r"(?:\d{1,3}(?:,\d{2,3})*,\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_MAX_CARDINAL_DIGITS = 12
_PLURAL = re.compile(r" (?:people|feet|more|(?!(?:w?as|is|has|ships|\w+[vr]es)\b)[a-z]+s)\b")


def counts_something(match: re.Match[str]) -> bool:
    """A number before a plural is a quantity, whatever else it looks like."""
    return bool(_PLURAL.match(match.string, match.end()))


@lru_cache(maxsize=4096)
def _render(value: int, form: str) -> str:
    return numeralform.render(value, locale="en-US", form=form)


def number(written: str) -> str:
    """Says anything that `NUMBER` matches."""
    whole, point, decimals = written.replace(",", "").partition(".")
    if len(whole) > _MAX_CARDINAL_DIGITS:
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


def in_pairs(written: str) -> str:
    """Up to four digits, as for a house or a room: "two fourteen"."""
    if len(written) < 3 or written.endswith("000"):
        return number(written)
    return f"{number(written[:-2])} {'hundred' if written.endswith('00') else pair(written[-2:])}"


def digits(written: str) -> str:
    """One at a time, with a pause between the groups in which they were written."""
    groups = re.findall(r"\d+", written)
    return ", ".join(" ".join(_render(int(d), "cardinal") for d in group) for group in groups)
