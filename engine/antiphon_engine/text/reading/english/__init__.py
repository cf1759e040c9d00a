"""The rules for English, in the order that they apply.

A rule is for a form that has one meaning. Where text is ambiguous, the last rules say it
literally, since a wrong guess is worse than a plain reading. Each rule writes its digits out as
words, so the rules after it leave that text alone. Of the libraries, only the names of numbers
are used: their rules for English change ordinary words, as in "He Saturday" for "He sat."
"""

from antiphon_engine.text.reading.english import amounts, dates, identifiers, symbols, words

BEFORE_MARKUP = (*identifiers.PASSWORDS, *symbols.MEANT_MARKS)
RULES = (
    *identifiers.WEB_ADDRESSES,
    *symbols.OPERATORS,
    *words.ABBREVIATIONS,
    *dates.DATES,
    *identifiers.GROUPED_DIGITS,
    *amounts.RANGES,
    *dates.TIMES,
    *amounts.MEASURES,
    *dates.DECADES,
    *identifiers.CODES,
    *dates.YEARS,
    *amounts.NUMBERS,
    *words.LETTERS,
    *symbols.SYMBOLS,
    *words.LETTER_A,
)
