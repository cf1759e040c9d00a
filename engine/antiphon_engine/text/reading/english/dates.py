"""Dates, years and times of day."""

import re
from functools import partial

from antiphon_engine.text.reading.english.numbers import (
    counts_something,
    number,
    ordinal,
    pair,
    year,
)
from antiphon_engine.text.reading.rewriting import Match, Rule, follows, rule

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_FULL_NAME = {name[:3]: name for name in (*_MONTHS, *_WEEKDAYS)}
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_SHORT_MONTH = r"(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b"
_SHORT_WEEKDAY = r"(?:Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)\b"
_NAME = rf"(?:{_MONTH}|{'|'.join(_WEEKDAYS)}|{_SHORT_MONTH}|{_SHORT_WEEKDAY})"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_NTH = r"(?:st|nd|rd|th)?"
_YEAR = r"(?:1[0-9]|20)\d\d"
_ENDS = r"(?![\w%]|[.,:/]\d)"
_FIRST_LIKELY_YEAR = 1900
_DASH = r" ?[-\u2013\u2014] ?"
MERIDIEM = r"(?i:[ap]\.m\b\.?|[ap]m\b)"

_DATE_CUE = re.compile(rf"(?:\b(?i:on|due|date[d:]?)|day,?|\b{_SHORT_WEEKDAY}[.,]*) $")
_DEADLINE_CUE = re.compile(r"(?i)\b(?:by|until|before|after|since|through|as of) $")
_EXPIRY_CUE = re.compile(r"(?i)\b(?:exp(?:\.|ir\w+)|valid)\b[a-z :]{0,15}$")
_SURE_YEAR_CUE = re.compile(rf"\b(?:(?i:in|since|year|circa)|{_MONTH},?) $")
_YEAR_CUE = re.compile(
    rf"(?i)(?:\b(?:by|until|from|before|after|around|early|late|between)"
    rf"|\b{_YEAR},?(?: to| and)?) $"
)
# After "p.m.", a weekday or a time zone goes on with the same sentence.
_NEW_SENTENCE = re.compile(r"\s*$| (?!\w+day|Eastern|Central|Mountain|Pacific)[A-Z][a-z]*\b")
_RATIO_CUE = re.compile(r"(?i)\b(?:ratio|odds|scale|score)\b[a-z ]{0,10}$")


def _full_name(match: Match) -> str:
    return _FULL_NAME[match[0][:3]]


def _date(month: int, day: int, written_year: str | None, month_first: bool) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    name, nth = _MONTHS[month - 1], ordinal(str(day))
    said = f"{name} {nth}" if month_first else f"the {nth} of {name}"
    return f"{said}, {year(written_year)}" if written_year else said


def _iso_date(month_first: bool, match: Match) -> str | None:
    said = _date(int(match[2]), int(match[3]), match[1], month_first)
    return f"{said} at " if said and match[0].endswith("T") else said


def _numeric_date(month_first: bool, match: Match) -> str | None:
    first, second = int(match["first"]), int(match["second"])
    month, day = (first, second) if month_first and "." not in match[0] else (second, first)
    written_year = match["year"]
    return _date(month, day, written_year, month_first) or _date(
        day, month, written_year, month_first
    )


def _date_without_year(month_first: bool, match: Match) -> str | None:
    """Without a cue, 3/4 is a fraction."""
    first, second = match["first"], match["second"]
    if 1 <= int(first) <= 12 and (len(second) == 4 or follows(match, _EXPIRY_CUE)):
        return f"{_MONTHS[int(first) - 1]} {year(second)}"
    is_date = (
        first.startswith("0")
        or follows(match, _DATE_CUE)
        or (follows(match, _DEADLINE_CUE) and int(second) > 4)
        or (int(first) <= 12 < int(second) and second not in ("16", "20"))
    )
    return _numeric_date(month_first, match) if is_date and match[0] != "24/7" else None


def _days(match: Match) -> str:
    return " to ".join(ordinal(day) for day in match.group("day", "last") if day)


def _month_then_day(match: Match) -> str:
    return f"{match['month']} {_days(match)}" + (f", {year(y)}" if (y := match["year"]) else "")


def _day_then_month(match: Match) -> str:
    return f"{match['the'] or 'the '}{_days(match)} of {match['month']}"


def date_rules(month_first: bool) -> tuple[Rule, ...]:
    days = rf"(?P<day>{_DAY}){_NTH}(?:(?:[-\u2013]| to )(?P<last>{_DAY}){_NTH})?"
    return (
        rule(rf"(?<![\w-])({_YEAR})[-/](\d\d)[-/](\d\d)(?:T|\b)", partial(_iso_date, month_first)),
        rule(
            r"(?<![\w/.])(?<!\w-)(?P<first>\d\d?)(?P<mark>[/.-])(?P<second>\d\d?)(?P=mark)"
            rf"(?P<year>{_YEAR}|(?<=/)\d\d){_ENDS}",
            partial(_numeric_date, month_first),
        ),
        rule(
            rf"(?<![\w/])(?P<first>\d\d?)/(?P<second>{_YEAR}|\d\d?)(?P<year>){_ENDS}",
            partial(_date_without_year, month_first),
        ),
        # "Sun", "Mar" and "Jan" are also words and names, so they need a date around them.
        rule(rf"\b{_NAME}\.?{_DASH}(?={_NAME})", lambda match: f"{_full_name(match)} to "),
        rule(r"\bM[-\u2013]F\b", "Monday to Friday"),
        rule(
            rf"(?:(?<=day to )|(?<=losed )|(?<=day and )){_SHORT_WEEKDAY}"
            r"|\b(?:Tues?|Thu|Thurs?|Fri)\b",
            _full_name,
        ),
        rule(rf"\b{_SHORT_WEEKDAY}\.?(?=[,:]? (?:\d|{_NAME}|(?:and|to|through|at) ))", _full_name),
        rule(rf"\b{_SHORT_MONTH}\.?(?= \d)|(?:(?<=\d )|(?<=\dth )){_SHORT_MONTH}", _full_name),
        rule(
            rf"\b({_MONTH}|{_SHORT_MONTH}) to ({_SHORT_MONTH})",
            lambda match: " to ".join(_FULL_NAME[name[:3]] for name in match.groups()),
        ),
        rule(rf"(?<=\d)[-\u2013](?={_MONTH})|(?<=\d) [-\u2013] (?={_MONTH} \d)", " to "),
        rule(
            rf"\b(?P<month>{_MONTH}) {days}(?:,? (?P<year>{_YEAR}))?{_ENDS}(?! ?{MERIDIEM})",
            _month_then_day,
        ),
        rule(
            rf"(?P<the>\b[Tt]he )?(?<![\w.,:$]){days} (?:of )?(?P<month>{_MONTH})\b",
            _day_then_month,
        ),
    )


def _on_the_hour(hour: int) -> str:
    if hour in (0, 24):
        return "midnight"
    return f"{number(str(hour))} " + ("o'clock" if hour <= 12 else "hundred")


def _time(match: Match) -> str | None:
    hour, minutes, meridiem = match["hour"], match["minutes"], match["meridiem"]
    if int(hour) > 24 or (not meridiem and follows(match, _RATIO_CUE)):
        return None
    if int(match["seconds"] or 0) and not meridiem:
        counts = {"hour": int(hour), "minute": int(minutes), "second": int(match["seconds"])}
        return " ".join(f"{n} {unit}{'s' * (n > 1)}" for unit, n in counts.items() if n)
    said = number(hour)
    if minutes and int(minutes):
        said += f" {pair(minutes)}"
    elif not meridiem:
        said = _on_the_hour(int(hour))
    if int(match["seconds"] or 0):
        said += f" and {number(match['seconds'])} seconds"
    if not meridiem:
        return said
    ends_sentence = meridiem.endswith(".") and _NEW_SENTENCE.match(match.string, match.end())
    return f"{said} {meridiem[0].upper()}M{'.' if ends_sentence else ''}"


def _decade(match: Match) -> str:
    said = year(match[1])
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _year(match: Match) -> str | None:
    after = match.string[match.end() :]
    if follows(match, _SURE_YEAR_CUE) or re.match(rf" (?:(?:AD|BCE?|CE)\b|to {_YEAR})", after):
        return year(match[0])
    is_likely = int(match[0]) >= _FIRST_LIKELY_YEAR or follows(match, _YEAR_CUE)
    return year(match[0]) if is_likely and not counts_something(match) else None


_SECONDS = r"(?::(?P<seconds>[0-5]\d))?"
TIMES = (
    rule(
        rf"(?<![\w:.$])(?P<hour>\d\d?)(?:[:.](?P<minutes>[0-5]\d){_SECONDS})? ?"
        rf"(?P<meridiem>{MERIDIEM})",
        _time,
    ),
    rule(
        rf"(?<![\w:.])(?P<hour>\d\d?):(?P<minutes>[0-5]\d){_SECONDS}(?P<meridiem>)(?!:?\d)"
        r"(?:(?<=00) o'clock)?",
        _time,
    ),
)
YEARS = (rule(rf"(?<![\w.,]){_YEAR}{_ENDS}(?!-\w)", _year),)
DECADES = (rule(r"['\u2019]?\b((?:1\d|20)\d0|[2-9]0)['\u2019]?s\b", _decade),)
