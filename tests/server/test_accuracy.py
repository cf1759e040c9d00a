"""Whisper through the socket, on real speakers."""

import pytest

from antiphon_engine.audio.files import read_audio
from benchmarks import accuracy
from tests.support.paths import librispeech
from tests.support.server import server_process


@pytest.fixture(scope="module")
def server():
    with server_process(*accuracy.TRANSCRIBER) as server:
        yield server


@pytest.mark.parametrize("turns", [accuracy.manual_turns, accuracy.detected_turns])
@pytest.mark.long
async def test_the_word_error_rate_on_librispeech_is_at_most_14_percent(server, turns):
    paths, references = zip(*librispeech(), strict=True)
    transcripts = await turns(server, [read_audio(p, rate_hz=accuracy.RATE_HZ) for p in paths])
    assert accuracy.word_error_rate(references, transcripts) <= 0.14
