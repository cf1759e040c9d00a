"""Abbreviations, spelled letters and symbols."""

import re
import unicodedata

from antiphon_engine.text.reading.english.numbers import number
from antiphon_engine.text.reading.rewriting import Match, Rule, follows, rule

_ANYWHERE = {
    "e.g.": "for example",
    "i.e.": "that is",
    "etc.": "et cetera",
    "vs.": "versus",
    "vs": "versus",
    "approx.": "approximately",
    "Approx.": "Approximately",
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
_NUMBERED = re.compile(
    r"(?i)\b(?:war|chapter|part|phase|stage|type|class|level|volume|title|section|grade|tier) $"
)
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10}


def _expanding(names: dict[str, str], then: str) -> Rule:
    def say(match: Match) -> str:
        ends_clause = match[0].endswith(".") and not match.string[match.end() :].strip()
        return names[match[0]] + ("." if ends_clause else "")

    return rule(rf"(?<![\w.])(?:{'|'.join(map(re.escape, names))}){then}", say)


def _street(match: Match) -> str | None:
    if not follows(match, _HOUSE_AND_STREET):
        return None
    return _STREETS[match[1]] + ("." if match[2] and match.end() == len(match.string) else "")


def _roman(match: Match) -> str:
    """How a Roman numeral is said.

    eSpeak says "Roman four" for every IV. Only a word such as "stage" makes it a number.
    """
    written = match[0].upper()
    if "L" in written or not follows(match, _NUMBERED):
        return "-".join(written)
    values = [_ROMAN_VALUES[letter] for letter in written]
    signed = (-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))
    return number(str(sum(signed)))


def _spelling(match: Match) -> str:
    return ", ".join(re.findall("[A-Z]", match[0].upper())) + ","


_SYMBOL_NAMES = {
    "&": "and",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "%": "percent",
    "*": "star",
    "#": "hash",
    "/": "slash",
    "\\": "backslash",
    "_": "underscore",
    "^": "caret",
    "~": "tilde",
    "<": "less than",
    ">": "greater than",
    "\u2192": "arrow",
    "\u00d7": "times",
    "\u00f7": "divided by",
    "\u00b1": "plus or minus",
    "\u00b2": "squared",
    "\u00b3": "cubed",
    "\u03c0": "pi",
    "\u221a": "the square root of",
    "\u00a7": "section",
    "\u00b0": "degrees",
}

ABBREVIATIONS = (
    _expanding(_ANYWHERE, r"(?![\w/])"),
    _expanding(_BEFORE_A_NUMBER, r"(?= ?#?\d)"),
    rule(r"(?<=\w )[Nn]o\.(?= ?\d)", "number"),
    rule(rf"\b({'|'.join(_STREETS)})\b(\.?)", _street),
    rule(rf"\b({'|'.join(_BEFORE_A_NAME)})\.?(?= [A-Z])", lambda match: _BEFORE_A_NAME[match[1]]),
    rule(r"\bSt\.(?= [A-Z])", "St"),  # Saint or Street, but a voice would end the sentence
    rule(
        r"(?<![\w&*#])#(?=[A-Z-]*\d)",
        lambda match: "" if follows(match, re.compile("number:? $")) else "number ",
    ),
    rule(r"(?<!\w)[~\u2248] ?(?=[$\u00a3\u20ac]?\d)", "about "),
    rule(r"<=|\u2264", " at most "),
    rule(r">=|\u2265", " at least "),
    rule(r"!=|\u2260", " is not equal to "),
    rule(r"(?<=\d)\^(?=-?\d)", " to the power of "),
    rule(
        r"(?![\u00b2\u00b3](?![\u2070-\u2079\u00b9\u00b2\u00b3]))"
        r"\u207b?[\u2070\u2074-\u2079\u00b9\u00b2\u00b3]+",
        lambda match: f" to the power of {unicodedata.normalize('NFKC', match[0])}",
    ),
    # A path through menus, as in "Settings > General".
    rule(r"(?<=[A-Za-z]{2}) > (?=[A-Z][A-Za-z])", ", "),
    rule(r"</?([A-Za-z][\w:-]*)>", r" \1 "),
)
LETTERS = (
    rule(r"(?<![\w-])[A-Za-z](?:-[A-Za-z]){2,}(?![\w-])|\b[A-Z](?: [A-Z]){2,}\b(?!')", _spelling),
    rule(
        r"(?<![\w'\u2019-])(?=[IVXL]{2}|[ivx]{2})(?i:(?:XL|X{0,3})(?:IX|IV|V?I{0,3}))\b(?<=\w)",
        _roman,
    ),
)
SYMBOLS = (
    # A voice takes these for punctuation, but here they end no sentence and join no words.
    rule(r"(?<=[A-Z])-(?![\w-])", " minus "),
    rule(r"(?<= )!(?=[ ,])", "exclamation mark"),
    rule(r"(?<!\S)\.\.?(?=[/A-Za-z])", lambda match: "dot " * len(match[0])),
    rule(r"(?<!\S)--?(?=[A-Za-z])", lambda match: "dash " * len(match[0])),
    rule(f"[{re.escape(''.join(_SYMBOL_NAMES))}]", lambda match: f" {_SYMBOL_NAMES[match[0]]} "),
    # A capital in mid-sentence is the letter, as in "plan A is", and not the article.
    rule(r"(?<=[a-z] )A(?= +[a-z])", "A,"),
)
