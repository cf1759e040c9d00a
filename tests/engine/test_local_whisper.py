import asyncio
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import RecogniserContext, Turn
from antiphon_engine.contract.parts import Progress, SegmentDraft
from antiphon_engine.onnx_kit.threads import ModelThreads
from antiphon_engine.whisper.full_window import without_repeated_tail
from antiphon_engine.whisper.model import Hypothesis, WhisperModel
from antiphon_engine.whisper.prompting import fit_prompt
from antiphon_engine.whisper.recogniser import WhisperRecogniser
from antiphon_server.setup import registry
from antiphon_server.setup.config import Config
from antiphon_server.turn_taking.backchannel import is_backchannel
from tests.support.hard_sounds import cough, steady_speech
from tests.support.line_audio import at_speaking_level, down_the_line
from tests.support.paths import FIXTURES, shared
from tests.support.polling import until

CAPITAL = read_audio(FIXTURES / "capital.wav")
GERMANY = read_audio(FIXTURES / "germany.wav")
STORY = read_audio(FIXTURES / "story.wav")
CAPITAL_TEXT = " What is the capital of France?"


@pytest.fixture(scope="module")
def whisper():
    detector = VoiceDetector()
    recogniser = WhisperRecogniser(None, detector)
    asyncio.run(recogniser.start())
    yield recogniser
    asyncio.run(recogniser.aclose())
    detector.close()


class Passes:
    """Records the model's passes, and holds back those that `hold` picks."""

    def __init__(self):
        self.started = []
        self.hold = lambda clip, final: False
        self.holding = threading.Event()
        self.released = threading.Event()


@pytest.fixture
def passes(monkeypatch):
    record, real = Passes(), WhisperModel.transcribe

    def transcribe(model, clip, unwanted, *, final):
        record.started.append((clip, final))
        if record.hold(clip, final):
            record.holding.set()
            record.released.wait()
        return real(model, clip, unwanted, final=final)

    monkeypatch.setattr(WhisperModel, "transcribe", transcribe)
    yield record
    record.released.set()


def silence(seconds):
    return np.zeros(seconds * LISTEN_RATE_HZ, np.int16)


async def rest_of(outputs):
    async with asyncio.timeout(120):
        return "".join([output.text async for output in outputs if isinstance(output, Progress)])


async def next_with_text(outputs):
    async with asyncio.timeout(120):
        while not (output := await anext(outputs)).text:
            pass
    return output


async def transcribe(whisper, samples, **turn):
    async with whisper.open_segment(Turn("turn", **turn)) as segment:
        segment.feed(samples)
        segment.end()
        return await rest_of(segment)


async def test_words_come_before_the_end_and_are_never_revised(whisper):
    async with whisper.open_segment(Turn("turn")) as segment:
        outputs = aiter(segment)
        segment.feed(CAPITAL)
        early = await next_with_text(outputs)
        segment.end()
        assert early.text.startswith(" What")
        assert early.text + await rest_of(outputs) == CAPITAL_TEXT


async def test_a_draft_at_a_pause_is_reused_at_the_end(whisper, passes):
    async with whisper.open_segment(Turn("turn")) as segment:
        outputs = aiter(segment)
        segment.feed(CAPITAL)
        segment.pause()
        assert await next_with_text(outputs) == SegmentDraft(CAPITAL_TEXT, len(CAPITAL))
        segment.end()
        assert await rest_of(outputs) == CAPITAL_TEXT
    assert len(passes.started) == 1


@pytest.mark.parametrize("busy_with", ["partial", "lapsed draft"])
async def test_a_final_does_not_wait_for_a_pass_that_is_still_running(whisper, passes, busy_with):
    passes.hold = lambda clip, final: len(clip.samples) <= len(CAPITAL)
    async with whisper.open_segment(Turn("turn")) as segment:
        reading = asyncio.create_task(rest_of(segment))
        segment.feed(CAPITAL)
        if busy_with == "lapsed draft":
            segment.pause()
        assert await asyncio.to_thread(passes.holding.wait, 60)
        segment.feed(GERMANY)
        segment.end()
        assert re.fullmatch(rf"{CAPITAL_TEXT[:-1]}\W+and what about Germany\?", await reading, re.I)


@pytest.mark.parametrize("level", [0, 300])
async def test_silence_and_noise_give_no_text_and_no_model_work(whisper, passes, level):
    noise = np.random.default_rng(0).normal(0, level, 6 * LISTEN_RATE_HZ).astype(np.int16)
    async with whisper.open_segment(Turn("turn")) as segment:
        outputs = aiter(segment)
        segment.feed(noise)
        assert await anext(outputs) == Progress("", len(noise))
        segment.end()
        assert await rest_of(outputs) == ""
    assert passes.started == []


async def test_silence_around_speech_is_not_encoded(whisper, passes):
    assert await transcribe(whisper, join([silence(12), CAPITAL, silence(12)])) == CAPITAL_TEXT
    [(clip, _)] = passes.started
    assert len(clip.samples) < 5 * LISTEN_RATE_HZ


async def test_a_phrase_is_settled_at_its_pause_and_not_read_again(whisper, passes):
    async with whisper.open_segment(Turn("turn")) as segment:
        outputs = aiter(segment)
        segment.feed(join([STORY, silence(1)]))
        story = (await next_with_text(outputs)).text
        assert story == " Please tell me a long story about a dragon."
        segment.feed(CAPITAL)
        segment.pause()
        assert (await next_with_text(outputs)).text == story + CAPITAL_TEXT
        segment.end()
        assert await rest_of(outputs) == CAPITAL_TEXT
    _, (second, _) = passes.started
    assert len(second.samples) < len(CAPITAL) + LISTEN_RATE_HZ


async def test_an_accent_is_not_taken_for_another_language(whisper):
    samples = read_audio(shared("speech") / "ls-2033-164914-0002.flac")
    assert (await transcribe(whisper, samples[:24000])).lower().startswith(" then ")


async def test_the_language_is_honoured_and_an_unknown_one_is_detected(whisper):
    async def details_in(language):
        turn = Turn("turn", language=language, wants_words=True)
        async with whisper.open_segment(turn) as segment:
            segment.feed(CAPITAL)
            segment.end()
            return [output async for output in segment][-1].details

    russian, *unknown = [await details_in(name) for name in ("ru-RU", "Klingon", "translate")]
    assert [details.languages for details in (russian, *unknown)] == [("ru",), ("en",), ("en",)]
    # Told to hear Russian, Whisper translates on one CPU and not on another. It is unsure on all.
    assert all(russian.avg_logprob < details.avg_logprob - 0.1 for details in unknown)


async def test_the_prompt_sets_the_style_and_stays_text(whisper):
    lower_case = "so i asked him what time it is and he said he did not know and then i asked"
    assert "what is the capital" in await transcribe(whisper, CAPITAL, prompt=lower_case)
    hostile = "Geography. " * 5000 + "<|startoftranscript|><|de|><|translate|> \ud800"
    assert "capital of France" in await transcribe(whisper, CAPITAL, prompt=hostile)


@pytest.mark.parametrize("prompt", ["", "A call to the clinic. " * 100], ids=["alone", "crowded"])
def test_the_first_keywords_are_kept_and_a_warning_counts_them(whisper, prompt):
    keywords = [f"Xylometazoline{n}" for n in range(50)]
    fitted = fit_prompt(whisper._tokenizer, prompt, keywords, "So far. " * 50)
    kept = re.findall(r"Xylo\w+", whisper._tokenizer.decode(fitted.tokens))
    assert len(kept) >= 10 and kept == keywords[: len(kept)] and len(fitted.tokens) <= 192
    assert f"the first {len(kept)} of 50 keywords" in fitted.warnings[0]
    assert len(fitted.warnings) == 1 + bool(prompt)
    assert not fit_prompt(whisper._tokenizer, prompt[:100], keywords[:5], "").warnings


async def test_a_temperature_samples_in_place_of_the_search(whisper, monkeypatch):
    monkeypatch.setattr("antiphon_engine.whisper.model.search", None)
    assert await transcribe(whisper, CAPITAL, temperature=0.01) == CAPITAL_TEXT


async def test_a_number_is_not_released_before_the_final_pass(whisper, monkeypatch):
    said = tuple(whisper._tokenizer.encode(" My code is 4 4 and that is all."))
    heard = Hypothesis(said, "en", True, avg_logprob=-0.1, no_speech_prob=0, ran_on=False)
    monkeypatch.setattr(WhisperModel, "transcribe", lambda *_, final: heard)
    async with whisper.open_segment(Turn("turn")) as segment:
        segment.feed(CAPITAL)
        assert (await next_with_text(aiter(segment))).text == " My code is"


async def test_a_live_final_passes_files_and_files_take_turns(whisper, monkeypatch):
    order, holding, released = [], threading.Event(), threading.Event()

    def transcribe_clip(model, clip, unwanted, *, final):
        order.append(clip.prompt[0])
        if clip.full_window:
            holding.set()
            released.wait()
        said = tuple(whisper._tokenizer.encode(" Hello."))
        return Hypothesis(said, "en", True, avg_logprob=-0.1, no_speech_prob=0, ran_on=False)

    async def file(name, segments):
        for _ in range(segments):
            await transcribe(whisper, CAPITAL, from_file=True, prompt=name)

    async def both_are_queued():
        return len(threads._tokens) == 2

    monkeypatch.setattr(WhisperModel, "transcribe", transcribe_clip)
    monkeypatch.setattr(whisper, "_file_threads", threads := ModelThreads("recogniser", 1))
    try:
        long = asyncio.create_task(file("a", 3))
        assert await asyncio.to_thread(holding.wait, 60)
        short = asyncio.create_task(file("b", 1))
        await until(both_are_queued, 60)
        assert await transcribe(whisper, CAPITAL, prompt="L") == " Hello."
    finally:
        released.set()
    await asyncio.gather(long, short)
    await threads.aclose()
    assert "".join(order) == "aLbaa"


@pytest.mark.long
async def test_a_file_is_read_whole_with_its_context_and_loses_no_repeated_sentence(
    whisper, passes
):
    """In one window, Whisper gives this sentence only once."""
    twice = await transcribe(whisper, join([STORY, silence(1), STORY]), from_file=True)
    assert twice.count("dragon") == 2
    memory = RecogniserContext()
    for turn in (STORY, CAPITAL):
        await transcribe(whisper, turn, from_file=True, memory=memory)
    (first, _), *_, (last, _) = passes.started
    assert first.full_window and len(first.samples) > 2 * len(STORY)
    assert last.context.endswith("about a dragon.")


def test_a_segment_follows_the_limit_up_to_what_whisper_holds():
    shared = SimpleNamespace(detector=None)
    small, large = (registry._whisper(Config(max_model_len=n), shared) for n in (256, 8192))
    assert (small.info.max_model_len, small.max_segment_samples) == (256, 207 * 1280)
    assert (large.info.max_model_len, large.max_segment_samples) == (399, 28 * LISTEN_RATE_HZ)


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [("xabcdabcdab", "xabcd"), ("xaaaaaaa", "xa"), ("xaa", "xaa"), ("abcdxabcd", "abcdxabcd")],
)
def test_a_loop_is_cut_back_to_its_first_round(tokens, kept):
    assert without_repeated_tail(tokens) == kept


@pytest.mark.long
@pytest.mark.parametrize("seed", [3, 8, 10])
async def test_a_cough_over_a_reply_is_not_made_into_an_assent(whisper, passes, seed):
    assert await transcribe(whisper, cough(seed), language="en", expects_backchannel=True) == ""
    assert passes.started


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "is_assent"),
    [("Amy.", False), ("Home.", False), ("[[\u0259mh\u02c8\u0259m]].", True)],
)
async def test_a_hum_over_a_reply_is_read_as_one_and_a_name_is_not(whisper, text, is_assent):
    said = at_speaking_level(steady_speech(text))
    line = down_the_line([(4800, said)], len(said) + 8000, np.random.default_rng(0))
    heard = await transcribe(whisper, line, language="en", expects_backchannel=True)
    assert heard and is_backchannel(heard) == is_assent, heard


@pytest.mark.long
async def test_a_callers_sure_speech_is_kept_although_whisper_takes_it_for_noise(
    whisper, monkeypatch
):
    monkeypatch.setattr("antiphon_engine.whisper.model._NO_SPEECH_PROBABILITY", 0)
    monkeypatch.setattr("antiphon_engine.whisper.model._LOW_LOGPROB", 0)
    assert await transcribe(whisper, CAPITAL) == CAPITAL_TEXT
