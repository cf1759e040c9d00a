"""Dates, years and times of day."""

import re

from antiphon_engine.text.reading.english.numbers import number, ordinal, pair, year
from antiphon_engine.text.reading.rewriting import Match, follows, precedes, rule

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_FULL_NAME = {name[:3]: name for name in (*_MONTHS, *_WEEKDAYS)}
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_SHORT_MONTH = r"(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b"
_SHORT_WEEKDAY = r"(?:Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)\b"
MONTH_OR_WEEKDAY = rf"(?:{_MONTH}|{'|'.join(_WEEKDAYS)}|{_SHORT_MONTH}|{_SHORT_WEEKDAY})"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_NTH = r"(?:st|nd|rd|th)?"
_DAYS = rf"(?P<day>{_DAY}){_NTH}(?:[-\u2013](?P<last>{_DAY}){_NTH})?"
_YEAR = r"(?:1[0-9]|20)\d\d"
_ENDS = r"(?![\w%]|[.,:/]\d)"
MERIDIEM = r"(?i:[ap]\.m\b\.?|[ap]m\b)"

_YEAR_CUE = re.compile(rf"\b(?:(?i:in|since|year)|{_MONTH},?) $")
_WEEKDAY_CUE = re.compile(
    rf"\b(?:on|next|this|every|until|{MONTH_OR_WEEKDAY}(?:,|,? and|,? or| &|/)) ?$"
)
_RATIO = "ratio|scale|odds|dilution|diluted?"
_DURATION = "pace|timer|remaining(?! \\w)"
_DECADE_CUE = re.compile(
    r"(?i)\b(?:in (?:the|his|her|your|their|my)|low|mid|high|upper|early|late)[ -]$"
)
# After "p.m.", a weekday or a time zone goes on with the same sentence.
_NEW_SENTENCE = re.compile(r"\s*$| (?!\w+day|Eastern|Central|Mountain|Pacific)[A-Z][a-z]*\b")


def _full_names(match: Match) -> str:
    return " to ".join(_FULL_NAME[name[:3]] for name in re.findall("[A-Z][a-z]+", match[0]))


def _date(month: int, day: int, written_year: str) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    return f"{_MONTHS[month - 1]} {ordinal(str(day))}, {year(written_year)}"


def _numeric_date(match: Match) -> str | None:
    """A date in figures, as words.

    03/04/2026 is in March or in April, by who wrote it, so that is left to be said literally.
    """
    first, second = int(match[1]), int(match[3])
    readings = {_date(first, second, match[4]), _date(second, first, match[4])} - {None}
    return readings.pop() if len(readings) == 1 else None


def _days(match: Match) -> str:
    return " to ".join(ordinal(day) for day in match.group("day", "last") if day)


def _month_then_day(match: Match) -> str:
    return f"{match['month']} {_days(match)}" + (f", {year(y)}" if (y := match["year"]) else "")


def _is_beside(match: Match, words: str) -> bool:
    before, after = rf"(?i)\b(?:{words})(?: \w{{2,3}})? $", rf" (?:{words})\b"
    return follows(match, re.compile(before)) or precedes(match, re.compile(after))


def _time(match: Match) -> str | None:
    hour, minutes, meridiem = int(match["hour"]), match["minutes"], match["meridiem"]
    # A duration is said as a time is, but never with "o'clock".
    cue = f"{_RATIO}|{_DURATION}" if minutes == "00" else _RATIO
    if hour > 24 or (not meridiem and _is_beside(match, cue)):
        return None
    said = number(str(hour))
    if minutes and int(minutes):
        said += f" {pair(minutes)}"
    elif not meridiem:
        said += " o'clock" if 1 <= hour <= 12 else " hundred"
    if not meridiem:
        return said
    ends_sentence = meridiem.endswith(".") and precedes(match, _NEW_SENTENCE)
    return f"{said} {meridiem[0].upper()}M{'.' if ends_sentence else ''}"


def _decade(match: Match) -> str:
    said = year(match[1] or match[2])
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


DATES = (
    rule(
        rf"(?<![\w-])({_YEAR})-(\d\d)-(\d\d)(?![\d-])",
        lambda match: _date(int(match[2]), int(match[3]), match[1]),
    ),
    rule(rf"(?<![\w/.-])(\d\d?)([/-])(\d\d?)\2({_YEAR}){_ENDS}", _numeric_date),
    # "Sun", "Thu", "Mar", "Jan" and "Dec" are also words and names, so they need a date nearby.
    rule(
        rf"\b{MONTH_OR_WEEKDAY}\.?(?: ?[-\u2013\u2014] ?| to ){MONTH_OR_WEEKDAY}\b(?!-)",
        _full_names,
    ),
    rule(
        r"\b(?:Tues?|Thurs?|Fri|Feb|Apr|Aug|Sept?|Oct|Nov)\b(?:\.(?= [a-z\d]))?",
        _full_names,
    ),
    rule(
        rf"\b{_SHORT_WEEKDAY}(?:\.(?= [a-z]))?",
        lambda match: _full_names(match) if follows(match, _WEEKDAY_CUE) else None,
    ),
    rule(
        rf"\b{_SHORT_WEEKDAY}\.?(?=:|(?:,? |/)(?:\d|(?:and |or |& )?{MONTH_OR_WEEKDAY}))",
        _full_names,
    ),
    rule(rf"\b{_SHORT_MONTH}\.?(?= \d)|(?:(?<=\d )|(?<=\dth )){_SHORT_MONTH}", _full_names),
    rule(rf"(?<=\d) ?[-\u2013] ?(?={_MONTH} \d)", " to "),
    rule(rf"(\d {_MONTH}|\b[Nn]oon|\b[Mm]idnight) ?[-\u2013] ?(?=\d)", r"\1 to "),
    rule(rf"(\d|{MERIDIEM}) ?[-\u2013] ?(?=noon|midnight)", r"\1 to "),
    rule(
        rf"(?<!\d )\b(?P<month>{_MONTH}) {_DAYS}(?:, (?P<year>{_YEAR}))?{_ENDS}(?! ?{MERIDIEM})",
        _month_then_day,
    ),
)
TIMES = (
    rule(
        rf"(?<![\w.$])(?<!\d:)(?P<hour>\d\d?)(?:[:.](?P<minutes>[0-5]\d))? ?"
        rf"(?P<meridiem>{MERIDIEM})",
        _time,
    ),
    rule(
        r"(?<![\w.])(?<!\d:)(?P<hour>\d\d?):(?P<minutes>[0-5]\d)(?P<meridiem>)(?![:.,]?\d)"
        r"(?:(?<=00) o'clock)?",
        _time,
    ),
)
YEARS = (
    rule(
        rf"(?<![\w.,]){_YEAR}{_ENDS}",
        lambda match: year(match[0]) if follows(match, _YEAR_CUE) else None,
    ),
)
# A bare "30s" may be seconds.
DECADES = (
    rule(r"(?:\b((?:1[5-9]|20)\d0)|['\u2019]([2-9]0))['\u2019]?s\b", _decade),
    rule(r"\b()([2-9]0)s\b", lambda match: _decade(match) if follows(match, _DECADE_CUE) else None),
)
