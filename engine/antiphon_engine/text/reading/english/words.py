"""Abbreviations and spelled letters."""

import re

from antiphon_engine.text.reading.english.dates import MONTH_OR_WEEKDAY
from antiphon_engine.text.reading.english.numbers import number
from antiphon_engine.text.reading.rewriting import Match, Rule, follows, precedes, rule

_ANYWHERE = {
    "e.g.": "for example",
    "i.e.": "that is",
    "etc.": "et cetera",
    "vs.": "versus",
    "vs": "versus",
    "approx.": "approximately",
    "Approx.": "Approximately",
    "incl.": "including",
    "excl.": "excluding",
    "w/o": "without",
    "w/": "with",
    "N/A": "not applicable",
    "Dept.": "Department",
    "dept.": "department",
    "appt.": "appointment",
    "Inc.": "Incorporated",
    "Ltd.": "Limited",
    "Corp.": "Corporation",
    "Jr.": "Junior",
    "P.O.": "P-O",
}
_BEFORE_A_NAME = {
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Dr": "Doctor",
    "Prof": "Professor",
    "Mt": "Mount",
    "Capt": "Captain",
    "Lt": "Lieutenant",
    "Sgt": "Sergeant",
}
_BEFORE_A_NUMBER = {
    "ext.": "extension",
    "Ext.": "extension",
    "ext": "extension",
    "Apt.": "Apartment",
    "Apt": "Apartment",
    "Ste.": "Suite",
    "Rm.": "Room",
    "Fig.": "Figure",
    "Vol.": "Volume",
    "p.": "page",
    "pp.": "pages",
    "Hwy": "Highway",
}
_STREETS = {
    "St": "Street",
    "Ave": "Avenue",
    "Rd": "Road",
    "Blvd": "Boulevard",
    "Dr": "Drive",
    "Ln": "Lane",
    "Ct": "Court",
    "Pl": "Place",
    "Pkwy": "Parkway",
}
_HOUSE_AND_STREET = re.compile(r"\b\d+[A-Z]? (?:[NSEW]\.? )?(?:[A-Z][a-z]+ |\d+[a-z]{2} ){1,3}$")
_DATE = re.compile(rf"{MONTH_OR_WEEKDAY} $")
_STREET_NAME = re.compile(r"[\w,] (?:[NSEW]\.? )?(?:[A-Z][a-z]+|\d+[a-z]{2}) $")
_NUMBERED = re.compile(
    r"(?i)\b(?:war|chapter|part|phase|stage|type|class|level|volume|title|section|grade|tier) $"
)
# Words that may be written in capitals. The voice decides on those that are also initials, as US.
_CAPITAL_WORDS = re.compile(
    "AM|AN|AS|AT|BE|BY|DO|GO|HE|ID|IF|IN|IS|IT|ME|MY|NO|OF|OK|ON|OR|SO|TO|UP|US|WE"
    "|ADD|ALL|AND|ANY|ARE|BIG|BUT|BUY|CAN|DAY|DID|DUE|END|FOR|GET|HAS|HER|HIS|HOT|HOW|ITS|KEY|LOW"
    "|MAX|MAY|MIX|NET|NEW|NOT|NOW|OFF|OLD|ONE|OUR|OUT|OWN|PAY|PER|RED|SET|SIX|TAX|TEN|THE|TOO|TOP"
    "|TWO|USE|WAS|WHY|YES|YET|YOU|GIF|LAN|MAC|PIN|RAM|ROM|SIM|VIN|ZIP"
)
_CAPITALS_BEFORE, _CAPITALS_AFTER = re.compile("[A-Z]{2} $"), re.compile(" [A-Z]{2}")
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10}


def _expanding(names: dict[str, str], then: str) -> Rule:
    def say(match: Match) -> str:
        ends_clause = match[0].endswith(".") and not match.string[match.end() :].strip()
        return names[match[0]] + ("." if ends_clause else "")

    return rule(rf"(?<![\w.])(?:{'|'.join(map(re.escape, names))}){then}", say)


def _street(match: Match) -> str | None:
    is_last = not precedes(match, re.compile(" [A-Z]"))
    if not follows(match, _STREET_NAME if is_last else _HOUSE_AND_STREET) or follows(match, _DATE):
        return None
    return _STREETS[match[1]] + ("." if match[2] and match.end() == len(match.string) else "")


def _roman(match: Match) -> str:
    """How a Roman numeral is said.

    eSpeak says "Roman four" for every IV. One that may also be letters is a number only after a
    word such as "stage".
    """
    written = match[0].upper()
    may_be_letters = written in ("IV", "VI", "XI", "XX", "XXX") or match[0].islower()
    if "L" in written or (may_be_letters and not follows(match, _NUMBERED)):
        return "-".join(written)
    values = [_ROMAN_VALUES[letter] for letter in written]
    signed = (-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))
    return number(str(sum(signed)))


def _number_sign(match: Match) -> str | None:
    if follows(match, re.compile(r"(?i)\b(?:dial|press|enter|type|key in)\w* $")):
        return None
    return "" if follows(match, re.compile("number:? $")) else "number "


def _initials(match: Match) -> str | None:
    """Two or three capitals, as letters.

    eSpeak makes a word of some, such as APR, and takes the A in "G-P-A" for the article.
    """
    is_shouted = follows(match, _CAPITALS_BEFORE) or precedes(match, _CAPITALS_AFTER)
    if is_shouted or _CAPITAL_WORDS.fullmatch(match[0]):
        return None
    return ".".join(match[0]) + "." * match.string.startswith(("'", "\u2019"), match.end())


def _spelling(match: Match) -> str:
    return ", ".join(re.findall("[A-Z]", match[0].upper())) + ","


ABBREVIATIONS = (
    _expanding(_ANYWHERE, r"(?![\w/])"),
    _expanding(_BEFORE_A_NUMBER, r"(?= ?#?\d)"),
    rule(r"(?<=\w )(?:N|(?<!\bis )(?<!\bwas )(?<!\bor )(?<!said )n)o\.(?= ?\d)", "number"),
    rule(rf"\b({'|'.join(_STREETS)})\b(\.?)", _street),
    rule(rf"\b({'|'.join(_BEFORE_A_NAME)})\.?(?= [A-Z])", lambda match: _BEFORE_A_NAME[match[1]]),
    rule(r"\bSt\.(?= [A-Z])", "St"),  # Saint or Street, but a voice would end the sentence
    rule(r"(?<![\w&*#])#(?=[A-Z-]*\d+(?![\d*#]))", _number_sign),
)
LETTERS = (
    rule(r"(?<![\w-])[A-Za-z](?:-[A-Za-z]){2,}(?![\w-])|\b[A-Z](?: [A-Z]){2,}\b(?!')", _spelling),
    rule(
        r"(?<![\w'\u2019-])(?=[IVXL]{2}|[ivx]{2})(?i:(?:XL|X{0,3})(?:IX|IV|V?I{0,3}))\b(?<=\w)",
        _roman,
    ),
    rule(r"\b(War|Phase|Stage|Part|Title|Chapter|Level) I\b(?!['\u2019-])", r"\1 one"),
    rule(r"(?<![\w'\u2019])(?=[A-Z]*[AEIOUY])[A-Z]{2,3}(?!\w|['\u2019][A-Z])", _initials),
)
# A voice reads "A" as the article, unless a pause follows it.
LETTER_A = (
    rule(r"(?<=[a-z] )A(?= +[a-z])", "A,"),
    rule(r"(?<![\w'.-])A(?= +(?:and|or|is|to|dash|plus|minus|slash|equals)\b)", "A,"),
    rule(r"(?<![\w'-])a(?= +(?:equals|squared|(?:plus|times|slash|dash) +[b-z])\b)", "A,"),
    rule(r"(?<!\S)\(?[Aa]\)(?= )", "A,"),
)
