"""One clause, as it should be said in one language."""

import re
from typing import NamedTuple

from antiphon_engine.text.reading import english, markup, other_languages
from antiphon_engine.text.reading.pronunciations import NO_PRONUNCIATIONS, Pronunciations
from antiphon_engine.text.reading.rewriting import Rewriting


class SpokenForm(NamedTuple):
    text: str
    ends: tuple[int, ...]
    """As `ReplyText.spoken_ends`."""


def spoken_form(
    written: str,
    locale: str,
    before: str = "",
    *,
    other_scripts: bool = False,
    pronunciations: Pronunciations = NO_PRONUNCIATIONS,
) -> SpokenForm:
    """A clause as it should be said.

    `before` is the reply so far. `other_scripts` says that the voice can read any script.
    """
    language = locale.partition("-")[0]
    clause = Rewriting(written, re.sub(r"[*_`\[\]]", "", before))
    clause.edit(pronunciations.edits(written))
    if language == "en":
        clause.apply(english.BEFORE_MARKUP, as_words=True)
    clause.apply(markup.RULES)
    if not other_scripts:
        clause.apply([markup.without_foreign_scripts(language)])
    if language == "en":
        clause.apply(english.RULES, as_words=True)
    else:
        clause.edit(other_languages.number_edits(clause.text, locale))
    clause.apply(markup.TIDYING)
    return SpokenForm(clause.text.strip(), clause.spoken_ends())
