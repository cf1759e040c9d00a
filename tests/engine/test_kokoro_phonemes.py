"""Kokoro's English sounds, against its publisher's dictionary, and its voices' other names."""
# ruff: noqa: RUF001

import typing

import pytest
from openai.types.live import BuiltInVoice

from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.voices import PUBLISHED, listed


@pytest.fixture(scope="module")
def phonemiser():
    return Phonemiser({chr(code): code for code in range(32, 0x2000)})


@pytest.mark.parametrize(
    ("locale", "text", "sounds"),
    [
        ("en-US", "Please record your name.", "ɹəkˈɔɹd "),
        ("en-US", "Your record is here.", "ɹˈɛkəɹd "),
        ("en-US", "Now, close the door.", "klˈOz "),
        ("en-US", "It is close to the door.", "klˈOs "),
        ("en-US", "Present your card at the desk.", "pɹizˈɛnt "),
        ("en-US", "The operator helps people.", "ˈɑpəɹˌATəɹ hˈɛlps pˈipᵊl."),
        ("en-GB", "It is the last one.", "lˈɑːst "),
        ("en-GB", "She asked for answers.", "ˈɑːskt fɔːɹ ˈɑːnsəz."),
    ],
)
def test_a_word_sounds_as_the_dictionary_has_it(phonemiser, locale, text, sounds):
    assert sounds in phonemiser.sentences(text, locale)[0]


@pytest.mark.parametrize(
    ("bracketed", "paused"),
    [
        ("It is (I think) here.", "It is, I think, here."),
        ("(Yes) or no (maybe).", "Yes, or no, maybe."),
    ],
)
def test_an_aside_has_pauses(phonemiser, bracketed, paused):
    assert phonemiser.sentences(bracketed, "en-US") == phonemiser.sentences(paused, "en-US")


def test_each_of_lives_names_has_an_english_voice_of_its_own():
    aliases = [voice.alias for voice in listed(PUBLISHED, None) if voice.name[0] in "ab"]
    assert {aliases.count(name) for name in typing.get_args(BuiltInVoice)} == {1}
