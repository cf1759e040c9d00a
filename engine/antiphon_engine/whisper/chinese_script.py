"""Whisper writes Chinese in either script, or in both, and puts spaces where Chinese has none."""

import re
from functools import cache

from opencc import OpenCC

from antiphon_engine.contract.engine import Turn

_ASKS_TRADITIONAL = re.compile(r"zh[-_](hant|tw|hk|mo)\b", re.IGNORECASE)
_ASKS_SIMPLIFIED = re.compile(r"zh[-_](hans|cn|sg)\b", re.IGNORECASE)
_CJK = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_STRAY_SPACE = re.compile(rf"({_CJK}[,.?!]?) +(?={_CJK})")


@cache
def converters() -> tuple[OpenCC, OpenCC]:
    """To Simplified, and to Traditional. The first call reads their dictionaries."""
    return OpenCC("t2s"), OpenCC("s2tw")


def tidy(text: str, before: str, language: str, turn: Turn) -> str:
    """`text`, as it should be written after `before`. Only spaces are ever lost."""
    lead = before[-2:]
    text = _STRAY_SPACE.sub(r"\1", lead + text)[len(lead) :]
    if language != "zh":
        return text
    to_simplified, to_traditional = converters()
    converter = to_traditional if _wants_traditional(turn, to_simplified) else to_simplified
    return str(converter.convert(text))


def _wants_traditional(turn: Turn, to_simplified: OpenCC) -> bool:
    """The language's region or script decides, or else the script of the prompt."""
    language = turn.language or ""
    if _ASKS_SIMPLIFIED.match(language):
        return False
    prompt = "".join(re.findall(_CJK, (turn.prompt or "")[-200:] + "".join(turn.keywords[:20])))
    return bool(_ASKS_TRADITIONAL.match(language)) or to_simplified.convert(prompt) != prompt
