"""Numbers in languages other than English, which spokenform writes out."""

import logging
import re

from antiphon_engine.text.reading.rewriting import Edit

logger = logging.getLogger(__name__)

# spokenform's time grows with the cube of some texts. So it gets short pieces, with no long word
# and no long list of numbers.
MAX_PIECE_CHARS = 200
_MAX_WORD_CHARS = 32
_MAX_NUMBERS = 16
_PIECE = re.compile(rf"(?s).{{1,{MAX_PIECE_CHARS}}}(?!\S)")
# Words for which it would guess: 11/15 as a fraction, 12*34 as a product, 5m as metres.
_AMBIGUOUS = re.compile(r"\d(?:[*#^]|m\b)|[*#]\d|(?<![\d/])\d+/\d+(?![\d/])")
# It would also drop the zero that starts a code or a phone number.
_LEADING_ZERO = re.compile(r"(?<![\w.,:/-])(?<!\d )0\d+(?:[ -]\d+)*(?![.,:/-]?\w)")


def number_edits(text: str, locale: str) -> list[Edit]:
    """The edits that write out a clause's numbers.

    What is ambiguous or too long stays in digits, which a voice reads as they stand.
    """
    if not re.search(r"\d", text):
        return []
    codes = [
        Edit(*code.span(), ", ".join(map(" ".join, re.findall(r"\d+", code[0]))))
        for code in _LEADING_ZERO.finditer(text)
    ]
    certain = re.sub(r"\S+", _blank_unless_certain, _LEADING_ZERO.sub(_blank, text))
    pieces = (
        piece
        for piece in _PIECE.finditer(certain)
        if 0 < len(re.findall(r"\d+", piece[0])) <= _MAX_NUMBERS
    )
    edits = [edit for piece in pieces for edit in _library_edits(piece[0], piece.start(), locale)]
    # The library may take the words on both sides of a blank for one amount.
    return sorted(codes + [e for e in edits if text[e.start : e.end] == certain[e.start : e.end]])


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _blank_unless_certain(word: re.Match[str]) -> str:
    is_certain = len(word[0]) <= _MAX_WORD_CHARS and not _AMBIGUOUS.search(word[0])
    return word[0] if is_certain else _blank(word)


def _library_edits(piece: str, offset: int, locale: str) -> list[Edit]:
    import spokenform  # slow to load, and English does without it

    if not spokenform.supports_language(locale):
        return []
    try:
        prepared = spokenform.prepare(piece, language=locale, use_spacy=False)
    except Exception as error:
        # A voice makes something of digits by itself, which is better than a failed reply.
        logger.warning("Numbers in %s were left as digits (%s)", locale, type(error).__name__)
        return []
    return [
        Edit(offset + change.source_start, offset + change.source_end, change.replacement)
        for change in prepared.source_replacements
        if re.search(r"\d", piece[change.source_start : change.source_end])
    ]
