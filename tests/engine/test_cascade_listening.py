import asyncio
import contextlib
import gc
import itertools
import time
import weakref

import numpy as np
import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.cascade import Cascade, Deadlines
from antiphon_engine.contract.engine import Draft, Transcript
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting, StartupError
from antiphon_engine.contract.parts import Progress
from antiphon_engine.contract.turn_audio import Pause, PauseHint
from antiphon_engine.sim import build_simulator
from tests.support.engine_caller import calling, send, started
from tests.support.scripted_parts import (
    HANG,
    ScriptedRecogniser,
    ScriptedSegment,
    ScriptedVoice,
    detector,
)
from tests.support.sim_speech import WORD_S, silence, speech, words

DIED = RecogniserRestarting("It died.")
CACHE_FULL = Progress("", 0, cache_is_full=True)
BRIEF = Deadlines(stall_s=0.05, restart_s=0.05)


def cascade(recogniser, deadlines=None):
    return Cascade("test", recogniser, None, None, detector(), deadlines=deadlines)


def simulator(max_model_len=None, **options):
    return started(build_simulator(max_model_len, None, {"step_ms": 0, **options}, detector()))


def hiss(samples, level=3000, seed=0):
    return np.random.default_rng(seed).integers(-level, level, samples, np.int16)


async def test_a_hint_of_a_pause_reaches_the_segment_in_its_place():
    recogniser = ScriptedRecogniser()
    async with calling(cascade(recogniser)) as caller:
        turn, listening = caller.open_turn("t")
        for item in (PauseHint(), hiss(700), PauseHint(), hiss(300)):
            turn.put(item)
        turn.end()
        await listening
    assert [segment.hints_at_samples for segment in recogniser.segments] == [[700]]


@pytest.mark.parametrize("seed", range(12))
async def test_each_sample_is_in_one_segment_and_chunking_does_not_move_the_cuts(seed):
    rng = np.random.default_rng(seed)
    limit = int(rng.integers(19_200, 250_000))
    levels = rng.choice([1, 40, 3000, 32_767], 40)
    audio = join([hiss(int(rng.integers(1, 30_000)), level, seed) for level in levels])
    pauses = set(rng.integers(1, len(audio), seed % 4).tolist())
    lengths = []
    for chunk_count in (0, 700):
        edges = sorted([0, *pauses, *rng.integers(0, len(audio), chunk_count), len(audio)])
        recogniser = ScriptedRecogniser(max_segment_samples=limit)
        async with calling(cascade(recogniser)) as caller:
            turn, listening = caller.open_turn("t")
            for start, end in itertools.pairwise(edges):
                turn.put(audio[start:end])
                if end in pauses:
                    turn.put(Pause())
            turn.end()
            await listening
        assert caller.outcome("t") == ""
        assert np.array_equal(join([segment.audio for segment in recogniser.segments]), audio)
        lengths.append([len(segment.audio) for segment in recogniser.segments])
        assert 0 < min(lengths[-1]) <= max(lengths[-1]) <= limit
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize(("samples", "segments"), [(0, 0), (160_000, 1), (160_001, 2)])
async def test_a_turn_takes_only_the_segments_it_needs(samples, segments):
    recogniser = ScriptedRecogniser()
    async with calling(cascade(recogniser)) as caller:
        await caller.say("t", hiss(samples))
    assert len(recogniser.segments) == segments


async def test_the_cut_prefers_a_pause_in_noise_to_a_brief_dead_stop():
    recogniser = ScriptedRecogniser()
    parts = [hiss(100_000), hiss(4800, level=500), hiss(30_000), silence(0.06), hiss(60_000)]
    async with calling(cascade(recogniser)) as caller:
        await caller.say("t", join(parts))
    assert 100_000 < len(recogniser.segments[0].audio) < 104_800


@pytest.mark.parametrize(("pause_at", "is_cut_there"), [(90_000, True), (30_000, False)])
async def test_only_a_late_pause_marker_ends_the_segment(pause_at, is_cut_there):
    recogniser = ScriptedRecogniser()
    async with calling(cascade(recogniser)) as caller:
        turn, listening = caller.open_turn("t")
        for item in (hiss(pause_at), Pause(), hiss(140_000)):
            turn.put(item)
        turn.end()
        await listening
    assert (len(recogniser.segments[0].audio) == pause_at) == is_cut_there


@pytest.mark.parametrize("max_model_len", [64, 100, 512])
async def test_unbroken_speech_gives_every_word_once(max_model_len):
    async with simulator(max_model_len) as engine, calling(engine) as caller:
        assert await caller.say("t", speech(words(300))) == words(300)
        assert engine.stats().rollovers >= 3


@pytest.mark.parametrize(
    ("texts", "joined"),
    [
        ([" One.", "Two", " three"], "One. Two three"),
        (["one ", " two", ""], "one two"),
        ([" ", "", " two"], "two"),
        (["你好。", "世界", "hello"], "你好。世界 hello"),
    ],
)
async def test_segments_are_spaced_as_their_script_demands(texts, joined):
    recogniser = ScriptedRecogniser(*([Progress(text, 1)] for text in texts))
    async with calling(cascade(recogniser)) as caller:
        assert await caller.say("t", silence(14)) == joined


async def test_a_draft_holds_the_whole_turn_across_rollovers():
    audio = speech(words(30))
    async with simulator(100) as engine, calling(engine) as caller:
        turn, _ = caller.open_turn("t")
        await send(turn, audio)
        turn.put(Pause())
        assert await caller.wait_for(Draft) == Draft("t", words(30), len(audio))


async def test_fast_audio_waits_for_a_slow_recogniser_and_none_is_lost():
    gate = asyncio.Event()
    recogniser = ScriptedRecogniser([Progress("slow", 1), gate])
    engine = cascade(recogniser)
    async with calling(engine) as caller:
        saying = caller.spawn(caller.say("t", silence(100)))
        await caller.wait_for(Transcript)
        await recogniser.segments[0].ended.wait()
        for _ in range(100):
            await asyncio.sleep(0)
        assert not saying.done()
        assert 10 < engine.stats().lag_s < 21
        gate.set()
        assert await saying == "slow"
    assert sum(len(segment.audio) for segment in recogniser.segments) == 1_600_000


@pytest.mark.parametrize("ending", ["committed", "cleared", "failed"])
async def test_audio_is_freed_without_waiting_for_the_garbage_collector(ending):
    options = {"fault": "no_final", "deadline_s": 0.05} if ending == "failed" else {}
    chunks = [speech(words(3)) for _ in range(20)]
    alive = [weakref.ref(chunk) for chunk in chunks]
    gc.disable()
    try:
        async with simulator(100, **options) as engine, calling(engine) as caller:
            turn, listening = caller.open_turn("t")
            while chunks:
                turn.put(chunks.pop(0))
            await caller.wait_for(Transcript)
            listening.cancel() if ending == "cleared" else turn.end()
            await asyncio.wait([listening])
            await asyncio.sleep(0)
            # The frame that was cancelled may hold the chunk that it had in hand.
            assert sum(chunk() is not None for chunk in alive) <= 2
    finally:
        gc.enable()


async def test_a_burst_of_turns_takes_two_slots_at_most():
    gate = asyncio.Event()
    recogniser = ScriptedRecogniser(*[[Progress("a", 1), gate]] * 6)
    async with calling(cascade(recogniser)) as caller:
        turns = [caller.spawn(caller.say(str(n), silence(1))) for n in range(6)]
        await caller.wait_for(Transcript, "1")
        assert len(recogniser.segments) == 2
        gate.set()
        assert await asyncio.gather(*turns) == ["a"] * 6


@pytest.mark.parametrize(("max_model_len", "after_s"), [(None, 0), (None, 3), (100, 0), (64, 0)])
async def test_blanks_over_speech_get_one_restart_with_the_audio_replayed(max_model_len, after_s):
    # A small context spreads the blank stretch over several requests.
    requests = {None: 1, 100: 1, 64: 2}[max_model_len]
    faulty = simulator(max_model_len, fault="blanks", fault_after_s=after_s, fault_count=requests)
    async with faulty as engine, calling(engine) as caller:
        assert await caller.say("t", speech(words(40))) == words(40)
        assert engine.stats().blank_restarts == 1


@pytest.mark.parametrize("blank_s", [2, 4, 8])
async def test_a_turn_that_ends_in_blanks_gets_its_last_words(blank_s):
    said = words(10 + round(blank_s / WORD_S))
    async with simulator(fault="blanks", fault_after_s=4, fault_count=1) as engine:
        async with calling(engine) as caller:
            assert await caller.say("t", speech(said)) == said


async def test_a_model_that_goes_blank_at_the_same_age_every_time_still_gives_every_word():
    async with simulator(fault="blanks", fault_after_s=4) as engine, calling(engine) as caller:
        assert await caller.say("t", speech(words(60))) == words(60)
        assert engine.stats().blank_restarts >= 5


async def test_text_after_a_long_blank_does_not_hide_it_and_the_frames_are_not_the_same():
    audio, word = speech(words(25)), round(WORD_S * 16_000)
    gate = asyncio.Event()
    late = [Progress(" one", word, word), gate, Progress(" lost", len(audio), len(audio))]
    recogniser = ScriptedRecogniser(late, [Progress(" the rest", len(audio))])
    async with calling(cascade(recogniser)) as caller:
        turn, listening = caller.open_turn("t")
        turn.put(audio)
        turn.end()
        await caller.wait_for(Transcript)
        await recogniser.segments[0].ended.wait()
        gate.set()
        await listening
    assert caller.outcome("t") == "one the rest"
    shift, rest = np.split(recogniser.segments[1].audio, [640])
    assert not shift.any() and np.array_equal(rest, audio[-len(rest) :])
    assert word - 960 <= len(audio) - len(rest) <= word, "it is cut in the gap after the word"


async def test_a_draft_after_a_restart_names_the_callers_own_place():
    audio = speech(words(25))
    async with simulator(fault="blanks", fault_after_s=2, fault_count=1) as engine:
        async with calling(engine) as caller:
            turn, _ = caller.open_turn("t")
            await send(turn, audio)
            turn.put(Pause())
            assert await caller.wait_for(Draft) == Draft("t", words(25), len(audio))


@pytest.mark.parametrize("max_model_len", [None, 100])
async def test_blanks_after_the_restart_fail_the_turn_before_it_is_committed(max_model_len):
    async with simulator(max_model_len, fault="blanks") as engine, calling(engine) as caller:
        turn, listening = caller.open_turn("t")
        await send(turn, speech(words(40)))
        await listening
        assert caller.outcome("t").code == "transcription_blank"
        assert engine.stats().blank_restarts == 1


async def test_speech_that_a_restart_does_not_recover_is_reported():
    async with simulator(fault="blanks") as engine, calling(engine) as caller:
        assert await caller.say("t", join([silence(2), speech(words(8))])) == ""
    [gap] = caller.events[-1].details.gaps
    assert (gap.start_s, gap.end_s) == pytest.approx((2, 5.2), abs=0.6)


@pytest.mark.parametrize("kind", ["silence", "hiss", "short speech"])
async def test_blanks_are_no_fault_without_enough_speech(kind):
    audio = {
        "silence": silence(60),
        "hiss": hiss(240_000, level=200),
        "short speech": join([speech(words(1)), silence(20)]),
    }[kind]
    async with simulator(fault="blanks") as engine, calling(engine) as caller:
        assert await caller.say("t", audio) == ""
        assert engine.stats().blank_restarts == 0


async def test_a_missing_final_fails_the_turn_and_the_next_one_works():
    recogniser = ScriptedRecogniser([HANG], [Progress("fine", 1)])
    async with calling(cascade(recogniser, BRIEF)) as caller:
        assert (await caller.say("t", silence(1))).code == "transcription_timeout"
        assert await caller.say("next", silence(1)) == "fine"


@pytest.mark.parametrize("said_s", [1, 20])
async def test_a_full_cache_makes_segments_short_for_a_while_and_loses_no_sample(said_s):
    is_fed = asyncio.Event()
    script = [Progress("one", 1), is_fed, CACHE_FULL, Progress(" two", 2)]
    recogniser = ScriptedRecogniser(script, max_segment_samples=1_248_000)
    audio = hiss(100 * 16_000)
    async with calling(cascade(recogniser)) as caller:
        turn, listening = caller.open_turn("t")
        turn.put(audio[: said_s * 16_000])
        await caller.wait_for(Transcript)
        caller.events.clear()
        asyncio.get_running_loop().call_soon(is_fed.set)
        await caller.wait_for(Transcript)
        await send(turn, audio[said_s * 16_000 :])
        turn.end()
        await listening
    assert np.array_equal(join([segment.audio for segment in recogniser.segments]), audio)
    first_s, *short_s, last_s = (len(segment.audio) / 16_000 for segment in recogniser.segments)
    assert max(5, said_s) <= first_s <= max(5, said_s) + 5
    assert len(short_s) >= 2 and all(5 <= seconds <= 10 for seconds in short_s) and last_s > 30


async def test_waiting_for_a_full_cache_is_no_stall():
    class Queued(ScriptedSegment):
        async def __aiter__(self):
            await self.ended.wait()
            until_s = time.monotonic() + 4 * BRIEF.stall_s
            while time.monotonic() < until_s:
                yield CACHE_FULL
                await asyncio.sleep(0)
            yield Progress("late", len(self.audio))

    recogniser = ScriptedRecogniser()
    recogniser.open_segment = lambda *_: contextlib.nullcontext(Queued([]))
    async with calling(cascade(recogniser, BRIEF)) as caller:
        assert await caller.say("t", hiss(16_000)) == "late"


async def test_a_stall_in_mid_turn_fails_it_and_frees_the_sender():
    async with calling(cascade(ScriptedRecogniser([HANG]), BRIEF)) as caller:
        turn, listening = caller.open_turn("t")
        await send(turn, hiss(96_000))
        await listening
        await send(turn, silence(60))
    assert caller.outcome("t").code == "transcription_timeout"


async def test_a_caller_who_idles_or_stops_reading_is_no_stall():
    recogniser = ScriptedRecogniser([Progress("one", 16_000), Progress(" two", 16_000)])
    async with calling(cascade(recogniser, BRIEF)) as caller:
        turn, listening = caller.open_turn("t")
        turn.put(silence(2))
        await asyncio.sleep(4 * BRIEF.stall_s)
        turn.end()
        await listening
        assert caller.outcome("t") == "one two"

        recogniser.scripts.append([Progress("three", 1)])
        caller.reading.clear()
        saying = caller.spawn(caller.say("unread", silence(1)))
        await asyncio.sleep(4 * BRIEF.stall_s)
        caller.reading.set()
        assert await saying == "three"


@pytest.mark.parametrize(
    ("replay", "transcript"),
    [
        (["I", " like", " ice", " cream", " a", " lot"], "I like ice cream a lot"),
        (["I", " like,", " Ice", " cream", " a", " lot"], "I like ice cream a lot"),
        (["Um,", " I", " like", " ice", " cream", " a lot"], "I like ice cream a lot"),
        (["", "Like", " ice", " cream", " a", " lot"], "I like ice cream a lot"),
        (["I", " like", " nice", " cream", " a", " lot"], "I like ice cream a lot"),
        (["Aye like ice cream"], "I like ice cream"),
        (["I"], "I like ice"),
    ],
)
async def test_a_replay_repeats_no_word_even_if_the_model_changes_its_mind(replay, transcript):
    def script(texts):
        return [Progress(text, 1280 * step) for step, text in enumerate(texts, 1)]

    recogniser = ScriptedRecogniser([*script([" I", " like", " ice"]), DIED], script(replay))
    audio = hiss(20_000)
    async with calling(cascade(recogniser)) as caller:
        assert await caller.say("t", audio) == transcript
    assert np.array_equal(recogniser.segments[1].audio, audio)


async def test_every_open_turn_survives_the_engines_death():
    async with (
        simulator(200, fault="die", fault_after_s=3, fault_count=1, restart_s=0.01) as engine,
        calling(engine) as a,
        calling(engine) as b,
    ):
        said = words(50), words(20, start=9)
        heard = await asyncio.gather(a.say("t", speech(said[0])), b.say("t", speech(said[1])))
        assert tuple(heard) == said
        assert engine.stats().engine_restarts == 1


async def test_a_recogniser_that_stays_dead_or_keeps_dying_fails_the_turn():
    recogniser = ScriptedRecogniser(*[[DIED]] * 4)
    async with calling(cascade(recogniser, Deadlines(restart_s=0.05))) as caller:
        assert (await caller.say("dying", silence(1))).code == "engine_restarting"
        recogniser.is_back.clear()
        assert (await caller.say("dead", silence(1))).code == "engine_unavailable"


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (BackendError("refused", "No."), "refused"),
        (KeyError("private words"), "engine_error"),
        (TimeoutError(), "engine_error"),
        (None, "transcription_cut_short"),
    ],
)
async def test_a_fault_fails_only_its_own_turn(step, code):
    engine = cascade(ScriptedRecogniser([step], [Progress("fine", 1)]))
    async with calling(engine) as caller:
        turn, listening = caller.open_turn("t")
        turn.put(silence(1))
        await listening
        assert caller.outcome("t").code == code
        assert "private" not in caller.outcome("t").message
        assert await caller.say("next", silence(1)) == "fine"
    assert engine.stats().open_requests == 0


async def test_a_part_that_cannot_start_gives_its_own_error_and_all_parts_close():
    class Broken(ScriptedVoice):
        async def start(self):
            raise StartupError("No voice.")

    recogniser, voice = ScriptedRecogniser(), Broken()
    engine = Cascade("test", recogniser, None, voice, detector())
    with pytest.raises(StartupError, match="No voice"):
        async with started(engine):
            pass
    assert recogniser.is_closed and voice.is_closed and not engine.healthy
