"""From text to Kokoro's phonemes: eSpeak's, respelt as they were in Kokoro's training."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

from piper.phonemize_espeak import EspeakPhonemizer

# Markdown marks would be read out by name, and eSpeak takes [[...]] as raw phonemes.
_UNSPOKEN = re.compile(r"[*_`#~|\[\]\x00-\x1f\ud800-\udfff]")
# eSpeak would leave no mark for it, and not even a space.
_ELLIPSIS = re.compile(r"\.{2,}|\u2026")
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


class Phonemiser:
    """eSpeak has one state for the whole process, so use this from one thread."""

    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        self._vocabulary = vocabulary
        self._espeak = EspeakPhonemizer()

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
        voice = _ESPEAK_VOICES.get(locale, locale.partition("-")[0])
        spellings = _RESPELLINGS.get(locale, _OTHER_LANGUAGES)
        longest_first = re.compile("|".join(sorted(spellings, key=len, reverse=True)))
        sentences = []
        for sounds in self._espeak.phonemize(voice, _ELLIPSIS.sub(", ", _UNSPOKEN.sub(" ", text))):
            # Piper takes every accent off its letter, and Kokoro keeps this one on.
            spelt = "".join(sounds).replace(unicodedata.normalize("NFD", "ç"), "ç")
            spelt = longest_first.sub(lambda found: spellings[found[0]], spelt)
            if locale in _RESPELLINGS:
                spelt = _BARE_I.sub("ˌI", spelt)
            sentences.append("".join(c for c in spelt if c in self._vocabulary).strip())
        return sentences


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
