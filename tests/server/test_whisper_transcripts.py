"""What Whisper must get right besides ordinary words, through the socket."""

import asyncio
import re

import numpy as np
import pytest
import pytest_asyncio

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_engine.audio.vad import VadStream
from antiphon_engine.contract.engine import Turn
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.tokenizer import Tokenizer
from antiphon_engine.whisper.chinese_script import tidy
from antiphon_engine.whisper.convert import convert_whisper
from antiphon_engine.whisper.decoding import Beam
from antiphon_engine.whisper.full_window import has_number_or_repeat
from antiphon_engine.whisper.recogniser import DEFAULT_MODEL
from tests.support.digits import lay_out_as_published
from tests.support.hard_sounds import cough, steady_speech
from tests.support.librispeech import TRANSCRIBER
from tests.support.scripted_parts import detector
from tests.support.server import COMPLETED, serving
from tests.support.sim_speech import fixture_speech, silence
from tests.support.spoken_digits import read_recordings, voiced
from tests.support.uploads import upload

MANUAL = {"intent": "transcription", "turn_detection": None, "rate_hz": LISTEN_RATE_HZ}
MANDARIN = "我们今天下午开会。这个问题还没有解决。"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server():
    async with serving(*TRANSCRIBER) as server:
        yield server


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return lay_out_as_published(tmp_path_factory.mktemp("digits"))


async def turns(server, clips, **transcription):
    """The completed event of each clip, as the turns of one session."""
    async with server.connect(**MANUAL) as caller:
        await caller.update(audio={"input": {"transcription": transcription}})
        for clip in clips:
            await caller.transcribe(clip)
        return caller.all(COMPLETED)


@pytest.mark.long
@pytest.mark.asyncio(loop_scope="module")
class TestRealModel:
    async def test_a_cough_seldom_gives_words(self, server):
        """2 of these 16 do. The server does not edit what was heard."""
        coughs = {}
        for seed in range(24):
            scores = await detector().score(VadStream(), cough(seed))
            if sum(score >= 0.35 for score in scores) >= 2:  # The rest never reach Whisper.
                coughs[seed] = cough(seed)
        assert len(coughs) >= 6
        heard = [event["transcript"] for event in await turns(server, coughs.values())]
        assert sum(map(bool, heard)) <= len(coughs) / 4, heard

    async def test_an_upload_is_told_of_keywords_and_speech_that_were_left_out(
        self, server, monkeypatch
    ):
        monkeypatch.setattr("antiphon_engine.whisper.model.search", lambda *_: Beam((), 0))
        keywords = {"keywords[]": [f"Xylometazoline{n}" for n in range(50)]}
        response = await upload(server, join([silence(1), fixture_speech("story.wav")]), **keywords)
        [gap], warnings = response.json()["untranscribed"], response.json()["warnings"]
        assert (gap["start"], gap["end"]) == pytest.approx((1.1, 3.7), abs=0.5)
        assert "of 50 keywords" in warnings[0] and "gave no text" in warnings[1]
        assert response.headers["X-Antiphon-Warning"] == " ".join(warnings)

    @pytest.mark.parametrize("digit", range(10))
    async def test_a_lone_digit_is_neither_doubled_nor_taken_for_noise(self, server, digits, digit):
        takes = [r.samples for r in read_recordings(digits, range(1)) if r.digit == digit]
        clips = [join([silence(0.3), samples, silence(0.2)]) for samples in takes]
        heard = [event["transcript"] for event in await turns(server, clips, language="en")]
        assert all(heard), heard
        assert not [text for text in heard if re.search(r"\b(\w+)\W+\1\b", text.lower())]

    async def test_a_session_remembers_its_language_until_another_is_plain(self, server):
        """The accent is too strong for German to be detected, so the first turn names it."""
        short = steady_speech("Am Montag.", "de")
        [alone] = await turns(server, [short])
        async with server.connect(**MANUAL) as caller:
            for language, clip in ("de", short), (None, short), (None, fixture_speech("story.wav")):
                await caller.update(audio={"input": {"transcription": {"language": language}}})
                await caller.transcribe(clip)
        codes = [event["languages"][0]["code"] for event in (alone, *caller.all(COMPLETED))]
        assert codes == ["en", "de", "de", "en"]

    @pytest.mark.parametrize(
        ("language", "text"),
        [("zh-CN", MANDARIN), ("zh-TW", "我們今天下午開會。這個問題還沒有解決。")],
    )
    async def test_chinese_keeps_the_script_of_its_region(
        self, server, monkeypatch, language, text
    ):
        """Whisper cannot follow the English voice's Mandarin, so the search's result is given."""
        tokenizer = Tokenizer(store.converted(DEFAULT_MODEL, "whisper", convert_whisper))
        mixed = Beam(tuple(tokenizer.encode("我們今天下午 开会。 這個问题 還沒有解决。")), -1)
        monkeypatch.setattr("antiphon_engine.whisper.model.search", lambda *_: mixed)
        [event] = await turns(
            server, [steady_speech(MANDARIN, "cmn")], language=language, word_times=True
        )
        assert event["transcript"] == text
        assert "".join(word["word"] for word in event["words"]) == text

    @pytest.mark.parametrize("from_file", [False, True])
    async def test_words_are_timed_to_within_120_ms(self, server, from_file):
        """The first word of a clip starts where its sound does, and likewise the last ends."""
        names = "capital", "story", "five_words", "weather", "interrupt", "germany"
        clips = [voiced(voiced(fixture_speech(f"{name}.wav"))[::-1])[::-1] for name in names]
        gaps = [silence(seconds) for seconds in (1.5, 0.4, 4, 0.3, 1, 0.7)]
        parts = [part for pair in zip(gaps, clips, strict=True) for part in pair]
        edges_s = 1 + np.cumsum([len(part) for part in parts]) / LISTEN_RATE_HZ
        _, event = await turns(
            server, [silence(1), join([*parts, silence(0.3)])], word_times=True, from_file=from_file
        )
        timed = event["words"]
        assert "".join(word["word"] for word in timed) == event["transcript"]
        counts = np.cumsum([0, 6, 9, 5, 7, 6, 4])
        assert len(timed) == counts[-1], event["transcript"]
        starts_s, ends_s = ([word[edge] for word in timed] for edge in ("start", "end"))
        assert starts_s == sorted(starts_s)
        for errors_s in (
            np.take(starts_s, counts[:-1]) - edges_s[::2],
            np.take(ends_s, counts[1:] - 1) - edges_s[1::2],
        ):
            print(np.round(errors_s, 3))
            assert np.median(np.abs(errors_s)) <= 0.12
        assert 0.7 < np.mean([word["probability"] for word in timed]) < 1
        assert -1 < event["avg_logprob"] < 0 < event["no_speech_prob"] < 0.5

    async def test_a_file_never_waits_for_a_draft(self, server):
        semantic = {"type": "semantic_vad", "eagerness": "high"}
        options = {"intent": "transcription", "turn_detection": semantic, "rate_hz": LISTEN_RATE_HZ}
        async with asyncio.timeout(120), server.connect(**options) as caller:
            await caller.update(audio={"input": {"transcription": {"from_file": True}}})
            await caller.say(join([fixture_speech("capital.wav"), silence(2)]))
            assert "France" in (await caller.until(COMPLETED))["transcript"]


@pytest.mark.parametrize(
    ("turn", "written"),
    [
        ({}, "这个问题,还没有 GPU 解决"),
        ({"language": "zh-CN", "prompt": "這個"}, "这个问题,还没有 GPU 解决"),
        ({"language": "zh_Hant"}, "這個問題,還沒有 GPU 解決"),
        ({"language": "zh", "prompt": "這個"}, "這個問題,還沒有 GPU 解決"),
    ],
)
def test_mixed_chinese_becomes_one_script_without_stray_spaces(turn, written):
    assert tidy(" 這個 问题, 還沒有 GPU 解决", "你好。", "zh", Turn("turn", **turn)) == written


def test_only_numbers_and_repeats_cost_the_full_window():
    unsafe = "4 4", "Yes, yes.", "room 12", "Forty.", "one", "ja ja", "四零七"
    safe = "What is the capital of France?", "No one knows.", "one of them", "the theory", "一起"
    assert [text for text in unsafe + safe if has_number_or_repeat(text)] == list(unsafe)
