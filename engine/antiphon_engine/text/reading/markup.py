"""What is not said in any language: Markdown, emoji, the tail of a link, and foreign scripts."""

import html
import re
import unicodedata
from functools import partial

from antiphon_engine.text.reading.rewriting import Match, Rule, rule

HOST = r"(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[a-z]{2,}"
_SAYABLE_PATH = re.compile(r"(?:/[A-Za-z]{1,15}(?:[-_][A-Za-z]{1,15}){0,3}){0,3}")
_LINE_START = r"(?m)^[ \t]*"
_HTML_TAGS = "a|b|br|code|div|em|h[1-6]|i|li|ol|p|span|strong|sub|sup|u|ul"
_PICTURES = (
    "\U0001f000-\U0001faff\u2190-\u21ff\u2300-\u23ff\u2500-\u27bf\u2900-\u297f\u2b00-\u2bff"
    "\u00a9\u00ae\u2022\u2122\u2139\u3030\u303d"
)
_INVISIBLE = (
    "\x00-\x08\x0e-\x1f\x7f\u00ad\u200b\u20e3\ud800-\udfff\ufe00-\ufe0f\ufeff\U000e0000-\U000e007f"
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
    """The host, and the path too if a listener could remember it."""
    path = (match["path"] or "").rstrip("/")
    return match["host"] + (path if _SAYABLE_PATH.fullmatch(path) else "")


def _emphasis(match: Match) -> str | None:
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_product = match[0] == "*" and re.search(r"\d ?$", before) and re.match(r" ?\d", after)
    is_key = re.search(r"(?i)\b(?:press|dial|or) $", before) and re.match(
        r"\d+\b(?!\*)|[ .,]", after
    )
    return None if is_product or (is_key and match[0] == "*") else ""


RULES = (
    rule(f"[{_INVISIBLE}]+", ""),
    rule(r"[\u00a0\u2007\u2009\u202f]", " "),
    rule(r"[\u2010\u2011\u2012]", "-"),
    rule(r"[\uff10-\uff19]", lambda match: str(int(match[0]))),
    rule(r"&#?\w{2,7};", lambda match: html.unescape(match[0])),
    rule(_LINE_START + r"(?:```|~~~)[\w+-]*[ \t]*$", ""),
    rule(_LINE_START + r"(?:[-=_*|: ]{3,}|\[[^\]\n]+\]: \S+)[ \t]*$", ""),
    rule(_LINE_START + r"(?:(?:#{1,6}|>+|[-+*]|\[[ xX]\])[ \t]+|\|)+", ""),
    rule(r"\]\((?:[^()\s]|\([^()\s]*\))*(?: \"[^\"]*\")?(?:\)|$)", ""),
    rule(r"\[\^\w+\]|(?<=[\w.])\[\d{1,2}\]|\u3010[^\u3011]*\u2020[^\u3011]*\u3011", ""),
    rule(rf"</?(?:{_HTML_TAGS})(?: [^<>]*=[^<>]*)? ?/?>", " "),
    rule(r"<((?:https?://|[\w.+-]+@)[^<>\s]+)>", r"\1"),
    rule(r"\*+", _emphasis),
    rule(r"!?\[|[\]`]|~~|\\[()]?|(?<!\w)_+|_+(?!\w)|\bmailto:|\btel:(?=\S)", ""),
    rule(
        rf"(?<![\w@.-])(?:https?://)?(?:www\.)?(?P<host>{HOST}|(?<=//)[\w.-]*\w)(?::\d+)?"
        r"(?P<path>/(?:[^\s?#]*[\w/])?)?(?:[?#]\S*[\w=/])?(?![\w@])",
        lambda match: _address(match) if re.search(r"//|www\.|\?|\w\.\w+/", match[0]) else None,
    ),
    rule(r"[ \t]*\|[ \t]*(?=\S)", ", "),
    rule(r"(?<=\w) ?\u2192 ?(?=\w)|(?<=\w) [-=]> (?=\w)", ", "),
    rule(f"[{_PICTURES}][{_PICTURES}\u200d]*|\\|", " "),
    rule(r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
)
TIDYING = (
    rule(r",(?=[,.;:!?)])", ""),
    rule(r"\(\W*\)|\"\s*\"|\u201c\s*\u201d", ""),
    rule(r"\s{2,}|[^\S ]", " "),
    rule(r"(?<=\S) (?=[,.](?!\w))|(?<=[A-Za-z]) (?=[!?]\s*$)", ""),
)


def without_foreign_scripts(language: str) -> Rule:
    """A voice names each letter that it cannot say, as in "Chinese letter, Chinese letter"."""
    return rule(r"[^\x00-\u036f\u2000-\u206f]+", partial(_unless_foreign, language))


def _unless_foreign(language: str, match: Match) -> str | None:
    scripts = {unicodedata.name(character, "").partition(" ")[0] for character in match[0]}
    writers = (_LANGUAGES_OF_SCRIPT[script] for script in scripts & _LANGUAGES_OF_SCRIPT.keys())
    is_foreign = any(language not in languages.split() for languages in writers)
    is_symbol = scripts == {"GREEK"} and len(match[0]) == 1
    return " " if is_foreign and not is_symbol else None
