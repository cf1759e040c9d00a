"""What a listener may write down: web addresses, phone numbers, codes and house numbers."""

import re

from antiphon_engine.text.reading.english.numbers import (
    counts_something,
    digits,
    in_pairs,
    number,
)
from antiphon_engine.text.reading.markup import HOST
from antiphon_engine.text.reading.rewriting import Match, follows, rule

_MARK_NAMES = {".": "dot", "/": "slash", "-": "dash", "_": "underscore", "@": "at", "+": "plus"}
_LINKING = r"(?:\W+(?:is|was|be|will|are|in|with|at|of|as|number|now|reads))*\W*$"
_CODE_CUE = re.compile(
    r"(?i)(?:\b(?:code|pin|otp|passcode|password|id|zip|extension|reference|confirmation|cvv|"
    r"digits|end(?:s|ing) (?:in|with)|ending|"
    r"last (?:four|4)(?: \w+){0,4}|(?<!the )(?<!a )(?<!total )number)\b" + _LINKING + r"|"
    r"\b(?:order|ticket|invoice|account|case|claim|policy|booking|reservation|tracking|serial|"
    r"member|card|sku|box|dial|call|text|press|enter)\W*$)"
)
_STRONG_CODE_CUE = re.compile(r"(?i)(?:number|ending(?: in)?) $")
_PHONE_CUE = re.compile(r"(?i)\b(?:call|dial|phone|text|fax|number|reach)\b[^.]*$")
_ROOM_CUE = re.compile(
    r"(?i)\b(?:room|suite|apartment|unit|flight|route|highway|bus|train|error)(?: \w\w)? $"
)
_STREET = (
    r"(?:[A-Z][\w.]* |[a-z-]+(?:st|nd|rd|th) ){1,3}"
    r"(?:Street|Avenue|Road|Boulevard|Drive|Lane|Way|Court|Place|Parkway|Terrace)\b"
)
_QUANTITY_CUE = re.compile(
    r"(?i)(?:\b(?:about|around|over|nearly|roughly|than|of|equals|from|to|times|by)|[=+]) $"
    r"|\b(?:population|total|answer|result|sum|product|score)\b[a-z ]*$"
)
_GROUP_DIGITS = 3
_MAX_UNGROUPED_DIGITS = 6


def _spelled(code: str) -> str:
    said = []
    for part in re.findall(r"[A-Za-z]+|\d+", code):
        if part.isalpha():
            is_word = len(part) > (4 if part.isupper() else 3)
            said.append(part if is_word else " ".join(part.upper()))
        elif len(code) <= 4 and len(part) == 2 and int(part[0]):
            said.append(number(part))  # "gate B twelve"
        else:
            said.append(_grouped(part))
    # A voice reads "A" as the article, unless a pause follows it.
    return re.sub(r"\bA\b", "A,", " ".join(said))


def _grouped(run: str) -> str:
    """A long run gets pauses, and never leaves one digit by itself."""
    if len(run) <= _MAX_UNGROUPED_DIGITS:
        return digits(run)
    return digits(re.sub(rf"(\d{{{_GROUP_DIGITS}}})(?=\d\d)", r"\1 ", run))


def _web_address(match: Match) -> str:
    parts = re.findall(r"\d+|[^\W\d_]+|.", match[0])
    return " ".join(digits(part) or _MARK_NAMES.get(part, part) for part in parts)


def _phone(match: Match) -> str:
    said = ", ".join(map(_grouped, re.findall(r"\d+", match[0])))
    said = re.sub(r"^((?:one, )?eight) zero zero,", r"\1 hundred,", said)
    return f"plus {said}" if match[0].startswith("+") else said


def _local_phone(match: Match) -> str | None:
    """500-1000 is a range."""
    is_round = match[1].endswith("0") and match[2].endswith("0") and match[2][0] != "0"
    return None if is_round and not follows(match, _PHONE_CUE) else _phone(match)


def _code(match: Match) -> str | None:
    code = match[0]
    if not re.search(r"\d", code) or not re.search(r"[A-Za-z]", code):
        return None
    parts = re.split("[-_]", code)
    if any(re.fullmatch(r"[A-Za-z][a-z]+", part) for part in parts):
        # Words with a number, as in "30-day" or "mid-B12".
        return "-".join(_spelled(p) if re.search(r"\d[A-Za-z]|[A-Za-z]\d", p) else p for p in parts)
    if re.fullmatch(r"[A-Z]+-\d\d?", code):
        return code.replace("-", " ")
    return ", ".join(map(_spelled, parts))


def _whole_number(match: Match) -> str | None:
    run, after = match[0], match.string[match.end() :]
    if len(run) <= 4 and (follows(match, _ROOM_CUE) or re.match(f" {_STREET}", after)):
        return digits(run) if run.startswith("0") else in_pairs(run)
    if run.startswith("0"):
        return _grouped(run)
    if counts_something(match) and not follows(match, _STRONG_CODE_CUE):
        return None
    is_quantity = run.endswith("000") or follows(match, _QUANTITY_CUE)
    return (
        _grouped(run) if (len(run) > 4 and not is_quantity) or follows(match, _CODE_CUE) else None
    )


WEB_ADDRESSES = (
    rule(rf"(?<![\w.+-])(?:[\w.+-]+@)?{HOST}(?<!\b[a-z]\.[a-z])(?:/[\w/-]*\w)?\b", _web_address),
    rule(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)", _web_address),
)
GROUPED_DIGITS = (
    rule(r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){6,14}\b", _phone),
    rule(r"(?<![\w-])(?:1[ .-]?)?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}\b(?!-\w)", _phone),
    rule(r"(?<![\w.,:-])\(?0\d{1,4}\)?(?: \d{2,8}){1,4}\b(?![,.:]\d)", _phone),
    rule(r"(?<![\w-])(?:\d{4}(?: \d{4}){2,6}(?: \d{2,3})?|\d+(?:-\d+){2,})\b(?!-\w)", _phone),
    rule(r"\b1-8\d\d-(?=[A-Z])", lambda match: f"{_phone(match)}, "),
    rule(r"(?<![\w$.,-])(\d{3})-(\d{4})\b(?!-\w)", _local_phone),
    rule(
        r"(?<![\w$.,-])\d{3,}[ -]\d{3,}\b(?![-,.]\w)",
        lambda match: _phone(match) if follows(match, _CODE_CUE) else None,
    ),
    rule(r"(?<![\w-])\d{5}-\d{4}\b(?!-\w)", _phone),
    rule(r"\bv(?=\d+\.\d)", "version "),
    rule(
        r"(?<![\w.])\d+(?:\.\d+){2,}\b",
        lambda match: " point ".join(map(number, match[0].split("."))),
    ),
)
CODES = (
    rule(r"\b401\(?[kK]\b\)?", "four oh one K"),
    rule(r"(?<=[A-Za-z])\d+\.\d+", lambda match: f" {number(match[0])}"),
    rule(r"\.\d+(?=[A-Za-z])", r"\g<0> "),
    rule(r"(?<![\w-])[A-Za-z\d]+(?:[-_][A-Za-z\d]+)*", _code),
    rule(r"(?<![\w.])(?<!\d,)(?:\d{3,}|0\d)\b(?![.,]\d)", _whole_number),
)
