"""What is not said in any language: Markdown, emoji, a long link's tail, and foreign scripts."""

import html
import re
import unicodedata
from functools import partial

from antiphon_engine.text.reading.rewriting import Match, Rule, precedes, rule

HOST = r"(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[a-z]{2,}"
_MAX_SAID_TAIL_CHARS = 60
_LINE_START = r"(?m)^[ \t]*"
_CLOSED = re.compile(r"[^*]*[^*\s]\*(?!\w)")
_OPENED = re.compile(r"(?<!\S)\*\S")
_REST_OF_MASK = re.compile(r"-(?:\*|\d{4}\b(?!\*))")
_HTML_TAGS = "a|b|br|code|div|em|h[1-6]|i|li|ol|p|span|strong|sub|sup|u|ul"
PICTURE = (
    "[\U0001f000-\U0001faff\u2194-\u21ff\u231a\u231b\u23e9-\u23fa\u2500-\u27bf"
    "\u2900-\u297f\u2b00-\u2bff\u00a9\u00ae\u2022\u2122\u2139\u3030\u303d]"
)
_INVISIBLE = (
    "\x00-\x08\x0e-\x1f\x7f\u00ad\u200b\u20e3\ud800-\udfff\ufe00-\ufe0f\ufeff\ufffc\ufffd"
    "\U000e0000-\U000e007f"
)
# Letters and numbers in another style, such as bold or circled. A voice reads out their codes.
_STYLED = (
    "\u2113\u2160-\u217f\u2460-\u249b\ufb00-\ufb06\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d7cb"
)
# Who writes in each script, by the first word of its letters' Unicode names. All voices say Latin.
_LANGUAGES_OF_SCRIPT = {
    "ARABIC": "ar fa ku ps ur",
    "ARMENIAN": "hy",
    "BENGALI": "as bn",
    "CJK": "ja ko yue zh",
    "CYRILLIC": "be bg kk ky mk mn ru sr tt uk",
    "DEVANAGARI": "hi mr ne",
    "ETHIOPIC": "am",
    "GEORGIAN": "ka",
    "GREEK": "el",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "KANNADA": "kn",
    "KATAKANA": "ja",
    "KHMER": "km",
    "LAO": "lo",
    "MALAYALAM": "ml",
    "MYANMAR": "my",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}


def _address(match: Match) -> str:
    """A web address, as words.

    All but the scheme. A tail that no listener could take down is left to the transcript.
    """
    tail = match["tail"].rstrip("/")
    return match["host"] + (tail if len(tail) <= _MAX_SAID_TAIL_CHARS else "")


def _emphasis(match: Match) -> str | None:
    """Take out the marks of emphasis.

    Asterisks are emphasis at the edge of a word. Others may be keys, products or a mask.
    """
    text, start, end = match.string, match.start(), match.end()
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    is_inside = before.isalnum() and (after.isalnum() or after == "@")
    is_mask = not before.isalnum() and precedes(match, _REST_OF_MASK)
    is_unopened = match[0] == "*" and before.isdigit() and not _OPENED.search(text, 0, start)
    is_alone = before in " (\"'" and after in " ,.?)\"'"
    is_key = match[0] == "*" and (after.isdigit() or after == "#") and not _CLOSED.match(text, end)
    is_meant = is_inside or is_mask or is_unopened or is_alone or is_key or len(match[0]) > 3
    return None if is_meant else ""


RULES = (
    rule(f"[{_INVISIBLE}]+", ""),
    rule(r"[\u00a0\u2007\u2009\u202f]", " "),
    rule(r"[\u2010\u2011\u2012]", "-"),
    rule(r"[^\D0-9]|[\u2080-\u2089]", lambda match: str(unicodedata.digit(match[0]))),
    rule(f"[{_STYLED}]", lambda match: unicodedata.normalize("NFKC", match[0])),
    rule(r"&#?\w{2,7};", lambda match: html.unescape(match[0])),
    rule(_LINE_START + r"(?:```|~~~)[\w+-]*[ \t]*$", ""),
    rule(_LINE_START + r"(?:[-=_*|: ]{3,}|\[[^\]\n]+\]: \S+)[ \t]*$", ""),
    rule(_LINE_START + r"(?:(?:#{1,6}|>+(?! +\W?\d)|[-+*]|\[[ xX]\])[ \t]+|\|)+", ""),
    rule(r"\]\((?:[^()\s]|\([^()\s]*\))*(?: \"[^\"]*\")?(?:\)|$)", ""),
    rule(r"\[\^\w+\]|\u3010[^\u3011]*\u2020[^\u3011]*\u3011", ""),
    rule(rf"</?(?:{_HTML_TAGS})(?: [^<>]*=[^<>]*)? ?/?>", " "),
    rule(r"<((?:https?://|[\w.+-]+@)[^<>\s]+)>", r"\1"),
    rule(r"\*+", _emphasis),
    rule(r"(?<=\w)\[|\](?=\w)", " "),
    rule(r"!?\[|[\]`]|~~|\\[()]|\\(?=[^\w\s\\])|(?<!\w)_+|_+(?!\w)|\bmailto:|\btel:(?=\S)", ""),
    rule(r"\b(?:https?://|(?=www\.))(?P<host>[\w.:-]*\w)(?P<tail>[/?#]\S*[\w/=]|/|)", _address),
    rule(r"[ \t]*\|[ \t]*(?=\S)", ", "),
    rule(r" [-=]> ", " \u2192 "),
    rule(r"(?<=\w) [\u00b7\u2022] (?=\D)", ", "),
    rule(f"{PICTURE}(?:{PICTURE}|\u200d)*|\\|", " "),
    rule(r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
)
TIDYING = (
    rule(r",(?= ?[,.;:!?)](?!\w))", ""),
    rule(r"\(\W*\)|\"\s*\"|\u201c\s*\u201d", ""),
    rule(r"\s{2,}|[^\S ]", " "),
    rule(r"(?<=\S) (?=[,.](?!\w))|(?<=[A-Za-z]) (?=[!?]\s*$)", ""),
)


def without_foreign_scripts(language: str) -> Rule:
    """Take out the scripts that the voice cannot read.

    A voice names each letter that it cannot say, as in "Chinese letter, Chinese letter".
    """
    return rule(r"[^\x00-\u036f\u2000-\u206f]+", partial(_unless_foreign, language))


def _unless_foreign(language: str, match: Match) -> str | None:
    written = (character for character in match[0] if unicodedata.category(character) != "Sc")
    scripts = {unicodedata.name(character, "").partition(" ")[0] for character in written}
    writers = (_LANGUAGES_OF_SCRIPT[script] for script in scripts & _LANGUAGES_OF_SCRIPT.keys())
    is_foreign = any(language not in languages.split() for languages in writers)
    is_symbol = scripts == {"GREEK"} and len(match[0]) == 1
    return " " if is_foreign and not is_symbol else None
