"""Ranges, money, units, fractions and plain numbers."""

import math
import re

from antiphon_engine.text.reading.english.dates import MERIDIEM
from antiphon_engine.text.reading.english.numbers import NUMBER, number, ordinal
from antiphon_engine.text.reading.rewriting import Match, follows, precedes, rule

# In these tables a name takes "s" in the plural, unless "|" gives both of its forms.
_CURRENCIES = {
    "$": ("dollar", "cent"),
    "US$": ("US dollar", "cent"),
    "C$": ("Canadian dollar", "cent"),
    "A$": ("Australian dollar", "cent"),
    "R$": ("real|reais", "centavo"),
    "\u20ac": ("euro", "cent"),
    "\u00a3": ("pound", "penny|pence"),
    "\u00a5": ("yen|yen", ""),
    "\u20b9": ("rupee", "paisa|paise"),
    "\u20a9": ("won|won", ""),
    "CHF": ("Swiss franc", "centime"),
    "CNY": ("yuan|yuan", ""),
    "MXN": ("Mexican peso", "centavo"),
}
_SAME_CURRENCY = {
    "USD": "US$",
    "CAD": "C$",
    "CA$": "C$",
    "AUD": "A$",
    "AU$": "A$",
    "EUR": "\u20ac",
    "GBP": "\u00a3",
    "JPY": "\u00a5",
    "INR": "\u20b9",
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_UNITS = {
    spelling: name
    for spellings, name in {
        "%": "percent|percent",
        "\u00a2": "cent",
        "\u00b0 \u00ba": "degree",
        "\u00b0C \u00baC \u2103": "degree Celsius|degrees Celsius",
        "\u00b0F \u00baF \u2109": "degree Fahrenheit|degrees Fahrenheit",
        "mm": "millimeter",
        "cm": "centimeter",
        "m": "meter",
        "km": "kilometer",
        "nm": "nanometer",
        "ft": "foot|feet",
        "yd yds": "yard",
        "mi": "mile",
        "m\u00b2 sqm": "square meter",
        "m\u00b3": "cubic meter",
        "km\u00b2": "square kilometer",
        "ft\u00b2 sqft": "square foot|square feet",
        "mcg \u00b5g \u03bcg": "microgram",
        "mg": "milligram",
        "g": "gram",
        "kg": "kilogram",
        "oz": "ounce",
        "lb lbs": "pound",
        "ml mL": "milliliter",
        "dL": "deciliter",
        "gal": "gallon",
        "tsp": "teaspoon",
        "tbsp Tbsp": "tablespoon",
        "ms": "millisecond",
        "s sec secs": "second",
        "min mins": "minute",
        "h hr hrs": "hour",
        "wk wks": "week",
        "mo mos": "month",
        "yr yrs": "year",
        "mph": "mile per hour|miles per hour",
        "kph": "kilometer per hour|kilometers per hour",
        "mpg": "mile per gallon|miles per gallon",
        "bpm": "beat per minute|beats per minute",
        "kB KB": "kilobyte",
        "MB": "megabyte",
        "GB": "gigabyte",
        "TB": "terabyte",
        "kbps Kbps": "kilobit per second|kilobits per second",
        "Mbps": "megabit per second|megabits per second",
        "Gbps": "gigabit per second|gigabits per second",
        "Hz": "hertz|hertz",
        "kHz": "kilohertz|kilohertz",
        "MHz": "megahertz|megahertz",
        "GHz": "gigahertz|gigahertz",
        "kW": "kilowatt",
        "MW": "megawatt",
        "kWh": "kilowatt hour",
        "mAh": "milliamp hour",
        "hp": "horsepower|horsepower",
        "dB": "decibel",
        "cal": "calorie",
        "kcal": "kilocalorie",
        "mmHg": "millimeter of mercury|millimeters of mercury",
        "MP": "megapixel",
    }.items()
    for spelling in spellings.split()
}
# Joined to a number, these may be millions or a decade.
_UNITS_NEEDING_A_SPACE = ("m", "s")
_UNIT_WORDS = "second|minute|hour|day|night|week|month|year|person|user|seat|item|unit|gallon|mile"
_FRACTIONS = {
    "1/2": "one half",
    "1/3": "one third",
    "2/3": "two thirds",
    "1/4": "one quarter",
    "3/4": "three quarters",
    "1/8": "one eighth",
}
_VULGAR_FRACTIONS = dict(zip("\u00bd\u2153\u2154\u00bc\u00be\u215b", _FRACTIONS, strict=True))


def _any_of(*spellings: str) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})"


_CURRENCY = _any_of(*_CURRENCIES, *_SAME_CURRENCY)
_UNIT = _any_of(*_UNITS) + r"(?![^\W\d]|['\u2019&])"
_SCALE = r"(?: (?:thousand|million|billion|trillion)|bn|[kKmMBT])\b"
_FRACTION = _any_of(*_FRACTIONS)
_NTH = "(?:st|nd|rd|th)"
_START = r"(?<![\w.])(?<!\d,)"
_TIME = re.compile(rf"\d\d?(?:[:.]\d\d| ?{MERIDIEM})")
_AMOUNT = re.compile(r"\d ?[^\W\d]{0,12}%?(?:/[A-Za-z]+)*$")
_ARTICLE = re.compile(r"\b[Aa]n? $")
_WORD = re.compile(" (?!(?:a|an|per|each|and|or|to|for|in|on|of)\\b)[a-z]")


def _named(name: str, plural: bool) -> str:
    one, _, many = name.partition("|")
    return (many or f"{one}s") if plural else one


def _is_adjective(match: Match) -> bool:
    """Whether an amount describes the noun after it, as in "a five dollar fee"."""
    return follows(match, _ARTICLE) and precedes(match, _WORD)


def _fraction(whole: str | None, part: str) -> str:
    return f"{number(whole)} and {_FRACTIONS[part]}" if whole else _FRACTIONS[part]


def _money(match: Match) -> str:
    sign = match["code"] or match["sign"]
    major, minor = _CURRENCIES[_SAME_CURRENCY.get(sign, sign)]
    amount, scale = match["amount"], (match["scale"] or "").strip()
    low = f"{number(match['low'])} to " if match["low"] else ""
    whole, _, cents = amount.partition(".")
    plural = not _is_adjective(match)
    if scale:
        return f"{low}{number(amount)} {_SCALES.get(scale.lower(), scale)} {_named(major, plural)}"
    if cents and (len(cents) > 2 or not minor):
        return f"{low}{number(amount)} {_named(major, plural)}"
    count = int(cents.ljust(2, "0"))
    large = f"{number(whole or '0')} {_named(major, plural and whole != '1')}"
    small = f"{number(str(count))} {_named(minor, plural and count != 1)}"
    return low + (f"{large} and {small}" if count else large)


def _measure(match: Match) -> str | None:
    amount, gap, unit = match.group("amount", "gap", "unit")
    if not gap and unit in _UNITS_NEEDING_A_SPACE:
        return None
    plural = not (amount == "1" or gap == "-" or _is_adjective(match))
    return f"{number(amount)} {_named(_UNITS[unit], plural)}"


def _fraction_of_unit(match: Match) -> str:
    whole, part, unit = match.groups()
    name = _named(_UNITS[unit], bool(whole)) if unit in _UNITS else unit
    return f"{_fraction(whole, part)} {name}"


def _rate(match: Match) -> str | None:
    name = _named(_UNITS.get(match[1], match[1]), False)
    return f" per {name}" if follows(match, _AMOUNT) else None


def _dash(match: Match) -> str | None:
    """How a dash between numbers is said.

    A range goes upwards or joins two times. A dash may also be a minus, or part of a name.
    """
    low, dash, high = match.group("low", "dash", "high")
    if re.search(rf":\d\d|{MERIDIEM}", low):
        is_range = precedes(match, _TIME)
    elif " " in dash and not (match["sign"] and follows(match, re.compile(f"{_CURRENCY}$"))):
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
    if re.search(rf"(?<![\w.,!?]){mark}[^{mark}]*$", match.string[: match.start()]):
        return None  # the end of a quotation
    name = "foot|feet" if mark in "'\u2032" else "inch|inches"
    return f"{amount} {_named(name, amount != '1' and not _is_adjective(match))}"


RANGES = (
    # Without a pause, "20 5 mg tablets" would be twenty-five milligrams.
    rule(rf"(?<=\d) +(?={_CURRENCY}?\d)(?!{_FRACTION}\b)", ", "),
    rule(
        r"(?<![\w.,/#:])(?<![A-Za-z]-)"
        rf"(?P<low>\d[\d,.:/]*(?: ?(?:{MERIDIEM}|{_UNIT})|{_SCALE}|{_NTH})?)"
        rf"(?P<dash> ?[-\u2013] ?)(?=(?P<sign>{_CURRENCY})?(?P<high>\d[\d,.]*))",
        _dash,
    ),
    rule(rf"(?<![\w)%*#-])[-\u2013](?={_CURRENCY}?\.?\d)|\u2212", "minus "),
)
MEASURES = (
    rule(r"\b(\d+ ?h) ?(\d+)m\b", r"\1 \2 min"),
    rule(r"\bsq\.? ?ft\b", "sqft"),
    rule(r"(?<=\d )fl\.? ?oz\b", "fluid ounces"),
    rule(r"(?<=\u00b0) (?=[CF]\b)", ""),
    rule(rf"/((?:{_UNIT_WORDS})\b|{_UNIT})", _rate),
    rule(
        rf"(?<!\w)(?P<sign>{_CURRENCY}) ?(?:(?P<low>{NUMBER}) to (?=\d))?(?P<amount>{NUMBER})"
        rf"(?![.,]?\d)(?P<scale>{_SCALE})?(?: (?P<code>(?=[A-Z]{{3}}){_CURRENCY})\b)?",
        _money,
    ),
    rule(
        rf"{_START}(?P<low>)(?P<sign>)(?P<amount>{NUMBER})(?P<scale>{_SCALE})? ?"
        rf"(?P<code>{_CURRENCY})(?!\w)",
        _money,
    ),
    rule(
        r"\b(\d)['\u2019\u2032] ?(\d\d?)(?:[\"\u201d\u2033]|'')",
        lambda match: f"{number(match[1])} foot {number(match[2])}",
    ),
    rule(rf"{_START}({NUMBER})([\"'\u2032\u2033])(?![A-Za-wyz])", _length),
    # By itself, 3/4 may be a date or a score.
    rule(
        rf"{_START}(?<!/)(?:(\d+) )?({_FRACTION}) ?"
        rf"({_UNIT}|(?:cup|inch|mile|hour|tablet|[a-z]+spoon)[a-z]*)",
        _fraction_of_unit,
    ),
    rule(
        rf"(?:{_START}(\d+) ?)?({_any_of(*_VULGAR_FRACTIONS)})(?: ?({_UNIT}))?",
        lambda match: (
            _fraction(match[1], _VULGAR_FRACTIONS[match[2]])
            + (f" {_named(_UNITS[match[3]], bool(match[1]))}" if match[3] else "")
        ),
    ),
    rule(
        rf"{_START}(?P<amount>{NUMBER})(?P<gap>[ -]?)(?P<unit>{_UNIT})(?!\d)(?:\.(?= [a-z]))?",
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
    rule(r"(?<=\d)[-\u2013](?=\d)|(?<=\w) [-\u2013] (?=\d)", " dash "),
    rule(rf"({NUMBER})(,(?=\d))?", lambda match: number(match[1]) + (" comma" if match[2] else "")),
)
