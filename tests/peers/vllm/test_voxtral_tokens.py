"""The decode path against stock vLLM. The checkpoint's only tokens are blanks and whole words."""

import asyncio
import random
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio

from antiphon_engine.audio import framing
from antiphon_engine.audio.files import read_audio
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import RecogniserRestarting
from antiphon_engine.contract.parts import SegmentDraft
from antiphon_engine.voxtral.served import ServedVoxtral
from tests.support.contract_suite import LISTENING_CHECKS, TRANSCRIPTION, Subject
from tests.support.engine_caller import calling, started
from tests.support.paths import FIXTURES
from tests.support.voxtral_peer import (
    StockVllm,
    Watched,
    built_in,
    rest_of,
    transcribe,
    until_draft,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

LIMIT, SMALL_LIMIT = 320, 112
SHORT, OTHER = read_audio(FIXTURES / "capital.wav"), read_audio(FIXTURES / "weather.wav")
# As much as one request holds, which is longer than the encoder's window of 15 s.
LONG = np.resize(
    read_audio(FIXTURES / "long.wav"), framing.VOXTRAL_DEFAULT_FRAMING.max_segment_samples(LIMIT)
)


@module_fixture
async def stock(tmp_path_factory):
    server = StockVllm(LIMIT, tmp_path_factory.mktemp("stock") / "log")
    yield server
    server.kill()


@module_fixture
async def ours(stock):
    async with built_in(LIMIT) as recogniser:
        yield recogniser


@module_fixture
async def cramped():
    """A short context, and KV for two whole requests where six sessions are allowed."""
    async with built_in(SMALL_LIMIT, max_sessions=6, num_gpu_blocks_override=15) as recogniser:
        yield recogniser


@module_fixture
async def theirs(stock):
    await stock.wait()
    async with started(ServedVoxtral(stock.url, None, None, None)) as recogniser:
        yield recogniser


@module_fixture
async def long_text(ours, theirs):
    return await transcribe(theirs, LONG)


async def test_both_back_ends_give_the_same_tokens_up_to_the_limit(ours, long_text):
    assert await transcribe(ours, LONG) == long_text
    assert len(set(long_text.split())) > 50


async def test_other_audio_gives_other_tokens(ours, theirs):
    length = min(len(SHORT), len(OTHER))
    first, second = [await transcribe(theirs, pcm[:length]) for pcm in (SHORT, OTHER)]
    assert sum(a != b for a, b in zip(first.split(), second.split(), strict=False)) > 10
    assert await transcribe(ours, SHORT[:length]) == first
    assert await transcribe(ours, OTHER[:length]) == second


@pytest.mark.parametrize("samples", [1, 39, 40, 8999, 9000, 12839, 12840])
async def test_the_same_tokens_at_the_edges_of_a_frame(ours, theirs, samples):
    pcm = SHORT[4000 : 4000 + samples]
    assert await transcribe(ours, pcm) == await transcribe(theirs, pcm) != ""


async def test_the_limit_is_the_upstream_one(theirs):
    assert theirs.info.max_model_len == LIMIT


async def test_a_turn_hears_nothing_of_those_before_or_beside_it(ours):
    alone = await transcribe(ours, SHORT[:9000])
    async with ours.open_segment(Turn("abandoned")) as segment:
        segment.feed(LONG)
        await anext(segment)
    clips = [OTHER, SHORT[:9000]] * ours.max_streams
    texts = await asyncio.gather(*(transcribe(ours, pcm) for pcm in clips))
    assert set(texts[1::2]) == {alone}


async def test_a_draft_is_the_transcript_of_the_audio_so_far(ours):
    async with ours.open_segment(Turn("turn")) as segment:
        segment.feed(SHORT)
        text, draft = await until_draft(segment)
        assert draft == SegmentDraft(await transcribe(ours, SHORT), len(SHORT))
        assert text + await rest_of(segment) == draft.text


@pytest.mark.parametrize("goes_on", [False, True])
async def test_silence_before_a_pause_counts_towards_the_flush(ours, goes_on):
    quiet = np.concatenate([SHORT, np.zeros(2 * framing.TOKEN_SAMPLES, np.int16)])
    async with ours.open_segment(Turn("turn")) as segment:
        segment.feed(quiet)
        text, draft = await until_draft(segment, len(quiet) - len(SHORT))
        assert draft.text == await transcribe(ours, SHORT) != await transcribe(ours, quiet)
        if goes_on:
            segment.feed(OTHER)
        whole = await transcribe(ours, np.concatenate([quiet, OTHER])) if goes_on else draft.text
        assert text + await rest_of(segment) == whole


async def test_chunking_and_pauses_change_no_token(ours, long_text):
    async def speak(rng):
        text, at = "", 0
        async with ours.open_segment(Turn("turn")) as segment:
            while at < len(LONG):
                size = rng.choice([1, 50, 1280, rng.randrange(1, 40000)])
                segment.feed(LONG[at : at + size])
                at += size
                if rng.random() < 0.3:
                    text += (await until_draft(segment))[0]
                elif rng.random() < 0.7:
                    rng.choice([segment.pause, segment.expect_pause])()
                    # Waits for nothing: it lets the next chunk land in the middle of a flush.
                    await asyncio.sleep(rng.uniform(0, 0.05))
            return text + await rest_of(segment)

    texts = await asyncio.gather(*(speak(random.Random(seed)) for seed in range(4)))
    assert texts == [long_text] * 4


async def test_a_preempted_stream_gives_the_same_tokens(ours, cramped):
    room = cramped.max_segment_samples
    clips = [LONG[start : start + room] for start in range(0, 6 * 30000, 30000)]

    async def speak(pcm):
        async with cramped.open_segment(Turn("turn")) as segment:
            text = ""
            for chunk in np.array_split(pcm, 4):
                segment.feed(chunk)
                text += (await until_draft(segment))[0]
            return text + await rest_of(segment)

    assert cramped.kv_capacity_tokens == 2 * SMALL_LIMIT
    texts = await asyncio.gather(*map(speak, clips))
    assert cramped.link.counts["preemptions"] > 0
    assert texts == await asyncio.gather(*(transcribe(ours, pcm) for pcm in clips))


async def test_the_runner_that_gpus_use_gives_the_same_tokens(ours, monkeypatch):
    """With flushes that are taken back, and KV for only two of the three streams."""
    clips = [pcm[4000:20000] for pcm in (SHORT, OTHER, LONG)]

    async def speak(recogniser, pcm):
        async with recogniser.open_segment(Turn("turn")) as segment:
            segment.feed(pcm[:12000])
            segment.pause()
            # Its flush is under way once the audio before the pause has been reported.
            text = (await anext(segment)).text
            segment.feed(pcm[12000:])
            return text + await rest_of(segment)

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "gpu_runner_on_cpu"), prepend=":")
    async with built_in(framing.MIN_MODEL_LEN, 3, num_gpu_blocks_override=10) as recogniser:
        texts = await asyncio.gather(*(speak(recogniser, pcm) for pcm in clips))
    assert recogniser.link.counts["preemptions"] > 0
    assert texts == [await transcribe(ours, pcm) for pcm in clips]


async def test_a_long_turn_rolls_over_with_every_frame_accounted_for(cramped, stock, theirs):
    texts = []
    async with started(ServedVoxtral(stock.url, None, SMALL_LIMIT, None)) as served:
        for recogniser in map(Watched, (cramped, served)):
            async with (
                started(recogniser.cascade()) as engine,
                calling(engine, TRANSCRIPTION) as caller,
            ):
                texts.append(await caller.say("turn", LONG))
                assert engine.stats().rollovers == len(recogniser.segments) - 1 >= 4
            heard = [np.concatenate(chunks) for _, chunks in recogniser.segments]
            assert np.array_equal(np.concatenate(heard), LONG)
            steps = [segment.steps for segment, _ in recogniser.segments]
            assert steps == [framing.VOXTRAL_DEFAULT_FRAMING.total_steps(len(pcm)) for pcm in heard]
    pieces = [await transcribe(cramped, pcm) for pcm in heard]
    assert texts[0].split() == texts[1].split() == "".join(pieces).split()


@pytest.mark.parametrize("check", LISTENING_CHECKS)
@pytest.mark.parametrize("back_end", ["built_in", "served"])
async def test_contract(ours, theirs, back_end, check):
    recogniser = ours if back_end == "built_in" else theirs
    async with started(Watched(recogniser).cascade()) as engine:
        assert engine.info.gives_drafts == (recogniser is ours)
        await check(Subject(engine, (SHORT, None), (OTHER, None)))


async def test_the_death_of_the_upstream_engine_asks_for_a_replay(stock, theirs):
    """Last, because it ends the shared server."""
    async with theirs.open_segment(Turn("turn")) as segment:
        segment.feed(SHORT)
        await anext(segment)
        for child in stock.process.children(recursive=True):
            child.kill()
        with pytest.raises(RecogniserRestarting):
            await rest_of(segment)
    assert not theirs.healthy
