"""Symbols, pictures, and punctuation that stands for itself.

A voice passes over most of these in silence, so each one that carries meaning is given its name.
"""

import re
import unicodedata

from antiphon_engine.text.reading.markup import PICTURE
from antiphon_engine.text.reading.rewriting import Match, follows, precedes, rule

# Any other symbol has its name from Unicode.
_NAMES = {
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
    "<": "less than",
    ">": "greater than",
    "|": "pipe",
    "`": "backtick",
    "{": "open brace",
    "}": "close brace",
    "\u00d7": "times",
    "\u00f7": "divided by",
    "\u00b1": "plus or minus",
    "\u00b2": "squared",
    "\u00b3": "cubed",
    "\u03c0": "pi",
    "\u221a": "the square root of",
    "\u2248": "approximately equals",
    "\u2032": "prime",
    "\u00a7": "section",
    "\u00b6": "paragraph",
    "\u2030": "per mille",
    "\u00b0": "degrees",
    "\u2116": "number",
    "\u2190": "left arrow",
    "\u2191": "up arrow",
    "\u2192": "arrow",
    "\u2193": "down arrow",
    "\u2194": "two-way arrow",
    "\u25b2": "up arrow",
    "\u25bc": "down arrow",
    "\u21e7": "shift",
    "\u2318": "command",
    "\u2325": "option",
    "\u22ee": "three dots",
    "\u22ef": "three dots",
    "\u2630": "three lines",
    "\u266d": "flat",
    "\u266f": "sharp",
}
_TICKS = "\u2705\u2713\u2714\u2611"
_CROSSES = "\u274c\u274e\u2715\u2716\u2717\u2718\u2612\U0001f6ab"
_LIGHTS = "\U0001f534\U0001f7e0\U0001f7e1\U0001f7e2"
_STARS = "\u2605\u2b50"
_NAMES |= dict.fromkeys(_TICKS, "check mark") | dict.fromkeys(_CROSSES, "cross mark")
# What a mark is called when the mark itself is meant.
_OWN_NAMES = {
    "!": "exclamation mark",
    "?": "question mark",
    ".": "dot",
    ",": "comma",
    ":": "colon",
    ";": "semicolon",
    "-": "dash",
    "'": "apostrophe",
    '"': "quotation mark",
    "(": "open bracket",
    ")": "close bracket",
    "[": "open square bracket",
    "]": "close square bracket",
    "&": "ampersand",
    "@": "at sign",
}
_SIGN = "[!?@#$%^&*+=_]"
_MARKS_IN_CODE = re.compile(r"[*_|\[\];?]|!(?!=)|<(?=[\w/])|(?<=\w)>")
_OPERATOR = r"[-+*/^=\u00d7\u00f7\u2212\u221a\u00b2\u00b3]"
_BEFORE_A_TERM = re.compile(rf"(?:[\d)]|\b[a-z]|{_OPERATOR} ?)$")
_AFTER_A_TERM = re.compile(rf"\(| ?{_OPERATOR}| x ")
_BEFORE_A_BUTTON = re.compile(r"(?i)\b(?:tap|press|click|select)(?: on)?(?: the)? [*\"(]*$")
_AFTER_A_BUTTON = re.compile(r"[\ufe0f*\")]* (?:icon|button|key|menu|symbol|sign|emoji)s?\b")
_BEFORE_A_CELL = re.compile(r"\|[ *]*$")
_BEFORE_A_VALUE = re.compile(r"[:|][ *]*$")
_AFTER_A_VALUE = re.compile(r"[\ufe0f *]*(?:[|,.;\n]|$)")
_MENU = re.compile(
    r"(?i)\b(?:settings|menu|go to|open|tap|click|select|choose|under|navigate)\b"
    r"|[>\u203a] [A-Z][\w &-]*$"
)


def name_of(symbol: str) -> str:
    return _NAMES.get(symbol) or unicodedata.name(symbol, "").lower()


def own_name_of(mark: str) -> str:
    return _OWN_NAMES.get(mark) or name_of(mark)


def _own_names(match: Match) -> str:
    return f" {', '.join(map(own_name_of, match[0]))} "


def _code(match: Match) -> str | None:
    said, count = _MARKS_IN_CODE.subn(_own_names, match[0])
    return said if count else None


def _bracketed_term(match: Match) -> str | None:
    is_term = re.search(_OPERATOR, match[0][2:]) and not re.search("[A-Za-z]{3}", match[0])
    if is_term and (follows(match, _BEFORE_A_TERM) or precedes(match, _AFTER_A_TERM)):
        return re.sub("[()]", _own_names, match[0])
    return None


def _stars(match: Match) -> str | None:
    full, empty = sum(map(match[0].count, _STARS)), match[0].count("\u2606")
    if empty:
        return f" {full} out of {full + empty} stars "
    if follows(match, re.compile(r"\d ?$")):
        return " stars "
    return f" {full} stars " if full > 1 else None


def _picture(match: Match) -> str | None:
    """A picture's name, unless it only decorates the sentence."""
    picture = match[0]
    opening = _BEFORE_A_VALUE if picture in _TICKS + _LIGHTS else _BEFORE_A_CELL
    is_value = follows(match, opening) and precedes(match, _AFTER_A_VALUE)
    if is_value or follows(match, _BEFORE_A_BUTTON) or precedes(match, _AFTER_A_BUTTON):
        return f" {name_of(picture)} "
    # A tick beside a statement adds nothing to it, but a cross may deny it.
    if picture in _CROSSES:
        return f" {name_of(picture)}, "
    is_sign = picture in _NAMES or unicodedata.category(picture) == "Sm"
    return f" {name_of(picture)} " if is_sign and picture not in _TICKS else None


def _symbol(match: Match) -> str | None:
    is_symbol = match[0] in _NAMES or unicodedata.category(match[0]) in ("Sc", "Sm", "So")
    return f" {name_of(match[0])} " if is_symbol else None


def _step(match: Match) -> str | None:
    is_path = follows(match, _MENU) or precedes(match, re.compile(r"[\w &-]+ [>\u203a] "))
    return ", then " if is_path or match[0] != " > " else None


# These come before Markdown and emoji are removed.
MEANT_MARKS = (
    rule(r"(?<![\w`])`[^`\s][^`\n]*`", _code),
    # Alone in brackets or quotes, as in: a hyphen (-).
    rule(r"(?<=\()(?<!\]\()[!-'*-/:-@\[-`{-~](?=\))", _own_names),
    rule(r"(?<=(?<!\S)[\"'`\u201c])[-!?.,:;()&@_|](?=[.,]?[\"'`\u201d](?!\w))", _own_names),
    # With no word before it, a mark ends no sentence.
    rule(r"(?<=[ (])[!?](?![=\[\w])|(?<=\d)!(?= [a-z=])", _own_names),
    # Among other signs, as in: one of @, &, - or _.
    rule(
        rf"(?:(?<= {_SIGN} )|(?<=[ (]{_SIGN}, )|(?<={_SIGN}{_SIGN}))[-&](?![\w-])(?<!\*\*.)",
        _own_names,
    ),
    rule(rf"(?<= )(?:_(?!\w)|-(?=[,.)]| (?:or |and )?{_SIGN}(?:[ ,.)]|$)))", _own_names),
    rule(r"(?<!\S)_{3,}(?=[ ,.?])", "blank"),
    rule(r"~~([^~]+)~~", r"\1, crossed out,"),
    rule(r"(?<=[-*] )\[[xX]\]", "checked,"),
    rule(r"(?<=[-*] )\[ \]|\u2610", "unchecked,"),
    rule(r"\((?:[^()]|\([^()]*\))+\)", _bracketed_term),
    rule(rf"[{_STARS}\u2606][{_STARS}\u2606\ufe0f]*", _stars),
    rule(r"(?<=\S )[\u21d2\u2794\u279c\u27a1\u27f6]", "\u2192"),
    rule(rf"(?![\U0001f1e6-\U0001f1ff]){PICTURE}", _picture),  # A flag has no name of its own.
)
OPERATORS = (
    rule(r"(?<!\w)[~\u2248] ?(?=[$\u00a3\u20ac]?\d)", "about "),
    rule(r"\+/-", "\u00b1"),
    rule(r"<=|\u2264", " at most "),
    rule(r">=|\u2265", " at least "),
    rule(r"!=|\u2260", " is not equal to "),
    rule(r"(?<=[A-Za-z]{2}) [>\u203a\u00bb] (?=\w?[A-Za-z]{2})", _step),
    rule(r"</?([A-Za-z][\w:-]*)>", r" \1 "),
    rule(r"(?<=\d)\^(?=-?\d)", " to the power of "),
    rule(
        r"(?<=[A-Za-z]{4})[\u2070\u2074-\u2079\u00b9\u00b2\u00b3]+",
        lambda match: f" superscript {unicodedata.normalize('NFKC', match[0])}",
    ),
    rule(
        r"(?![\u00b2\u00b3](?![\u2070-\u2079\u00b9\u00b2\u00b3]))"
        r"\u207b?[\u2070\u2074-\u2079\u00b9\u00b2\u00b3]+",
        lambda match: f" to the power of {unicodedata.normalize('NFKC', match[0])}",
    ),
    rule(r"(?<=\d) ?\u00b7 ?(?=\d)", " dot "),
    # A hyphen is a minus in a sum that has a result, and after an unknown or a power.
    rule(r"(?<=[\d%]) [-\u2013] (?=[^A-Za-z=,]+= -?[$\u00a3\u20ac]?\d)", " minus "),
    rule(
        r"(?:(?<=\b[xy])|(?<=[\u00b2\u00b3])) [-\u2013] (?=\d|[a-z]\b)|(?<=UTC|GMT)-(?=\d)",
        " minus ",
    ),
    rule(r" [-\u2013] (?=[^,.:]*=|[b-z]\b(?!['.-]))", " dash "),
    rule(r"(?<=\b[A-Za-z])(?<!-\w)[-\u2013](?=[A-Za-z]\b(?!-))", " dash "),
)
SYMBOLS = (
    # A voice takes these for punctuation, but here they end no sentence and join no words.
    rule(r"(?<=[A-Z])-(?![\w-])", " minus "),
    rule(r"(?<=\w)[!?;](?=\w)", _own_names),
    rule(r"(?<!\S)\.\.?(?=[/A-Za-z])", lambda match: "dot " * len(match[0])),
    rule(r"(?<=[^\W_])\.(?=[a-z]{2})", " dot "),
    rule(r"(?<![^\s(])--?(?=[A-Za-z])", lambda match: "dash " * len(match[0])),
    rule(r"[^A-Za-z\s,.]", _symbol),
)
