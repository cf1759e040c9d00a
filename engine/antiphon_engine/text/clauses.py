"""Splits streamed text into clauses for the voice. The clauses, joined, are the text."""

import re

MAX_CLAUSE_CHARS = 200
# The first clause is what the caller waits for, so it is cut sooner.
_MAX_FIRST_CLAUSE_CHARS = 100
# Shorter clauses do not end at a comma: a voice given scraps loses its intonation.
_MIN_FIRST_CLAUSE_CHARS = 4
_MIN_CLAUSE_CHARS = 40
# A long link is mostly left unsaid, which needs all of it in one clause.
_MAX_LINK_CHARS = 1000
# How far back from a mark an abbreviation or a date can start.
_LOOK_BACK_CHARS = 24

_CLOSERS = "\"')\\]*_\u201d\u2019\u00bb\u300d\u300f\uff09"
_WIDE_STOPS = "\u3002\uff01\uff1f"
_WIDE_COMMAS = "\uff0c\u3001\uff1b\uff1a"
# A mark counts only once the character after it is known: "3." may become "3.5".
_BOUNDARY = re.compile(
    rf"(?P<stop>(?<![.!?])[.!?\u2026\u0964\u061f]+[{_CLOSERS}]*(?=\s)"
    rf"|[{_WIDE_STOPS}][{_WIDE_STOPS}{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])"
    r"|(?=\n))"
    rf"|[,;:\u060c][{_CLOSERS}]*(?=\s)|[{_WIDE_COMMAS}](?=[^{_CLOSERS}])"
    rf"|\u2014(?=[^{_CLOSERS}\d])"
)
_NOT_A_SENTENCE_END = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Sr|Jr|Gen|Capt|Lt|Sgt|Rev|Inc|Ltd|Co|Fig|vs|cf|approx|incl|excl"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|Ft|Apt|Ste|[Ee]xt|sq|fl|bzw|ca|Nr|Sra)"
    r"|\b[A-HJ-Z]|\b[A-Za-z]\.[A-Za-z]|\bPh\.D"  # initials, "e.g", "U.S"
    r"|(?:^\s*|:\s+)\d{1,2})\Z"  # the number of a list item
)
# A mark that ends no clause if what follows fits: "March 4, 2026", "No. 5", "3. Mai", "2 oz. of".
_GOES_ON = (
    (re.compile(r"\b[A-Z][a-z]{2,8}\.? \d\d?(?:st|nd|rd|th)?,\Z"), re.compile(r" (?:\d|\Z)")),
    (
        re.compile(
            r"\b(?:[Nn]o|Mar|Apr|Ju[nl]|Rm|Vol|pp?|[Ee]xp|[Mm]ax|Mon|Tues?|Wed|Thu|Fri)\.\Z"
        ),
        re.compile(r" (?:\d|\Z)"),
    ),
    (re.compile(r"(?i:\b(?:am|vom|zum|de[mnr]|das|die|im)) \d\d?\.\Z"), re.compile(" ")),
    (re.compile(r"\b(?:Mon|Wed|Thu|Sat|Sun)\.?,\Z"), re.compile(r" (?:[A-Z\d]|\Z)")),
    (
        re.compile(
            r"\b(?:ft|in|mi|oz|lbs?|min|hrs?|tb?sp|no|etc|Ave|Rd|Blvd"
            r"|Mon|Tues?|Wed|Thu|Thurs|Fri|Sat|Sun)\.\Z"
        ),
        re.compile(r" (?:[a-z]|\Z)"),
    ),
    (re.compile(r"\d!\Z"), re.compile(r" (?:[a-z=]|\Z)")),
)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_LINK_TO_END = re.compile(r"(?:https?://|www\.|\]\()\S*\Z")
# A space between two words that are not part of a number, an amount or a date.
_PLAIN_GAP = re.compile(r"(?<!\S)[^\s\d]+(?= [^\s\d]+\s)")
# Where an English speaker may draw breath without a comma.
_BEFORE_PHRASE = re.compile(
    r"(?<=[^\W\d_])(?= (?:and|but|or|because|although|while|when|where|which|who|that|if"
    r"|with|without|for|from|in|on|at|by|to|about|after|before|during) [^\W\d_])"
)
_MIN_PHRASE_CHARS = 24
# Once this much is being played, the model and the voice have time for whole clauses.
_HEAD_START_CHARS = 100


class ClauseSplitter:
    """Takes a reply as it is written, and gives each clause as soon as its end is certain."""

    def __init__(self, hurried: bool = False) -> None:
        """`hurried` is for a slow model: the first clauses also end between phrases."""
        self._text = ""
        self._hurried = hurried
        self._released_chars = 0

    def push(self, text: str) -> list[str]:
        clauses = []
        # In slices, so that the work for each clause does not grow with the text behind it.
        for start in range(0, len(text), MAX_CLAUSE_CHARS):
            self._text += text[start : start + MAX_CLAUSE_CHARS]
            while end := min(filter(None, (self._clause_end(), self._phrase_end())), default=0):
                clauses.append(self._text[:end])
                self._text = self._text[end:]
                self._released_chars += end
        return clauses

    def hurry(self) -> None:
        """The model has turned out to be slow. Once a clause is out, no one is waiting."""
        self._hurried = self._hurried or not self._released_chars

    def flush(self) -> list[str]:
        rest, self._text = self._text, ""
        return [rest] if rest else []

    def _phrase_end(self) -> int:
        """Each piece is made while those before it play, so it may be about as long as they."""
        if not self._hurried or self._released_chars >= _HEAD_START_CHARS:
            return 0
        gap = _BEFORE_PHRASE.search(self._text, max(_MIN_PHRASE_CHARS, self._released_chars))
        return gap.start() if gap else 0

    def _clause_end(self) -> int:
        """Where the first whole clause ends, or 0."""
        min_chars = _MIN_CLAUSE_CHARS if self._released_chars else _MIN_FIRST_CLAUSE_CHARS
        max_chars = MAX_CLAUSE_CHARS if self._released_chars else _MAX_FIRST_CLAUSE_CHARS
        text = self._text[: max_chars + 1]
        last_comma = 0
        first_letter = _LETTER_OR_DIGIT.search(text)
        for mark in _BOUNDARY.finditer(text, first_letter.end() if first_letter else len(text)):
            if self._goes_on(mark.end()):
                continue
            if mark["stop"] is None:
                if mark.end() >= min_chars:
                    return mark.end()
                last_comma = mark.end()
            elif mark["stop"] != "." or not _ends_with(_NOT_A_SENTENCE_END, text, mark.start()):
                return mark.end()
        if len(text) <= max_chars:
            return 0
        gaps = [gap.end() for gap in _PLAIN_GAP.finditer(text)] or [max(text.rfind(" "), 0)]
        return last_comma or gaps[-1] or self._end_of_unbroken_text(max_chars)

    def _goes_on(self, at: int) -> bool:
        return any(
            rest.match(self._text, at) and _ends_with(start, self._text, at)
            for start, rest in _GOES_ON
        )

    def _end_of_unbroken_text(self, max_chars: int) -> int:
        if not _LINK_TO_END.search(self._text, 0, max_chars):
            # Text without spaces is cut anywhere but in a number.
            return len(self._text[:max_chars].rstrip("0123456789.,")) or max_chars
        if gap := re.compile(r"\s").search(self._text, max_chars, _MAX_LINK_CHARS):
            return gap.start()
        return _MAX_LINK_CHARS if len(self._text) >= _MAX_LINK_CHARS else 0


def _ends_with(pattern: re.Pattern[str], text: str, end: int) -> bool:
    return bool(pattern.search(text, max(0, end - _LOOK_BACK_CHARS), end))


def is_speakable(text: str) -> bool:
    return any(map(str.isalnum, text))
