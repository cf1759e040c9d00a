"""Ranges, money, units, fractions and plain numbers."""

import math
import re
import unicodedata

from antiphon_engine.text.reading.english.dates import MERIDIEM
from antiphon_engine.text.reading.english.identifiers import CODE_CUE
from antiphon_engine.text.reading.english.numbers import NUMBER, number, ordinal
from antiphon_engine.text.reading.english.units import (
    CURRENCIES,
    CURRENCY,
    SAME_CURRENCY,
    SCALES,
    UNIT,
    UNITS,
    UNITS_NEEDING_A_SPACE,
    named,
)
from antiphon_engine.text.reading.rewriting import Match, follows, precedes, rule

_UNIT_WORDS = "second|minute|hour|day|night|week|month|year|person|user|seat|item|unit|gallon|mile"
_PARTS = {"2": "half|halves", "4": "quarter"}
_SCALE = r"(?: (?:thousand|million|billion|trillion)|bn|[kKmMBT])\b"
_FRACTION = r"(?:1/[2348]|2/3|3/[48]|[57]/8)(?![\d/])"
_MEASURED = "(?:cup|inch|mile|hour|tablet|[a-z]+spoon)"
_COUNT = (
    r"(?i:one|two|three|four|five|six|seven|eight|nine|ten"
    r"|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety)\b"
)
_VULGAR_FRACTION = r"[\u00bc-\u00be\u2150-\u215e]"
_DECIMAL_COMMA = r"\d+(?:[. ]\d{3})*,\d\d(?![.,]?\d)"
_FOOT_MARKS = "'\u2032"
_NTH = "(?:st|nd|rd|th)"
_START = r"(?<![\w.])(?<!\d,)"
_TIME = re.compile(rf"\d\d?(?:[:.]\d\d| ?{MERIDIEM})")
_RESULT = re.compile(r"[\d.]+ ?= ?-?\d")
_COUNTED = re.compile(r"\d+ (?:[a-z]+ )?[a-z]{3,}s\b")
_AMOUNT = re.compile(r"\d ?[^\W\d]{0,12}%?(?:/[A-Za-z]+)*$")
_ARTICLE = re.compile(rf"\b(?:[Aa]n?|{_COUNT},) $")
_WORD = re.compile(" (?!(?:a|an|per|each|and|or|to|for|in|on|of)\\b)[a-z]")


def _is_adjective(match: Match) -> bool:
    """Whether an amount describes the noun after it, as in "a five dollar fee"."""
    return follows(match, _ARTICLE) and precedes(match, _WORD)


def _fraction(match: Match) -> str:
    whole, part, unit = match.groups()
    above, below = re.findall(r"\d+", unicodedata.normalize("NFKC", part))
    said = f"{number(above)} {named(_PARTS.get(below) or ordinal(below), above != '1')}"
    said = f"{number(whole)} and {said}" if whole else said
    return f"{said} {named(UNITS[unit], bool(whole))}" if unit else said


def _money(match: Match) -> str:
    sign = match["code"] or match["sign"]
    major, minor = CURRENCIES[SAME_CURRENCY.get(sign, sign)]
    amount, scale = match["amount"], (match["scale"] or "").strip()
    whole, _, cents = amount.partition(".")
    plural = not _is_adjective(match)
    if scale:
        return f"{number(amount)} {SCALES.get(scale.lower(), scale)} {named(major, plural)}"
    if cents and (len(cents) > 2 or not minor):
        return f"{number(amount)} {named(major, plural)}"
    count = int(cents.ljust(2, "0"))
    large = f"{number(whole or '0')} {named(major, plural and whole != '1')}"
    small = f"{number(str(count))} {named(minor, plural and count != 1)}"
    return f"{large} and {small}" if count else large


def _with_point(match: Match) -> str:
    return re.sub("[. ]", "", match[0]).replace(",", ".")


def _measure(match: Match) -> str | None:
    amount, gap, unit = match.group("amount", "gap", "unit")
    if not gap and unit in UNITS_NEEDING_A_SPACE:
        return None
    plural = not (amount == "1" or gap == "-" or _is_adjective(match))
    return f"{number(amount)} {named(UNITS[unit], plural)}"


def _rate(match: Match) -> str | None:
    name = named(UNITS.get(match[1], match[1]), False)
    # "$20/m" may be for a month.
    return f" per {name}" if follows(match, _AMOUNT) and match[1] != "m" else None


def _dash(match: Match) -> str | None:
    """How a dash between numbers is said.

    A range goes upwards or joins two times. A dash may also be a minus, or part of a name.
    """
    low, dash, high = match.group("low", "dash", "high")
    if re.search(rf":\d\d|{MERIDIEM}", low):
        is_range = precedes(match, _TIME)
    elif precedes(match, _RESULT):
        is_range = False
    elif dash == "-" and follows(match, CODE_CUE):
        is_range = precedes(match, _TIME) or precedes(match, _COUNTED)
    elif " " in dash and not (match["sign"] and follows(match, re.compile(f"{CURRENCY}$"))):
        is_range = False
    else:
        is_range = dash == "\u2013" or _value(low) < _value(high) or precedes(match, _TIME)
    return f"{low} to " if is_range else f"{low} dash "


def _value(written: str) -> float:
    """The value of the number at the start. A code, such as 007, compares with none."""
    found = re.match(r"(?!0\d|\d{5})\d[\d,]*(?:\.\d+)?", written)
    return float(found[0].replace(",", "")) if found else math.nan


def _length(match: Match) -> str | None:
    amount, mark = match.groups()
    opening = "\u201c" if mark == "\u201d" else mark
    if re.search(rf"(?<![\w.,!?]){opening}[^{mark}]*$", match.string[: match.start()]):
        return None  # the end of a quotation
    if follows(match, re.compile(r"\u00b0[ \d.'\u2032]*$")):
        return f"{amount} {'minutes' if mark in _FOOT_MARKS else 'seconds'}"
    name = "foot|feet" if mark in _FOOT_MARKS else "inch|inches"
    return f"{amount} {named(name, amount != '1' and not _is_adjective(match))}"


RANGES = (
    rule(rf"(?<=\u20ac){_DECIMAL_COMMA}|{_START}{_DECIMAL_COMMA}(?= ?\u20ac| EUR)", _with_point),
    rule(rf"{_START}[1-9]\d{{0,2}}(?: \d{{3}})* 000\b", lambda match: match[0].replace(" ", ",")),
    # Without a pause, "20 5 mg tablets" would be twenty-five milligrams.
    rule(rf"(?<=\d) +(?={CURRENCY}?\d|{_COUNT})(?!{_FRACTION})", ", "),
    rule(rf"\b({_COUNT}) (?={CURRENCY}?\d)", r"\1, "),
    # The currency of "$1-2M" is said once, at the end.
    rule(rf"(?<!\w)({CURRENCY})({NUMBER})([-\u2013]| to (?=[\d.]+{_SCALE}))(?=\d)", r"\2\3\1"),
    rule(r"(?<=[\d\"']) x (?=[$\u00a3\u20ac]?\d)", " times "),
    rule(r"\b([1-9]\d*)x(?=\d+(?:x\d+)?(?![\dA-Z]))|(?<=\dx)(\d+)x(?=\d)", r"\1\2 x "),
    rule(
        r"(?<![\w.,/#:])(?<![A-Za-z]-)"
        rf"(?P<low>\d[\d,.:/]*(?: ?(?:{MERIDIEM}|{UNIT})|{_SCALE}|{_NTH}|[\"'])?)"
        rf"(?P<dash> ?[-\u2013] ?)(?=(?P<sign>{CURRENCY})?(?P<high>\d[\d,.]*))",
        _dash,
    ),
    rule(rf"(?<![\w)%*#-])(?<!\d[\"'+])[-\u2013](?={CURRENCY}?\.?\d)|\u2212", "minus "),
    rule(rf"(?<={_VULGAR_FRACTION})[-\u2013](?=\d|{_VULGAR_FRACTION})", " to "),
    rule(rf"(?<=\d)[-\u2013](?={_VULGAR_FRACTION})|(?:(?<=[\d)])|(?<=\d[a-z])) - (?=\d)", " dash "),
)
MEASURES = (
    rule(r"\b(\d+ ?h) ?(\d+)m\b", r"\1 \2 min"),
    rule(r"\bsq\.? ?ft\b", "sqft"),
    rule(r"(?<=\d )fl\.? ?oz\b", "fluid ounces"),
    rule(r"(?<=\u00b0) (?=[CF]\b)", ""),
    rule(rf"(?<=\bper )(?![ms]\b){UNIT}", lambda match: named(UNITS[match[0]], False)),
    rule(rf"/((?:{_UNIT_WORDS})\b|{UNIT})", _rate),
    rule(
        rf"(?:(?<!\w)|(?<=[A-Z])(?=\$))(?P<sign>{CURRENCY}) ?(?P<amount>{NUMBER})"
        rf"(?![.,]?\d)(?P<scale>{_SCALE})?(?: (?P<code>(?=[A-Z]{{3}}){CURRENCY})\b)?",
        _money,
    ),
    rule(
        rf"{_START}(?P<sign>)(?P<amount>{NUMBER})(?P<scale>{_SCALE})? ?"
        rf"(?P<code>{CURRENCY})(?!\w)",
        _money,
    ),
    rule(
        r"(?<![\w\u00b0])(\d)['\u2019\u2032] ?(\d\d?)(?:[\"\u201d\u2033]|'')",
        lambda match: f"{number(match[1])} foot {number(match[2])}",
    ),
    rule(
        rf"({_START}(?:{NUMBER})|{_VULGAR_FRACTION})([\"'\u201d\u2032\u2033])"
        r"(?![A-Za-wyz]{2}|s|\d{3})",
        _length,
    ),
    # By itself, 3/4 may be a date or a score.
    rule(rf"{_START}(?<!/)(\d+) ({_FRACTION})(?: ?({UNIT}))?", _fraction),
    rule(rf"{_START}(?<!/)()({_FRACTION})(?: ?({UNIT})|(?=[ -]?{_MEASURED}))", _fraction),
    rule(rf"(?:{_START}(\d+) ?)?({_VULGAR_FRACTION})(?: ?({UNIT}))?", _fraction),
    rule(
        rf"{_START}(?P<amount>{NUMBER})(?P<gap>[ -]?)(?P<unit>{UNIT})(?!\d)(?:\.(?= [a-z]))?",
        _measure,
    ),
    rule(
        rf"{_START}([1-9]\d{{0,8}}|[1-9]\d{{0,2}},\d{{3}}){_NTH}\b",
        lambda match: ordinal(match[1]),
    ),
)
NUMBERS = (
    rule(r"(?m)^([ \t]*\d\d?)[.)](?= )", r"\1,"),
    rule(r"(?<=\d):(?=\d)", " colon "),
    rule(r"(?<=\d)[-\u2014](?=\d)|(?<=\w)(?: [-\u2013] |\u2013)(?=\d)", " dash "),
    rule(rf"({NUMBER})(,(?=\d))?", lambda match: number(match[1]) + (" comma" if match[2] else "")),
)
