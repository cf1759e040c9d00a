"""The rules for English, in the order that they apply.

Each rule writes its digits out as words, so the rules after it leave that text alone. Of the
libraries, only the names of numbers are used: their rules for English change ordinary words, as
in "He Saturday" for "He sat."
"""

from functools import cache

from antiphon_engine.text.reading.english import amounts, dates, identifiers, words
from antiphon_engine.text.reading.rewriting import Rule


@cache
def rules(region: str) -> tuple[Rule, ...]:
    return (
        *identifiers.WEB_ADDRESSES,
        *words.ABBREVIATIONS,
        *dates.date_rules(month_first=region in ("", "US", "CA", "PH")),
        *identifiers.GROUPED_DIGITS,
        *amounts.RANGES,
        *dates.TIMES,
        *amounts.MEASURES,
        *dates.DECADES,
        *identifiers.CODES,
        *dates.YEARS,
        *amounts.NUMBERS,
        *words.ROMAN_NUMERALS,
        *words.SYMBOLS,
    )
