"""Tells which language a reply is in."""

import re
from collections.abc import Collection
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

# How much likelier than the current language another must be. A model mostly answers in the
# caller's language, so its own words need more: "Pasta alla carbonara," changes nothing.
_ODDS_TO_FOLLOW = 10
_ODDS_TO_DEPART = 1000
# Links, codes and names inside a sentence say little about the language around them.
_NO_EVIDENCE = re.compile(r"\S*[/@]\S*|[!-~]*\d[!-~]*|(?<=[\w,] )[A-Z]\w*|[*_`#|]")


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def language_of(
    text: str, current: str, candidates: Collection[str], default: str, *, by_caller: bool
) -> str:
    """A text's language, among the candidates if there are any. In doubt, the current one."""
    evidence = _NO_EVIDENCE.sub("", text)
    odds: dict[str, float] = dict(_identifier().rank(evidence))
    # The three-letter codes are mostly dialects, which short text is often mistaken for.
    choices = candidates or [language for language in odds if len(language) == 2]
    best = max(choices, key=lambda language: odds.get(language, 0))
    is_plausible = by_caller or best == default or not re.search("[A-Za-z]", evidence)
    needed = _ODDS_TO_FOLLOW if is_plausible else _ODDS_TO_DEPART
    return best if odds.get(best, 0) > needed * odds.get(current, 1 / len(odds)) else current
