"""Chooses a language from Whisper's odds for each, given as {code: probability}."""

from collections.abc import Collection, Mapping

# A short clip with an accent is often taken for the speaker's first language.
_LIKELY_WEIGHT = 30
# A language is more than a guess at this probability, or after this many seconds.
_SURE_OF_LIKELY = (0.6, 3)
_SURE_OF_OTHER = (0.98, 6)
_LEAST_TO_CHANGE_S = 1.5

DOUBTFUL_ODDS = 0.2
"""A stretch that gives its window's language less than this is examined alone."""
_SURE_OF_OTHER_STRETCH = 0.8
_LEAD_TO_CHANGE = 10


def clip_language(
    odds: Mapping[str, float], length_s: float, remembered: str | None
) -> tuple[str, bool]:
    """The language to transcribe in, and whether it is more than a guess."""
    best, likely = max(odds, key=odds.__getitem__), remembered or "en"
    is_likely = odds.get(likely, 0) * _LIKELY_WEIGHT >= odds[best]
    language = likely if is_likely else best
    sure_odds, sure_s = _SURE_OF_LIKELY if is_likely else _SURE_OF_OTHER
    sure = odds[language] >= sure_odds or length_s >= sure_s
    # It takes more than a guess, or a word or two, to leave the session's language.
    if remembered and not is_likely:
        return (best, True) if sure and length_s >= _LEAST_TO_CHANGE_S else (likely, False)
    return language, sure


def stretch_language(odds: Mapping[str, float], around: str, likely: Collection[str]) -> str:
    """That of the speech `around` it, unless the stretch is plainly in another."""
    best = max(odds, key=lambda code: odds[code] * (_LIKELY_WEIGHT if code in likely else 1))
    is_sure = best in likely or odds[best] >= _SURE_OF_OTHER_STRETCH
    return best if is_sure and odds[best] >= _LEAD_TO_CHANGE * odds[around] else around
