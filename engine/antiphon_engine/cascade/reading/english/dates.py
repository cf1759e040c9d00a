"""Dates, years and times of day."""

import re
from functools import partial

from antiphon_engine.cascade.reading.english.numbers import number, ordinal, pair, year
from antiphon_engine.cascade.reading.rewriting import Match, Rule, follows, rule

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
_DASH = r" ?[-\u2013\u2014] ?"
MERIDIEM = r"(?i:[ap]\.m\b\.?|[ap]m\b)"

_DATE_CUE = re.compile(r"(?i)(?:\b(?:on|by|due|until|before|after|since|date[d:]?)|day,?) $")
_EXPIRY_CUE = re.compile(r"(?i)\b(?:exp(?:\.|ir\w+)|valid)\b[a-z :]{0,15}$")
_YEAR_CUE = re.compile(
    r"(?i)(?:\b(?:in|since|by|until|from|before|after|of|year|circa|around|early|late|between|"
    rf"spring|summer|fall|autumn|winter|Q\d|{_MONTH},?)|\b{_YEAR},?(?: to| and| or)?|"
    r"\ba|\bthe|\byour)[ -]$|mid-$|\($"
)
_NOT_A_YEAR_CUE = re.compile(r"(?i)\b(?:end(?:s|ing)? in|code of|total of) $")
_VERSE_OR_SCORE_CUE = re.compile(r"(?i)\b(?:ratio|odds|scale|score)\b[a-z ]{0,10}$")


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
    is_date = first.startswith("0") or follows(match, _DATE_CUE)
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
        rule(rf"(?<=day to ){_SHORT_WEEKDAY}|\b(?:Tues?|Thu|Thurs?|Fri)\b", _full_name),
        rule(rf"\b{_SHORT_WEEKDAY}\.?(?=[,:]? (?:\d|{_NAME}|(?:and|to|through|at) ))", _full_name),
        rule(rf"\b{_SHORT_MONTH}\.?(?= \d)|(?:(?<=\d )|(?<=\dth )){_SHORT_MONTH}", _full_name),
        rule(rf"\b{_MONTH} to {_SHORT_MONTH}", lambda m: m[0][:-3] + _FULL_NAME.get(m[0][-3:], "")),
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


def _time(match: Match) -> str | None:
    hour, minutes, meridiem = match["hour"], match["minutes"], match["meridiem"]
    if int(hour) > 24 or (not meridiem and follows(match, _VERSE_OR_SCORE_CUE)):
        return None
    said = number(hour)
    if minutes and int(minutes):
        said += f" {pair(minutes)}"
    elif not meridiem:
        said = "midnight" if int(hour) % 24 == 0 else said
        said += " o'clock" if 1 <= int(hour) <= 12 else " hundred" if int(hour) % 24 else ""
    if int(match["seconds"] or 0):
        said += f" and {number(match['seconds'])} seconds"
    if not meridiem:
        return said
    ends_sentence = meridiem.endswith(".") and re.match(
        r"\s*$| [A-Z][a-z]*\b(?<!day)(?<!ern)(?<!Pacific)(?<!Central)", match.string[match.end() :]
    )
    return f"{said} {meridiem[0].upper()}M{'.' if ends_sentence else ''}"


def _decade(match: Match) -> str:
    said = year(match[1])
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _year(match: Match) -> str | None:
    after = match.string[match.end() :]
    if re.match(r" (?:AD|BCE?|CE)\b", after):
        return year(match[0])
    counts_things = re.match(r" (?:people|(?!(?:w?as|is|has)\b)[a-z]+s)\b", after)
    is_year = follows(match, _YEAR_CUE) or re.match(rf" to {_YEAR}", after)
    if not is_year or counts_things or follows(match, _NOT_A_YEAR_CUE):
        return None
    return year(match[0])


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
YEARS = (
    rule(rf"(?<![\w.,#-])(?:{_YEAR}){_ENDS}(?!-\w)|(?<=mid-){_YEAR}\b", _year),
    rule(r"['\u2019]?\b((?:1\d|20)\d0|[2-9]0)['\u2019]?s\b", _decade),
)
