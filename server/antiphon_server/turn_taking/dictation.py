"""Judges whether a caller is in the middle of a number, a spelling or an address. English only.

People say these in groups, with pauses, and a recogniser puts a full stop after each group.
"""

import re

_DIGIT = r"\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b"
_TENS = r"\b(?:ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred)\b"
_DIGITS_AT_END = re.compile(rf"(?:(?:{_DIGIT}|{_TENS})[-\s,.()]*)+$")
_MIN_GROUP_DIGITS = 3
_WHOLE_QUANTITY = re.compile(r"([$\u00a3\u20ac][\d,.]+|\d:\d\d|\b(in|since|of) (19|20)\d\d)\W*$")
_NAMES_A_NUMBER = re.compile(r"\b(number|digits|code|postcode|pin|card|account|reference|id)\b")
_GOES_ON = re.compile(
    r"(\b(dot|dash|hyphen|slash|underscore|double|triple)"
    r"|(?<!')\b[a-z][-\s,.]+[a-z](?<![ap]\.m)"
    r"|(?<!')\b[a-z],? (as in|for) \w+"
    r"|\d\w* (\w+ ){1,3}(street|road|avenue|lane|drive|boulevard|way|court|place))\W*$"
)
_BEGINS_DICTATION = re.compile(r"\b((address|e-?mail) is|live at|spelled|spelt)\b")
_ASKS_FOR_DICTATION = re.compile(r"\b(address|e-?mail|spell)\b")
_WHOLE_DOMAIN = re.compile(r"(\.|\bdot )(com|org|net|edu|gov|uk)\W*$")


def is_dictating(text: str, question: str) -> bool:
    """`question` is what the caller was last asked, if anything."""
    text, question = text.lower(), question.lower()
    if _WHOLE_DOMAIN.search(text) or _WHOLE_QUANTITY.search(text):
        return False
    if digits := _DIGITS_AT_END.search(text):
        is_a_group = len(re.findall(_DIGIT, digits.group())) >= _MIN_GROUP_DIGITS
        if is_a_group or _NAMES_A_NUMBER.search(f"{question} {text}"):
            return True
    return bool(
        _GOES_ON.search(text)
        or _BEGINS_DICTATION.search(text)
        or _ASKS_FOR_DICTATION.search(question)
    )
