"""Abbreviations, Roman numerals and symbols."""

import re

from antiphon_engine.text.reading.english.numbers import number, ordinal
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
    "and/or": "and or",
    "N/A": "not applicable",
    "Dept.": "Department",
    "dept.": "department",
    "appt.": "appointment",
    "Inc.": "Incorporated",
    "Ltd.": "Limited",
    "Corp.": "Corporation",
    "Jr.": "Junior",
    "Sr.": "Senior",
    "P.O.": "P-O",
}
_BEFORE_A_NAME = {
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Dr": "Doctor",
    "Prof": "Professor",
    "St": "Saint",
    "Mt": "Mount",
    "Ft": "Fort",
    "Gen": "General",
    "Capt": "Captain",
    "Lt": "Lieutenant",
    "Sgt": "Sergeant",
    "Rev": "Reverend",
}
_BEFORE_A_NUMBER = {
    "No.": "number",
    "no.": "number",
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
_COMPASS = {"N": "North", "S": "South", "E": "East", "W": "West"}
_STATES = dict(
    entry.split(" ", 1)
    for entry in (  # noqa: SIM905
        "AL Alabama,AK Alaska,AZ Arizona,AR Arkansas,CA California,CO Colorado,CT Connecticut,"
        "DE Delaware,FL Florida,GA Georgia,HI Hawaii,ID Idaho,IL Illinois,IN Indiana,IA Iowa,"
        "KS Kansas,KY Kentucky,LA Louisiana,ME Maine,MD Maryland,MA Massachusetts,MI Michigan,"
        "MN Minnesota,MS Mississippi,MO Missouri,MT Montana,NE Nebraska,NV Nevada,"
        "NH New Hampshire,NJ New Jersey,NM New Mexico,NY New York,NC North Carolina,"
        "ND North Dakota,OH Ohio,OK Oklahoma,OR Oregon,PA Pennsylvania,RI Rhode Island,"
        "SC South Carolina,SD South Dakota,TN Tennessee,TX Texas,UT Utah,VT Vermont,VA Virginia,"
        "WA Washington,WV West Virginia,WI Wisconsin,WY Wyoming"
    ).split(",")
)
_STREET_NAME = re.compile(r"(?:\d\w* (?:[A-Z][\w.]* ){0,3}|[a-z,] (?:[A-Z][a-z]+ )+)$")
_HOUSE_NUMBER = re.compile(r"\d\w* (?:[A-Z][\w.]* ){0,3}$")
_TOWN = re.compile(r"\b[A-Z][a-z]+, $")
_NUMBERED = re.compile(
    r"\b(?:War|Bowl|Apollo|Vatican|Rocky|(?i:chapter|part|phase|stage|type|class|level|volume|act|"
    r"title|section|article|episode|grade|tier|book|schedule)) $"
)
_MONARCH = re.compile(
    r"\b(?:Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Mary|Louis|Philip|Paul|"
    r"Napoleon|Peter|Nicholas|Alexander|Catherine|Frederick|Leo|Pius|Benedict|Ramesses|"
    r"(?:King|Queen|Pope|Emperor|Tsar) [A-Z][a-z]+) $"
)
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}


def _expanding(names: dict[str, str], then: str) -> Rule:
    def say(match: Match) -> str:
        ends_clause = match[0].endswith(".") and not match.string[match.end() :].strip()
        return names[match[0]] + ("." if ends_clause else "")

    return rule(rf"(?<![\w.])(?:{'|'.join(map(re.escape, names))}){then}", say)


def _street(match: Match) -> str | None:
    """Before a name, "St." and "Dr." are titles, unless a house number has gone before."""
    precedes_name = re.match(r" [A-Z]", match.string[match.end() :])
    is_title = match[1] in _BEFORE_A_NAME and precedes_name
    if not follows(match, _HOUSE_NUMBER if is_title else _STREET_NAME):
        return None
    if is_title and not re.search(r"[A-Z]\w* $|\d(?:st|nd|rd|th) $", match.string[: match.start()]):
        return None
    if is_title and re.search(r"[AP]M $", match.string[: match.start()]):
        return None
    ends_sentence = match[2] and (precedes_name or match.end() == len(match.string))
    return _STREETS[match[1]] + ("." if ends_sentence else "")


def _roman(match: Match) -> str | None:
    values = [_ROMAN_VALUES[letter] for letter in match[0]]
    value = sum(-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))
    # "I" is nearly always the pronoun: "the part I ordered", "tell Mary I called".
    is_pronoun = match[0] == "I" and re.match(
        r"['\u2019]| (?!(?:of|in|and|to|is)\b)\w", match.string[match.end() :]
    )
    if follows(match, _NUMBERED) and (not is_pronoun or follows(match, re.compile("War $"))):
        return number(str(value))
    if follows(match, _MONARCH) and not is_pronoun:
        return f"the {ordinal(str(value))}"
    is_suffix = match[0] in ("II", "III") and follows(match, re.compile(r"\b[A-Z][a-z]+ $"))
    return number(str(value)) if is_suffix else None


ABBREVIATIONS = (
    _expanding(_ANYWHERE, r"(?![\w/])"),
    rule(r"(?<=[a-z] )no\.(?= (?:is|was)\b)", "number"),
    rule(
        r"(?:(?<=[Ww]inds )|(?<=[Ww]ind )|(?<=I-\d\d ))[NSEW]{1,2}\b",
        lambda match: "".join(_COMPASS[letter].lower() for letter in match[0]),
    ),
    _expanding(_BEFORE_A_NUMBER, r"(?= ?#?\d)"),
    rule(r"(?<=\d )([NSEW])\.?(?= (?:[A-Z][a-z]|\d+[a-z]{2})\w* [A-Z])", lambda m: _COMPASS[m[1]]),
    rule(rf"\b({'|'.join(_STREETS)})\b(\.?)", _street),
    rule(rf"\b({'|'.join(_BEFORE_A_NAME)})\.?(?= [A-Z])", lambda match: _BEFORE_A_NAME[match[1]]),
    rule(
        r"\b[A-Z]{2}(?= \d{5}\b)|\b(?!OK|ID|MD|PA|LA|HI|ME|IN|OR|MS)[A-Z]{2}(?=[.,]|$)",
        lambda match: _STATES.get(match[0]) if follows(match, _TOWN) else None,
    ),
    rule(
        r"(?<![\w&])#(?=[A-Z-]*\d)",
        lambda m: "" if follows(m, re.compile("number:? $")) else "number ",
    ),
    rule(r"(?<=\d) x(?=\d{2,5}\b)", " extension "),
    rule(r"[~\u2248] ?(?=\W?\d)", "about "),
    rule(r"(?:<=|\u2264) ?", " at most "),
    rule(r"(?:>=|\u2265) ?", " at least "),
    rule(r"< ?(?=\W?\d)", " less than "),
    rule(r"> ?(?=\W?\d)", " more than "),
)
ROMAN_NUMERALS = (
    rule(r"\b(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})\b(?!-|(?<![IVXL]))", _roman),
)
SYMBOLS = (
    rule(r"(?<=\b[A-G])#", " sharp"),
    rule(r"\*", " star "),
    rule(r"(?<=[Pp]ress )#|(?<=the )#(?= key)", "pound"),
    rule(r"(?<= )>(?= )", ","),
    rule(r"(?<=[A-Za-z])/(?=[A-Za-z]{2})|[_<>~#]", " "),
    *(
        rule(re.escape(symbol), f" {name} ")
        for symbol, name in {
            "&": "and",
            "+": "plus",
            "=": "equals",
            "@": "at",
            "%": "percent",
            "\u00d7": "times",
            "\u00f7": "divided by",
            "\u00b1": "plus or minus",
            "\u00b2": "squared",
            "\u00b3": "cubed",
            "^": "to the power of",
            "\u03c0": "pi",
            "\u221a": "the square root of",
            "\u00a7": "section",
            "\u00b0": "degrees",
        }.items()
    ),
)
