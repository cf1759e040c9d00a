"""From text to Kokoro's phonemes: eSpeak's, respelt, and in English mended from its dictionary."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from functools import lru_cache

from piper.phonemize_espeak import EspeakPhonemizer

from antiphon_engine.kokoro.dictionary import LOCALES, Dictionary

# Markdown marks would be read out by name, and eSpeak takes [[...]] as raw phonemes.
_UNSPOKEN = re.compile(r"[*_`#~|\[\]\x00-\x1f\ud800-\udfff]")
# An ellipsis and the brackets of an aside, for which eSpeak would leave no pause.
_PAUSE = re.compile(r" ?(?:\.{2,}|[\u2026()])+ ?")
_IDLE_COMMA = re.compile(r"^, |, (?=[,.;:!?])")
_ESPEAK_VOICES = {"en-US": "en-us", "en-GB": "en", "pt-BR": "pt-br"}

# Kokoro has one letter for each pair of sounds that are said as one.
_PAIRS = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ"}
_ENGLISH = _PAIRS | {
    "ʔˌn\u0329": "tn",
    "ʔn\u0329": "tn",
    "n\u0329": "ᵊn",
    "l\u0329": "ᵊl",
    "ʔ": "t",
    "ɚ": "əɹ",
    "ɐ": "ə",
    "e": "A",
    "o": "ɔ",
    "\u0303": "",
    "r": "ɹ",
    "ɾ": "T",
    "x": "k",
    "ç": "k",
    "ɬ": "l",
    "ʲ": "",
}
_RESPELLINGS = {
    "en-US": _ENGLISH | {"oʊ": "O", "ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ː": ""},
    "en-GB": _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə"},
}
# eSpeak leaves "I" and "I'm" unstressed, and Kokoro then swallows the sound.
_BARE_I = re.compile(r"(?<!\S)I(?=[dlmv]?(?!\w))")
_OTHER_LANGUAGES = _PAIRS | {"oʊ": "O", "əʊ": "Q", "dz": "ʣ", "ts": "ʦ"}

_WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")
_SOUNDS = re.compile(r"[^\s,.;:!?]+")
_ENDINGS = ("", "s", "'s", "es", "d", "ed", "ing")
# Where a command's verb stands: after "please", or first in a clause and before its object.
# eSpeak takes it for a noun there, as in "Close the door".
_IMPERATIVE = re.compile(
    r"(?i)(?<=\bplease )\w+|(?:^|(?<=[,.;:!?] ))\w+(?= (?:the|an?|your|my|our|it|them)\b)"
)
# Bounds the work of matching words to sounds. A clause has fewer, unless it is a run of symbols.
_MAX_MENDED_WORDS = 200


class Phonemiser:
    """Turns text into Kokoro's phoneme ids.

    eSpeak has one state for the whole process, so use this from one thread.
    """

    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        self._vocabulary = vocabulary
        self._espeak = EspeakPhonemizer()
        self._dictionaries = {locale: Dictionary(locale) for locale in LOCALES}
        self._sounds_alone = lru_cache(maxsize=16384)(self._espeak_sounds)

    def phrases(self, text: str, locale: str, max_phonemes: int) -> list[list[int]]:
        """The ids of each sentence, or of its parts. Text with nothing to say has none."""
        return [
            [self._vocabulary[sound] for sound in part]
            for sentence in self.sentences(text, locale)
            for part in _bounded(sentence, max_phonemes)
            if any(map(str.isalpha, part))
        ]

    def sentences(self, text: str, locale: str) -> list[str]:
        if not any(map(str.isalnum, text)):
            return []
        text = _IDLE_COMMA.sub("", _PAUSE.sub(", ", _UNSPOKEN.sub(" ", text))).strip()
        spelt = self._espeak_sounds(text, locale)
        if locale in self._dictionaries:
            spelt = self._mended(spelt, text, locale)
        if locale in _RESPELLINGS:
            spelt = _BARE_I.sub("ˌI", spelt)
        return [
            "".join(sound for sound in sentence if sound in self._vocabulary).strip()
            for sentence in spelt.splitlines()
        ]

    def _espeak_sounds(self, text: str, locale: str) -> str:
        """The phonemes that eSpeak gives, with a line for each sentence."""
        voice = _ESPEAK_VOICES.get(locale, locale.partition("-")[0])
        spellings = _RESPELLINGS.get(locale, _OTHER_LANGUAGES)
        longest_first = re.compile("|".join(sorted(spellings, key=len, reverse=True)))
        spelt = "\n".join(map("".join, self._espeak.phonemize(voice, text)))
        # Piper takes every accent off its letter, and Kokoro keeps this one on.
        spelt = spelt.replace(unicodedata.normalize("NFD", "ç"), "ç")
        return longest_first.sub(lambda found: spellings[found[0]], spelt)

    def _mended(self, spelt: str, text: str, locale: str) -> str:
        """Put the dictionary's sounds for each word that eSpeak said as it would by itself."""
        verbs = {verb.start() for verb in _IMPERATIVE.finditer(text)}
        words = list(_WORD.finditer(text))[:_MAX_MENDED_WORDS]
        said = list(_SOUNDS.finditer(spelt))[:_MAX_MENDED_WORDS]
        alone = [self._sounds_alone(word[0], locale) for word in words]
        matcher = SequenceMatcher(None, alone, [sounds[0] for sounds in said], autojunk=False)
        pieces, done = [], 0
        for first_word, first_said, count in matcher.get_matching_blocks():
            for word, sounds in zip(words[first_word:], said[first_said:][:count], strict=False):
                listed = self._listed(word[0], sounds[0], locale, word.start() in verbs)
                pieces += [spelt[done : sounds.start()], listed]
                done = sounds.end()
        return "".join(pieces) + spelt[done:]

    def _listed(self, word: str, sounds: str, locale: str, is_verb: bool) -> str:
        """A word's phonemes from the dictionary.

        The dictionary lacks most regular forms, so those keep eSpeak's ending.
        """
        for stem in (word.removesuffix(ending) for ending in _ENDINGS):
            if listed := self._dictionaries[locale].sounds(stem, is_verb=is_verb):
                replaced = self._sounds_alone(stem, locale)
                if sounds.startswith(replaced):
                    return listed + sounds.removeprefix(replaced)
        return sounds


def _bounded(sentence: str, limit: int) -> Iterator[str]:
    """Cut an overlong sentence at a late comma, or else between words."""
    while len(sentence) > limit:
        # Two even parts sound better than a long one and a scrap.
        end = min(limit, len(sentence) * 2 // 3)
        after_comma = sentence.rfind(", ", end // 2, end) + 1
        cut = after_comma or max(sentence.rfind(" ", 0, end), 0) or end
        yield sentence[:cut]
        sentence = sentence[cut:].lstrip()
    yield sentence
