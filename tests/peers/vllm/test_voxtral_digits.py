"""Real speech becomes the right words: the trained fixture on real vLLM, with digits that it has
never heard."""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytest_asyncio

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING, Framing
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import Progress
from antiphon_engine.voxtral.served import ServedVoxtral
from tests.support.contract_suite import TRANSCRIPTION
from tests.support.digit_callers import error_rate, say_at_once, say_in_groups
from tests.support.digits import lay_out_as_published
from tests.support.engine_caller import calling, started
from tests.support.paths import FIXTURES
from tests.support.server import COMPLETED, DELTA, FAILED, serving
from tests.support.spoken_digits import DigitString, digit_strings, read_recordings, voiced
from tests.support.voxtral_peer import (
    CPU_ENV,
    DEADLINE_S,
    VLLM_ARGS,
    StockVllm,
    Watched,
    built_in,
    python,
    rest_of,
    transcribe,
    until_draft,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

MODEL = FIXTURES / "voxtral-digits"
MOST_WRONG = 0.03
SESSIONS = 12
SLOW = Framing.with_delay(960)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return read_recordings(lay_out_as_published(tmp_path_factory.mktemp("recordings")))


@pytest.fixture(scope="module")
def strings(recordings):
    """All 300 digits of the test split."""
    return digit_strings(recordings, 10)


@module_fixture
async def stock(tmp_path_factory):
    server = StockVllm(1024, tmp_path_factory.mktemp("stock") / "log", MODEL)
    yield server
    server.kill()


@module_fixture
async def ours(stock):
    """With no memory named, as by default."""
    memory = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.2}
    async with built_in(1024, SESSIONS, model=MODEL, **memory) as recogniser:
        yield recogniser


@module_fixture
async def server(ours):
    async with serving(engine=Watched(ours).cascade()) as server:
        yield server


@pytest_asyncio.fixture(scope="class", loop_scope="module")
async def cramped():
    """A longer delay, 4.6 s of speech a request, and KV for two requests of the six."""
    small = {"model": MODEL, "delay_ms": SLOW.delay_ms, "num_gpu_blocks_override": 15}
    async with built_in(112, 6, **small) as recogniser:
        yield recogniser


def assert_right(strings, heard):
    mistakes = [(s.text, text) for s, text in zip(strings, heard, strict=True) if s.text != text]
    print(f"{error_rate(strings, heard):.2%} wrong: {mistakes}")
    assert error_rate(strings, heard) <= MOST_WRONG, mistakes


@pytest.mark.parametrize("server_vad", [False, True])
async def test_the_decode_path_hears_the_test_split(server, strings, server_vad):
    assert_right(strings, await say_in_groups(server.url, strings, 10, server_vad=server_vad))
    assert await server.metric("antiphon_end_tokens_total") == 0


async def test_stock_vllm_hears_the_test_split(stock, strings):
    await stock.wait()
    async with serving(
        "--engine", "voxtral", "--vllm-url", stock.url, "--transcribe-only"
    ) as server:
        assert_right(strings, await say_in_groups(server.url, strings, 4))


async def test_a_turn_cut_at_its_last_voiced_sample_needs_the_flush(server, ours, recordings):
    cut = [DigitString(s.text, voiced(s.samples)) for s in digit_strings(recordings, 2)[::4]]
    heard = await say_in_groups(server.url, cut, 10)
    assert_right(cut, heard)

    async def without_flush(pcm):
        async with asyncio.timeout(DEADLINE_S), ours.open_segment(Turn("turn")) as segment:
            segment.feed(pcm)
            text, last_heard = (
                "",
                VOXTRAL_DEFAULT_FRAMING.samples_heard(
                    VOXTRAL_DEFAULT_FRAMING.steps_ready(len(pcm))
                ),
            )
            while (output := await anext(segment)).decoded_samples < last_heard:
                text += output.text
            return text + output.text

    whole = [s for s, text in zip(cut, heard, strict=True) if s.text == text]
    long_enough = [s for s in whole if VOXTRAL_DEFAULT_FRAMING.steps_ready(len(s.samples))]
    for string in long_enough:
        assert len((await without_flush(string.samples)).split()) < 2, string.text
    assert len(long_enough) > 30


async def test_flushes_in_mid_word_are_taken_back(ours, strings):
    async def with_pauses(pcm):
        async with ours.open_segment(Turn("turn")) as segment:
            text, drafts = "", []
            for chunk in np.array_split(pcm, 7):
                segment.feed(chunk)
                before, draft = await until_draft(segment)
                text, drafts = text + before, [*drafts, draft.text]
            text += await rest_of(segment)
            assert drafts[-1] == text != drafts[0]
            return text.strip()

    some = strings[::3]
    heard = await asyncio.gather(*(with_pauses(string.samples) for string in some))
    assert_right(some, heard)
    plain = await asyncio.gather(*(transcribe(ours, string.samples) for string in some))
    assert heard == [text.strip() for text in plain]


class Stepped(Watched):
    """Also keeps each step's text, pads included, so that a word a step early or late shows."""

    @contextlib.asynccontextmanager
    async def open_segment(self, *args):
        async with super().open_segment(*args) as segment:
            segment.texts, take_step = [], segment.take_step
            segment.take_step = lambda text: (segment.texts.append(text), take_step(text))
            yield segment


async def test_guessed_pads_give_the_tokens_of_stock_vllms_single_steps(stock, recordings):
    """Turns roll over at the end of their context. Trials and drafts are taken back in mid-word,
    and the cache has room for two of the four requests."""

    async def with_drafts(recogniser, pcm):
        async with recogniser.open_segment(Turn("turn")) as segment:
            for chunk in np.array_split(pcm[: recogniser.max_segment_samples], 5):
                segment.feed(chunk[:-2000])
                segment.expect_pause()
                await anext(segment)
                segment.feed(chunk[-2000:])
                await until_draft(segment)
            await rest_of(segment)

    said = [string.samples for string in digit_strings(recordings, 20)[:4]]
    async with built_in(112, 4, model=MODEL, num_gpu_blocks_override=15) as recogniser:
        guessing = Stepped(recogniser)
        await asyncio.gather(*(with_drafts(guessing, pcm) for pcm in said))
        assert recogniser.link.counts["preemptions"] > 0
        async with started(guessing.cascade()) as engine, calling(engine, TRANSCRIPTION) as caller:
            await caller.say("turn", said[0])
            assert engine.stats().rollovers > 0
    await stock.wait()
    async with started(ServedVoxtral(stock.url, None, None, None)) as served:
        stepping = Stepped(served)
        for segment, chunks in guessing.segments:
            await transcribe(stepping, np.concatenate(chunks))
            assert segment.texts == stepping.segments[-1][0].texts
            assert segment.texts.count("") > len(segment.texts) / 2


class TestCramped:
    async def test_long_turns_roll_over_and_are_preempted_with_no_word_lost(
        self, cramped, recordings
    ):
        long = digit_strings(recordings, 50)
        async with serving(engine=Watched(cramped).cascade()) as server:
            assert_right(long, await say_at_once(server.url, long))
            assert await server.metric("antiphon_rollovers_total") >= 4 * len(long)
        assert cramped.link.counts["preemptions"] > 0

    async def test_words_are_timed_on_the_sessions_clock_through_rollovers(
        self, cramped, recordings
    ):
        said = [r for r in recordings if r.speaker == "jackson"][::2]
        parts = [part for r in said for part in (np.zeros(3200, np.int16), voiced(r.samples))]
        edges_s = 1 + np.cumsum([len(part) for part in parts]) / 16_000
        async with (
            serving(engine=Watched(cramped).cascade()) as server,
            server.connect(turn_detection=None, rate_hz=16_000) as caller,
        ):
            await caller.update(audio={"input": {"transcription": {"word_times": True}}})
            await caller.transcribe(np.zeros(16_000, np.int16))
            await caller.transcribe(np.concatenate(parts))
            assert await server.metric("antiphon_rollovers_total") >= 2
        timed = caller.all(COMPLETED)[1]["words"]
        assert len(timed) == len(said)
        for edge, truth_s in (("start", edges_s[::2]), ("end", edges_s[1::2])):
            errors_s = np.abs([word[edge] for word in timed] - truth_s)
            print(f"{edge}: median {np.median(errors_s):.3f} s, worst {errors_s.max():.3f} s")
            assert np.median(errors_s) <= (0.12 if edge == "end" else 0.2)

    async def test_the_delay_moves_the_words_and_not_their_times(self, ours, cramped, recordings):
        string = digit_strings(recordings, 3)[0]
        samples = np.concatenate([string.samples, np.zeros(20_000, np.int16)])
        ends = []
        for recogniser, framing in ((ours, VOXTRAL_DEFAULT_FRAMING), (cramped, SLOW)):
            async with recogniser.open_segment(Turn("turn")) as segment:
                segment.feed(samples)
                segment.end()
                words = [o async for o in segment if isinstance(o, Progress) and o.text]
            assert "".join(word.text for word in words) == f" {string.text}"
            lag_ms = (words[-1].decoded_samples - len(voiced(string.samples))) / 16
            assert framing.delay_ms < lag_ms < framing.delay_ms + 400
            ends.append(words[-1].words_end_samples)
        assert ends == pytest.approx([len(voiced(string.samples))] * 2, abs=2000)


async def test_a_cache_in_8_bits_holds_twice_the_turns_and_hears_the_test_split(strings):
    """Weights in 8 bits need a GPU: the CPU build's `static_scaled_fp8_quant` is an empty name."""
    cache = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 16 << 20}
    in_8_bits = built_in(256, model=MODEL, **cache)
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        with pytest.raises(StartupError, match="FP8 KV cache on CPU requires x86 with AVX-512"):
            await in_8_bits.__aenter__()
        return
    async with in_8_bits as recogniser:
        # In 16 bits it holds 7.
        assert recogniser.link.description["kv_streams"] >= 14
        heard = await asyncio.gather(*(transcribe(recogniser, s.samples) for s in strings))
    assert_right(strings, [text.strip() for text in heard])


async def test_max_sessions_takes_only_the_memory_that_it_needs(ours):
    assert SESSIONS <= ours.link.description["kv_streams"] <= SESSIONS + 2


async def test_an_engine_lost_in_mid_turn_loses_no_word(server, ours, strings):
    string = strings[7]
    first, second = np.array_split(string.samples, 2)
    async with server.connect(turn_detection=None, rate_hz=16_000) as caller:
        expected = await caller.transcribe(string.samples)
        await caller.say(first)
        await caller.until(DELTA)
        for child in psutil.Process().children():
            if "antiphon_engine.voxtral.decode" in child.cmdline():
                child.kill()
        await caller.say(second)
        await caller.send("input_audio_buffer.commit")
        final = await caller.until(COMPLETED, FAILED, deadline_s=DEADLINE_S)
    assert final.get("transcript") == expected == string.text
    assert ours.restarts == 1


async def test_doctor_hears_the_fixtures_own_speech_at_the_longest_delay():
    flags = ["--engine", "voxtral", "--transcribe-only", "--model", MODEL, "--delay-ms", "2400"]
    flags += ["--port", "0", "--vllm-args", json.dumps(VLLM_ARGS), "--listen", MODEL / "speech"]
    command = [python(), "-m", "antiphon_server", "doctor", *flags]
    options = {"capture_output": True, "text": True, "env": os.environ | CPU_ENV}
    done = await asyncio.to_thread(subprocess.run, command, timeout=DEADLINE_S, **options)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
