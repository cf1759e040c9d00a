"""One clause, as it should be said in one language."""

import logging
import re
from typing import NamedTuple

from antiphon_engine.text.reading import english, markup
from antiphon_engine.text.reading.rewriting import Edit, Rewriting

logger = logging.getLogger(__name__)


class SpokenForm(NamedTuple):
    text: str
    ends: tuple[int, ...]
    """As `ReplyText.spoken_ends`."""


def spoken_form(
    written: str, locale: str, before: str = "", *, other_scripts: bool = False
) -> SpokenForm:
    """`before` is the reply so far. `other_scripts` says that the voice can read any script."""
    language, _, region = locale.partition("-")
    clause = Rewriting(written, re.sub(r"[*_`\[\]]", "", before))
    clause.apply(markup.RULES)
    if not other_scripts:
        clause.apply([markup.without_foreign_scripts(language)])
    if language == "en":
        clause.apply(english.rules(region))
    elif re.search(r"\d", clause.text):
        clause.edit(_library_edits(clause.text, locale))
    clause.apply(markup.TIDYING)
    return SpokenForm(clause.text.strip(), clause.spoken_ends())


def _library_edits(text: str, locale: str) -> list[Edit]:
    import spokenform  # slow to load, and English does without it

    if not spokenform.supports_language(locale):
        return []
    try:
        prepared = spokenform.prepare(text, language=locale, use_spacy=False)
    except Exception as error:
        # A voice makes something of digits by itself, which is better than a failed reply.
        logger.warning("Numbers in %s were left as digits (%s)", locale, type(error).__name__)
        return []
    return [
        Edit(change.source_start, change.source_end, change.replacement)
        for change in prepared.source_replacements
        if re.search(r"\d", text[change.source_start : change.source_end])
    ]
