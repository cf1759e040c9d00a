"""Judges whether a caller is in the middle of a number, date, spelling or address. English only.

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
_BEGINS_DICTATION = re.compile(
    r"\b((address|e-?mail) is(?! (not )?(correct|right|fine|wrong)\b)|live at|spelled|spelt)\b"
)
# A question that only mentions an address, such as "Is this address correct?", asks for none.
_ASKS_FOR_DICTATION = re.compile(
    r"\bspell\b|(\b(what|tell|give|provide|(can|could|may) i (have|get|take))|^\W*(and )?your)\b"
    r".*\b(address|e-?mail)\b"
)
_ASKS_FOR_DATE = re.compile(r"\b(date|birthday|born)\b")
_MONTH = r"\b(jan|febr)uary|\b(march|april|may|june|july|august|(septem|octo|novem|decem)ber)"
_DAY = r"\d\d?|(twenty|thirty)?[- ]?\w+(st|nd|rd|th)"
_DATE_WITHOUT_YEAR = re.compile(rf"({_MONTH})( (the )?({_DAY}))?\W*$")
_DATE_WITH_YEAR = re.compile(rf"({_MONTH})\b.*\b(19|20)\d\d\W*$")
_WHOLE_DOMAIN = re.compile(r"(\.|\bdot )(com|org|net|edu|gov|uk)\W*$")


def is_dictating(text: str, question: str) -> bool:
    """Whether the caller seems to be part-way through a number, a spelling or an address.

    `question` is what the caller was last asked, if anything.
    """
    text, question = text.lower(), question.lower()
    if any(whole.search(text) for whole in (_WHOLE_DOMAIN, _WHOLE_QUANTITY, _DATE_WITH_YEAR)):
        return False
    if _ASKS_FOR_DATE.search(question) and _DATE_WITHOUT_YEAR.search(text):
        return True
    if digits := _DIGITS_AT_END.search(text):
        is_a_group = len(re.findall(_DIGIT, digits.group())) >= _MIN_GROUP_DIGITS
        if is_a_group or _NAMES_A_NUMBER.search(f"{question} {text}"):
            return True
    return bool(
        _GOES_ON.search(text)
        or _BEGINS_DICTATION.search(text)
        or _ASKS_FOR_DICTATION.search(question)
    )
