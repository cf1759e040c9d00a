import asyncio

import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.piper.model import PiperModel
from antiphon_engine.piper.voice import DEFAULT_MODEL, PiperVoice
from tests.support.engine_caller import started


@pytest.fixture(scope="module")
def piper():
    voice = PiperVoice(None)
    asyncio.run(voice.start())
    yield voice
    asyncio.run(voice.aclose())


async def seconds(piper, text, voice="alloy", speed=1.0):
    return len(join([chunk async for chunk in piper.speak(text, voice, speed)])) / piper.rate_hz


async def test_any_voice_name_speaks_at_the_speed_asked_for(piper):
    text = "The train left the station early."
    slow = await seconds(piper, text, "marin", 0.6)
    fast = await seconds(piper, text, "../no such voice", 1.5)
    assert 0.5 < fast < slow / 1.5


@pytest.mark.parametrize("text", ["", " ", "...", "***", "😀", "\0"])
async def test_text_with_nothing_to_say_is_silent(piper, text):
    assert await seconds(piper, text) == 0


@pytest.mark.parametrize("text", ["你好", "a\0b \ud800", "[[ʘ]] ok"])
async def test_odd_text_is_no_failure(piper, text):
    assert await seconds(piper, text) > 0


def test_markdown_is_not_read_out_and_an_endless_sentence_is_cut(piper):
    sentences = piper._model_of_voice[DEFAULT_MODEL].sentences
    assert sentences("**Hello** `world`") == sentences("Hello world")
    assert max(map(len, sentences("and so on " * 500))) < 700


async def test_a_cancelled_clause_leaves_the_voice_usable(piper, monkeypatch):
    loop, running, runs, synthesise = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        [],
        PiperModel.synthesise,
    )

    def watched(*arguments):
        runs.append(arguments[4])
        loop.call_soon_threadsafe(running.set)
        return synthesise(*arguments)

    monkeypatch.setattr(PiperModel, "synthesise", watched)
    speaking = asyncio.create_task(seconds(piper, "On and on and on and on. " * 50))
    await running.wait()
    speaking.cancel()
    await asyncio.wait([speaking])
    assert runs[0].terminate
    assert await seconds(piper, "Yes.") > 0


async def test_a_bad_voice_stops_the_start_with_the_remedy(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"half a download")
    for model, cause in (("alloy", "--tts-model"), (str(tmp_path), "cut.onnx.json is missing")):
        with pytest.raises(StartupError, match=cause):
            async with started(PiperVoice(model)):
                pass
