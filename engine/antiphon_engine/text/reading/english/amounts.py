"""Ranges, money, units, fractions and plain numbers."""

import re

from antiphon_engine.text.reading.english.dates import MERIDIEM
from antiphon_engine.text.reading.english.numbers import NUMBER, number, ordinal
from antiphon_engine.text.reading.rewriting import Match, follows, rule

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
        "L": "liter",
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
        "V": "volt",
        "W": "watt",
        "kW": "kilowatt",
        "MW": "megawatt",
        "kWh": "kilowatt hour",
        "mAh": "milliamp hour",
        "hp": "horsepower|horsepower",
        "dB": "decibel",
        "cal kcal": "calorie",
        "mmHg": "millimeter of mercury|millimeters of mercury",
        "MP": "megapixel",
    }.items()
    for spelling in spellings.split()
}
_PER = "second|minute|hour|day|night|week|month|year|person|user|seat|item|unit|gallon|mile|share"
_FRACTION_PARTS = {"2": "half|halves", "4": "quarter"}
_VULGAR_FRACTIONS = dict(
    zip("\u00bd\u2153\u2154\u00bc\u00be\u215b", "1/2 1/3 2/3 1/4 3/4 1/8".split(), strict=True)  # noqa: SIM905
)


def _any_of(*spellings: str) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})"


_CURRENCY = _any_of(*_CURRENCIES, *_SAME_CURRENCY)
_UNIT = _any_of(*_UNITS) + r"(?![^\W\d]|['\u2019&])"
_SCALE = r"(?: (?:thousand|million|billion|trillion)|bn|[kKmMBT])\b"
_FRACTION = r"(?:\d+ )?\d\d?/\d\d?(?![\d/])"
_START = r"(?<![\w.,/])"
_ARTICLE = re.compile(r"\b[Aa]n? (?:(?:extra|additional|flat|[a-z]+-[a-z]+) )?$")
_PLACE = re.compile(r"(?i)\b(?:seat|gate|apartment|unit|room|suite|row|flat|size|model)s? $")
_AGE_OR_DECADE = re.compile(
    r"(?i)(?:\b(?:the|my|your|his|her|their|mid|low|high|early|late)[ -]|['\u2019])$"
)


def _named(name: str, plural: bool) -> str:
    one, _, many = name.partition("|")
    return (many or f"{one}s") if plural else one


def _is_adjective(match: Match) -> bool:
    """As in "a five dollar fee"."""
    return follows(match, _ARTICLE) and bool(re.match(" [a-z]", match.string[match.end() :]))


def _fraction(written: str) -> str:
    whole, _, part = written.rpartition(" ")
    above, below = part.split("/")
    if int(above) + int(below) == 100:
        return f"{whole} {number(above)}-{number(below)}".lstrip()  # a split
    if int(above) >= int(below) or int(below) not in (2, 3, 4, 5, 6, 8, 16, 32):
        return f"{number(whole) if whole else ''} {number(above)} out of {number(below)}".lstrip()
    name = _named(_FRACTION_PARTS.get(below) or ordinal(below), int(above) != 1)
    if not whole:
        return f"{number(above)} {name}"
    return f"{number(whole)} and {'a' if above == '1' and below != '8' else number(above)} {name}"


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
    return low + (large if not count else f"{large} and {small}" if whole.strip("0") else small)


def _measure(match: Match) -> str | None:
    amount, unit = match["amount"], match["unit"]
    if follows(match, _PLACE) and unit.isupper():
        return None
    if unit == "s" and (len(amount) == 4 or follows(match, _AGE_OR_DECADE)):
        return None
    is_one = amount == "1" or bool(re.fullmatch(r"1/\d+", amount))
    plural = not (is_one or match["gap"] == "-" or _is_adjective(match))
    said = _fraction(amount) if "/" in amount else number(amount)
    if unit.isupper() and re.match(r"-\d", match.string[match.end() :]):
        return None  # a code, such as 5W-30
    runs_on = match.string[match.end() : match.end() + 1].isdigit()
    if runs_on and unit not in ("h", "hr", "ft", "lb"):
        return None
    return f"{said} {_named(_UNITS[unit], plural)}{' ' if runs_on else ''}"


def _range(match: Match) -> str | None:
    low, high = match["low"], match["high"]
    is_sum = re.match(r"[\d.,]+(?: ?[=+]|\?| is | equals )", match.string[match.end() :])
    if is_sum and (" " in match["dash"] or "=" in is_sum[0]):
        return f"{low} minus "
    is_code = re.fullmatch(r"0\d+|\d{5,}", high) and not high.endswith("00")
    if is_code or (match["dash"] == "-" and re.fullmatch(r"\d+[A-JLN-Z]", low)):
        return None
    return f"{low} to "


def _height(match: Match) -> str:
    return f"{number(match[1])} foot {number(match[2])}"


def _inches(match: Match) -> str | None:
    if match[0].endswith('"') and match.string.count('"', 0, match.start()) % 2:
        return None  # the end of a quotation
    return f"{match[1]} {'inch' if match[1] == '1' or _is_adjective(match) else 'inches'}"


RANGES = (
    rule(r"(?<=\d)(?= ?[\u00bc-\u00be\u2153\u2154\u215b]) ?(.)", r" \1"),
    rule(_any_of(*_VULGAR_FRACTIONS), lambda match: _VULGAR_FRACTIONS[match[0]]),
    rule(
        rf"(?<![\w.,/#:])(?<![A-Za-z]-)(?P<low>\d[\d,.:/]*(?: ?(?:{MERIDIEM}|{_UNIT})|{_SCALE})?)"
        rf"(?P<dash> ?[-\u2013] ?|\u2014)(?={_CURRENCY}?(?P<high>\d+))",
        _range,
    ),
    rule(rf"(?<![\w)%])[-\u2212\u2013](?={_CURRENCY}?\.?\d)|\u2212", "minus "),
)
MEASURES = (
    rule(r"\b(\d+ ?h) ?(\d+)m\b", r"\1 \2 min"),
    rule(r"(?<![\d/])\b(1\d\d)/(\d\d)\b(?!/)", r"\1 over \2"),
    rule(rf"(?<=\d)( ?{_UNIT}) [x\u00d7] (?=\d)", r"\1 by "),
    rule(r"\bsq\.? ?ft\b", "sqft"),
    rule(r"(?<=\d )fl\.? ?oz\b", "fluid ounces"),
    rule(r"(?<=\u00b0) (?=[CF]\b)", ""),
    rule(
        rf"(?<!\w)(?P<sign>{_CURRENCY}) ?(?:(?P<low>{NUMBER}) to (?=\d))?(?P<amount>{NUMBER})"
        rf"(?P<scale>{_SCALE})?(?: (?P<code>(?=[A-Z]{{3}}){_CURRENCY})\b)?",
        _money,
    ),
    rule(
        rf"{_START}(?P<low>)(?P<sign>)(?P<amount>{NUMBER})(?P<scale>{_SCALE})? ?"
        rf"(?P<code>{_CURRENCY})(?!\w)",
        _money,
    ),
    rule(r"\b(\d)['\u2019\u2032] ?(\d\d?)(?:[\"\u201d\u2033]|'')?", _height),
    rule(
        rf"{_START}({NUMBER})(?:[\"\u2033]| ?in\.(?= [a-z])"
        r"| in(?= (?:tall|long|wide|deep|thick)\b)|in\b)",
        _inches,
    ),
    rule(
        r"(?<=\d) ?[x\u00d7] ?(?=\d[\d.]*(?: ?=|\?| is | equals ))"
        r"|(?<=\d) ?\* ?(?=\d)| \u00d7 (?!\d+ ?[a-z])",
        " times ",
    ),
    rule(r"(?<![A-Za-z]\d)(?<=\d)(?<!\b0) ?[x\u00d7] ?(?=\d)", " by "),
    rule(
        rf"{_START}(?P<amount>{_FRACTION}|{NUMBER})(?P<gap>[ -]?)(?P<unit>{_UNIT})"
        r"(?:\.(?= [a-z]))?",
        _measure,
    ),
    rule(
        rf"(?<=[a-z\d])(?: ?/ ?(?P<word>{_PER})\b|(?<=[a-z]{{3}})/(?P<unit>{_UNIT}))",
        lambda match: f" per {match['word'] or _named(_UNITS[match['unit']], False)}",
    ),
    rule(rf"{_START}({NUMBER})[x\u00d7](?!\w)", lambda match: f"{number(match[1])} times"),
    rule(
        rf"{_START}(?!401k|[48]K)({NUMBER})([kKM]|bn|(?<=\.\d)B)\b",
        lambda match: f"{number(match[1])} {_SCALES[match[2].lower()]}",
    ),
    rule(
        rf"{_START}(\d{{1,9}}|\d{{1,3}},\d{{3}})(?:st|nd|rd|th)\b", lambda match: ordinal(match[1])
    ),
    rule(r"\b24/7\b", "twenty-four seven"),
    rule(rf"{_START}{_FRACTION}", lambda match: _fraction(match[0])),
    rule(r"(?<=\d)/(?=(?:5|10|100)\b)", " out of "),
    rule(r"(?<=\d):(?=\d)", " to "),
)
NUMBERS = (
    rule(r"(?m)^(\s*\d\d?)[.)](?= )", r"\1,"),
    rule(NUMBER, lambda match: number(match[0])),
)
