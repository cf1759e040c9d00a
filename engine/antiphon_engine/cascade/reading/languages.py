"""Tells which language a reply is in."""

import re
from collections.abc import Collection
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

# How much likelier another language must be than the current one. A name or "Okay," is not enough.
_ODDS_TO_SWITCH = 20
# Links, codes and names inside a sentence say little about the language around them.
_NO_EVIDENCE = re.compile(r"\S*[/@]\S*|[!-~]*\d[!-~]*|(?<=[\w,] )[A-Z]\w*|[*_`#|]")


@cache
def identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def language_of(text: str, current: str, candidates: Collection[str]) -> str:
    """One of the candidates, or any language if there are none. In doubt, the current one."""
    odds: dict[str, float] = dict(identifier().rank(_NO_EVIDENCE.sub("", text)))
    # The three-letter codes are mostly dialects, which short text is often mistaken for.
    choices = candidates or [language for language in odds if len(language) == 2]
    best = max(choices, key=lambda language: odds.get(language, 0))
    return (
        best if odds.get(best, 0) > _ODDS_TO_SWITCH * odds.get(current, 1 / len(odds)) else current
    )
