"""Where words divide, also in scripts that put no spaces between them."""

import re

# Thai and Lao, Burmese, Khmer, CJK punctuation and kana, Han, full-width forms.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_IS_UNSPACED = re.compile(f"[{UNSPACED}]")
_MARK = r"[^\w\s]"
_WORD = re.compile(
    rf"\s*(?:{_MARK}?[{UNSPACED}]|[^\s{UNSPACED}]+){_MARK}*(?:\s{_MARK}+(?!\S))?(?:\s+\Z)?"
)


def separator(before: str, after: str) -> str:
    """What goes between two texts that were transcribed apart."""
    if not before or not after or before[-1].isspace() or after[0].isspace():
        return ""
    # Whisper often ends Chinese with a Latin comma or full stop.
    last = before[-4:].rstrip(",.?!")[-1:]
    return "" if _IS_UNSPACED.match(last) and _IS_UNSPACED.match(after) else " "


def split_words(text: str) -> list[str]:
    """A text's words, which join to the text.

    Each with its punctuation and the space before it. Without spaces, a character is a word.
    """
    return _WORD.findall(text) if text.strip() else []
