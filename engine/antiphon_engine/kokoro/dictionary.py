"""The English dictionary that Kokoro was trained with, from its publisher's package, misaki.

Only the data is used. misaki's own code needs spaCy and a model that tags parts of speech.
"""

import sys
from importlib.resources import files

import orjson

_FILE_PREFIXES = {"en-US": "us", "en-GB": "gb"}
# The sounds of the dictionary that this release of Kokoro knows by other letters.
_RESPELT = str.maketrans("ɾʔ", "Tt")
# misaki cannot be installed on a later Python. There, eSpeak's sounds stand alone.
LOCALES = tuple(_FILE_PREFIXES) if sys.version_info < (3, 13) else ()


class Dictionary:
    """The sounds of about 90,000 words, in one accent."""

    def __init__(self, locale: str) -> None:
        # The second, "silver" list would double the memory, mostly for forms of the same words.
        file = files("misaki.data") / f"{_FILE_PREFIXES[locale]}_gold.json"
        self._entries: dict[str, str | dict[str, str | None]] = orjson.loads(file.read_bytes())

    def sounds(self, word: str, *, is_verb: bool) -> str | None:
        """A word's phonemes.

        None where eSpeak knows better, since it sees the sentence.

        That is for initials, for small words that lose their stress, and for a word whose sound
        depends on a part of speech that is not known.
        """
        entry = None if word.isupper() else self._entries.get(word, self._entries.get(word.lower()))
        if isinstance(entry, dict):
            entry = entry.get("VERB", entry["DEFAULT"]) if is_verb else None
        return entry.translate(_RESPELT) if entry and "\u02c8" in entry else None
