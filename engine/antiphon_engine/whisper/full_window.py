"""The text that a shortened window gets wrong: it doubles lone words and miscounts digits."""

import re
from collections.abc import Sequence

_MIN_REPEATED_TOKENS = 4
# Whisper writes most numbers in figures. Where it spells them, a miscount shows as a repeat.
_NUMBER_OR_REPEAT = re.compile(
    r"""\d | [\u3007零一二三四五六七八九十百千]{2}
    | \b( zero | (?<!no\ )one(?!\ of) | two | three | four | five | six | seven | eight | nine | ten
        | eleven | twelve | (thir|four|fif|six|seven|eigh|nine)teen | hundred | thousand
        | (twen|thir|for|fif|six|seven|eigh|nine)ty | [mb]illion )\b
    | \b(?P<word>\w+)\W+(?P=word)\b""",
    re.IGNORECASE | re.VERBOSE,
)


def has_number_or_repeat(text: str) -> bool:
    return _NUMBER_OR_REPEAT.search(text) is not None


def without_repeated_tail(tokens: Sequence[int]) -> Sequence[int]:
    """Cut a loop at the end back to its first round. The last round may be unfinished."""
    kept = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= max(period, _MIN_REPEATED_TOKENS):
            kept = min(kept, start)
    return tokens[:kept]
