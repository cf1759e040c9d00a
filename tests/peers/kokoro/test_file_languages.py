"""Whisper on a file in two languages. Only Kokoro has a Spanish voice that it can follow."""

import re

import pytest

from antiphon_engine.audio.pcm import join
from tests.support.kokoro_clips import said
from tests.support.librispeech import TRANSCRIBER
from tests.support.other_languages import SENTENCES
from tests.support.paths import peer_env
from tests.support.server import serving
from tests.support.sim_speech import fixture_speech, silence
from tests.support.uploads import upload


@pytest.fixture(scope="module")
def spanish():
    [clip] = said(peer_env("kokoro") / "voices", SENTENCES[:1])
    return clip


async def test_each_sentence_is_written_in_the_language_that_was_spoken(spanish):
    english = join([fixture_speech(f"{name}.wav") for name in ("story", "capital", "weather")])
    async with serving(*TRANSCRIBER) as server:
        for parts, pattern in (
            ([english, silence(0.2), spanish], "dragon.*France.*Necesito.*martes"),
            ([spanish, silence(0.2), english], "Necesito.*martes.*dragon.*France"),
        ):
            answer = (await upload(server, join(parts))).json()
            assert re.search(pattern, answer["text"], re.IGNORECASE), answer
            assert answer["languages"] == [{"code": "en"}, {"code": "es"}]
