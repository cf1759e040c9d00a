"""What a listener may write down: web addresses, phone numbers and codes."""

import re

from antiphon_engine.text.reading.english.numbers import digits, letters, number
from antiphon_engine.text.reading.english.symbols import own_name_of
from antiphon_engine.text.reading.english.units import UNIT
from antiphon_engine.text.reading.markup import HOST
from antiphon_engine.text.reading.rewriting import Match, follows, rule

# A word or a mask after which a number names something, and any other numbers of the same list.
CODE_CUE = re.compile(
    r"(?i)(?:\*{3}|\b(?:(?:code|pin|otp|passcode|password|id|zip|extension|reference|confirmation|cvv"
    r"|digits|last four|end(?:s|ing) (?:in|with)|ending|(?<!the )(?<!a )(?<!total )number)"
    r"(?: (?:is|was|are))?"
    r"|order|ticket|invoice|account|case|claim|policy|booking|reservation|tracking|serial|member"
    r"|card|sku|box|room|suite|flight|error|dial|call|text(?: \w+ to)?|press|enter))"
    r"[ :#*\"(]*(?:\d+,? (?:or |and )?)*$"
)
_PASSWORD_CUE = re.compile(r"(?i)\bpassword(?: is| to|:)[ :*`\"\u201c]*$")
_GROUP_DIGITS = 3
_MAX_UNGROUPED_DIGITS = 6
_GAP = "[ .\u2013-]"


def _spelled(code: str) -> str:
    """A code, as words.

    Letters and digits one by one, but "gate B twelve", "two hundred fifty K" and whole words.
    """
    has_one_number = re.fullmatch(r"[A-Za-z]{1,2}[1-9]\d|[1-9]\d{0,3}[A-Za-z]", code)
    said = []
    for part in re.findall(r"[A-Za-z]+|\d+", code):
        if part.isalpha():
            is_word = len(part) > 3 and re.fullmatch(r"[A-Za-z][a-z]+", part)
            said.append(part if is_word else letters(part))
        else:
            said.append(number(part) if has_one_number else _grouped(part))
    return " ".join(said)


def _grouped(run: str) -> str:
    """Digits in the groups in which they are said.

    A long run gets pauses, and never leaves one digit by itself.
    """
    if len(run) <= _MAX_UNGROUPED_DIGITS:
        return digits(run)
    return digits(re.sub(rf"(\d{{{_GROUP_DIGITS}}})(?=\d\d)", r"\1 ", run))


def _web_address(match: Match) -> str:
    parts = re.findall(r"\d+|[^\W\d_]+|.", match[0])
    names = {"a": letters("a"), **{mark: own_name_of(mark) for mark in "./-_:?#"}}
    return " ".join(digits(part) or names.get(part, part) for part in parts)


def _password(match: Match) -> str | None:
    """Every character of a password, with its case."""
    text = match[0]
    if not (follows(match, _PASSWORD_CUE) and re.search(r"\d", text)) or text.isdigit():
        return None
    if not re.search("[a-z]", text) and "!" not in text:
        return None  # a code like any other
    return ", ".join(
        "capital " * c.isupper() + letters(c) if c.isalpha() else digits(c) or own_name_of(c)
        for c in text
    )


def _phone(match: Match) -> str:
    said = ", ".join(map(_grouped, re.findall(r"\d+", match[0])))
    said = re.sub(r"^((?:one, )?eight) zero zero(?=,|$)", r"\1 hundred", said)
    return f"plus {said}" if match[0].startswith("+") else said


def _phone_after_cue(match: Match) -> str | None:
    return _phone(match) if follows(match, CODE_CUE) else None


def _code(match: Match) -> str | None:
    code = match[0]
    if not re.search(r"\d", code) or not re.search(r"[A-Za-z]", code):
        return None
    parts = code.split("-")
    if any(re.fullmatch(r"[A-Za-z][a-z]+", part) for part in parts):
        # Words with a number, as in "30-day" or "mid-B12".
        return "-".join(_spelled(p) if re.search(r"\d[A-Za-z]|[A-Za-z]\d", p) else p for p in parts)
    if re.fullmatch(r"[A-Z]{4,}-\d\d?", code):
        return code.replace("-", " ")
    if re.fullmatch(r"[A-Z]-[1-9]\d", code):
        return f"{letters(parts[0])} dash {number(parts[1])}"
    return " dash ".join(map(_spelled, parts))


def _whole_number(match: Match) -> str | None:
    run = match[0]
    is_long = len(run) > _MAX_UNGROUPED_DIGITS and not run.endswith("000")
    return _grouped(run) if run[0] == "0" or is_long or follows(match, CODE_CUE) else None


PASSWORDS = (
    rule(r"(?<![^\s*`\"\u201c])(?!\d+[-+])[A-Za-z\d][!#-~]{3,}(?<![.,;:*`)])(?<!\*\*.)", _password),
)
WEB_ADDRESSES = (
    rule(
        rf"(?<![\w.+-])(?:[\w.+-]+@)?(?:{HOST}\b|localhost|(?:\d{{1,3}}\.){{3}}\d{{1,3}}(?!\.?\d))"
        r"(?::\d+)?(?:[/?][\w/?#=&%.+-]*\w)?",
        _web_address,
    ),
)
GROUPED_DIGITS = (
    rule(r"(?<=\*\*)-(?=[*\d])", " "),
    rule(r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){6,14}\b", _phone),
    rule(
        rf"(?<![\w-])(?:1{_GAP}?)?(?:\(\d{{3}}\) ?|\d{{3}}{_GAP})\d{{3}}{_GAP}\d{{4}}\b(?!-\w)",
        _phone,
    ),
    rule(rf"(?<![\w.,$-])1-8(\d)\1\b(?![,.-]\d| {UNIT})", _phone),
    rule(r"(?<![\w.,$-])\d{4}(?: \d{4}){2,6}(?: \d{2,3})?\b(?![-.,]\w)", _phone),
    rule(r"(?<![\w.,:/-])(?<!\d )\(?0\d{1,4}\)?(?: \d{2,8}){1,4}\b(?![,.:/]\d)", _phone),
    rule(r"(?<![\w.,$-])(?:\d+(?:-\d+){2,}|\d{5}-\d{4})\b(?![-.,]\w)", _phone),
    # 555-2671 is no range, but 500-1000 may be.
    rule(rf"(?<![\w$.,-])(?!\d\d[05]-[1-9]\d\d0)\d{{3}}-\d{{4}}\b(?![-.,]\w| {UNIT})", _phone),
    rule(r"(?<![\w$.,-])\d{3,}[ -]\d{2,}\b(?![-,.:]\w)", _phone_after_cue),
    rule(r"(?<=, )([A-Z]{2}) (\d{5})\b", lambda match: f"{letters(match[1])} {digits(match[2])}"),
    rule(
        r"(?<![\d.])\d+(?:\.\d+){2,}",
        lambda match: " point ".join(map(number, match[0].split("."))),
    ),
)
CODES = (
    rule(r"\b(\d{3})\(([a-z])\)", lambda match: f"{digits(match[1])} {letters(match[2])}"),
    rule(r"(?<![\d.,])\d+\.\d+(?=[A-Za-z])|(?<=[A-Za-z])\d+\.\d+", lambda match: number(match[0])),
    rule(r"(?<![^\W_])(?<!\d[.,])[A-Za-z\d]+(?:-[A-Za-z\d]+)*", _code),
    rule(r"(?<![\w.])(?<!\d,)\d{3,}\b(?![.,]\d)", _whole_number),
)
