"""The engine, in this process, against vLLM-Omni's real session stack."""

import asyncio
import base64
import hashlib
import io
from contextlib import AsyncExitStack

import numpy as np
import pytest
import soundfile

from antiphon_engine.contract.engine import (
    Failed,
    Message,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyRequest,
    ReplyStarted,
    SessionSetup,
    Tool,
)
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_engine.minicpm import dialogue
from tests.peers.omni.omni import loud, script, sounds
from tests.support.contract_suite import LISTENING_CHECKS, REPLYING_CHECKS, Subject
from tests.support.engine_caller import calling, send
from tests.support.images import picture
from tests.support.sim_speech import silence, speech, words

ANSWER = ReplyRequest()


def scripted(engine, **fields):
    return calling(engine, SessionSetup(instructions=script(**fields)))


def digests(*images):
    return [hashlib.sha256(image.encode()).hexdigest() for image in images]


@pytest.mark.parametrize("check", LISTENING_CHECKS + REPLYING_CHECKS)
async def test_contract(engine, check):
    first, second = words(6), words(4, start=20)
    await check(Subject(engine, (speech(first), first), (speech(second), second)))


async def test_the_transcriber_gives_the_words_of_a_turn_that_the_model_hears(engine, omni):
    async with calling(engine) as caller:
        assert await caller.say("t", speech(words(4))) == words(4)
        await omni.wait_for_units(2)
    heard = np.concatenate([unit["pcm"] for unit in await omni.units()])
    assert np.array_equal(heard, np.concatenate([speech(words(4)), silence(0.4)]))


async def test_a_transcription_session_takes_no_upstream_slot(engine, omni):
    async with calling(engine, SessionSetup(wants_replies=False)) as caller:
        assert await caller.say("t", speech(words(4))) == words(4)
    assert await omni.sessions() == []


@pytest.mark.parametrize("seconds", [0.3, 2])
async def test_a_model_that_keeps_listening_resolves_the_request(engine, omni, seconds):
    async with scripted(engine, reply_units=0) as caller:
        assert await caller.ask("before_any_audio", ANSWER) == [ReplyDeclined("before_any_audio")]
        await caller.say("t", loud(seconds))
        assert await caller.ask("r", ANSWER) == [ReplyDeclined("r")]
        assert len(await omni.units()) == np.ceil(seconds) + 3


async def test_a_reply_whose_first_units_make_no_sound_still_comes(engine):
    async with scripted(engine, reply_units=3, soundless_units=[2, 3]) as caller:
        await caller.say("t", loud(1))
        assert isinstance((await caller.ask("r", ANSWER))[-1], ReplyEnded)
    assert caller.text("r") == "1.3 "


async def test_a_reply_that_ends_with_no_sound_at_all_counts_as_listening(engine):
    async with scripted(engine, soundless_units=[2, 3]) as caller:
        await caller.say("t", loud(1))
        assert await caller.ask("r", ANSWER) == [ReplyDeclined("r")]


async def test_an_answer_given_before_the_request_is_not_given_twice(engine, omni):
    async with scripted(engine, reply_units=1) as caller:
        audio, listening = caller.open_turn("t")
        await send(audio, np.concatenate([loud(1), silence(1)]))
        unasked = await caller.wait_for(ReplyEnded)
        audio.end()
        await listening
        assert await caller.ask("late", ANSWER) == [ReplyDeclined("late")]
    assert caller.text(unasked.reply_id) == "1.1 "
    assert len(caller.of(ReplyStarted)) == 1


async def test_speech_over_a_reply_reaches_the_model_unbroken_while_it_speaks(engine, omni):
    overlap = loud(3, start=5000)
    async with scripted(engine, reply_units=5) as caller:
        await caller.say("one", loud(1))
        reply = caller.spawn(caller.session.respond("r", ANSWER))
        await caller.wait_for(ReplyAudio)
        audio, listening = caller.open_turn("two")
        audio.put(overlap[:19_200])
        for start in range(19_200, len(overlap), 3200):
            # Slower than real time, so each unit misses upstream's one-second beat.
            await asyncio.sleep(0.24)
            audio.put(overlap[start : start + 3200])
        audio.end()
        await asyncio.gather(listening, reply)
        assert caller.text("r") == "1.1 1.2 1.3 1.4 1.5 "
    units = await omni.units()
    first = next(index for index, unit in enumerate(units) if unit["pcm"][0] == overlap[0])
    assert np.array_equal(np.concatenate([unit["pcm"] for unit in units[first:][:3]]), overlap)


async def test_a_caller_who_stops_in_mid_turn_still_gets_the_whole_reply(engine, omni):
    async with scripted(engine, reply_units=3) as caller:
        audio, listening = caller.open_turn("t")
        said = np.concatenate([loud(1), silence(1), loud(0.5, start=5000)])
        await send(audio, said)
        ended = await caller.wait_for(ReplyEnded)
        audio.end()
        await listening
        await omni.wait_for_units(5)
    assert caller.text(ended.reply_id) == "1.1 1.2 1.3 "
    units = await omni.units()
    assert np.array_equal(sounds(units), said[said != 0])
    assert np.array_equal(units[4]["pcm"][:8000], said[-8000:])


async def test_a_barge_in_mutes_the_reply_and_keeps_the_context(engine, omni):
    async with scripted(engine, reply_units=30) as caller:
        await caller.say("one", loud(1))
        caller.spawn(caller.session.respond("first", ANSWER))
        await caller.wait_for(ReplyAudio)
        assert caller.session.cancel("first").output_tokens > 0
        before = caller.of(about="first")
        await caller.say("two", loud(1, start=5000))
        caller.spawn(caller.session.respond("second", ANSWER))
        await caller.wait_for(ReplyAudio, "second")
        assert caller.of(about="first") == before
        assert caller.text("second").startswith("2.1 ")
    units = await omni.units()
    assert {unit["epoch"] for unit in units} == {0}
    tokens = [unit["context_tokens"] for unit in units]
    assert tokens == sorted(set(tokens))


async def test_a_cleared_turn_leaves_nothing_for_the_next(engine, omni):
    async with scripted(engine, reply_units=0) as caller:
        audio, listening = caller.open_turn("cleared")
        await send(audio, loud(1.5))
        await omni.wait_for_units(1)
        listening.cancel()
        await caller.say("next", loud(0.5, start=5000))
        await caller.ask("r", ANSWER)
    expected = np.concatenate([loud(1), loud(0.5, start=5000)])
    assert np.array_equal(sounds(await omni.units()), expected)


async def test_video_frames_go_with_the_unit_of_the_audio_that_follows_them(engine, omni):
    stale, first, pair, last = picture(0), picture(1), (picture(2, "mjpeg"), picture(3)), picture(4)
    async with scripted(engine, reply_units=0) as caller:
        audio, listening = caller.open_turn("t")
        for images, seconds in [((stale,), 0.8), ((first,), 1.2), (pair, 1.1), ((last,), 0.1)]:
            audio.put(VideoFrames(images))
            audio.put(loud(seconds))
        audio.end()
        await listening
        await caller.ask("r", ANSWER)
    frames = [unit["frames"] for unit in await omni.units()]
    assert frames == [digests(first), [], digests(*pair), digests(last), [], [], []]


async def test_a_broken_frame_is_reported_once_and_its_audio_is_kept(engine, omni):
    broken = base64.b64encode(base64.b64decode(picture(1))[:40]).decode()
    async with calling(engine) as caller:
        audio, listening = caller.open_turn("t")
        for _ in range(2):
            audio.put(VideoFrames((broken,)))
            audio.put(loud(1))
        audio.end()
        await listening
        assert isinstance((await caller.ask("r", ANSWER))[-1], ReplyEnded)
    assert [(error.code, error.fatal) for error in caller.of(Failed)] == [("invalid_image", False)]
    units = await omni.units()
    assert len(sounds(units)) == 32_000
    assert not any(unit["frames"] for unit in units)


async def test_the_window_slides_within_max_model_len_and_the_caller_is_told(start_engine, omni):
    engine = await start_engine(max_model_len=1024)
    assert engine.info.models[0].max_model_len == 1024
    async with calling(engine) as caller:
        await caller.say("fits", loud(50))
        assert not caller.of(Failed)
        await caller.say("too_much", loud(60))
        assert isinstance((await caller.ask("r", ANSWER))[-1], ReplyEnded)
    assert [error.code for error in caller.of(Failed)] == ["context_truncated"]
    units = await omni.units()
    tokens = np.array([unit["context_tokens"] for unit in units])
    assert tokens.max() < 1024
    assert engine.stats().rollovers == np.count_nonzero(np.diff(tokens) < 0) > 1


async def test_an_overflow_that_upstream_hides_is_reported(engine, omni, monkeypatch):
    async with scripted(engine, overflow_at_unit=6) as caller:
        await caller.say("t", loud(5))
        await omni.wait_for_units(5)
        monkeypatch.setattr(dialogue, "ANSWER_TIMEOUT_S", 1)
        failed = (await caller.ask("r", ANSWER))[-1]
        monkeypatch.undo()
        assert (failed.code, failed.fatal) == ("context_lost", False)
        await caller.say("next", loud(1))
        assert isinstance((await caller.ask("again", ANSWER))[-1], ReplyEnded)
        assert Failed(failed.code, failed.message) in caller.events
        lost, fresh = await omni.sessions()
    assert any(unit["overflowed"] for unit in lost["units"]) and lost["closed"]
    assert np.array_equal(sounds(fresh["units"]), loud(1))


async def test_a_model_that_never_answers_ends_the_session(engine, omni, monkeypatch):
    monkeypatch.setattr(dialogue, "ANSWER_TIMEOUT_S", 0.125)
    async with scripted(engine, overflow_at_unit=1) as caller:
        await caller.say("t", loud(1))
        failed = await caller.wait_for(Failed)
    assert (failed.code, failed.fatal) == ("upstream_timeout", True)
    assert (await omni.sessions())[0]["closed"]


async def test_instructions_that_cannot_fit_end_the_session_with_the_reason(start_engine):
    engine = await start_engine(max_model_len=1024)
    async with calling(engine, SessionSetup(instructions="Be brief. " * 400)) as caller:
        await caller.say("t", loud(1))
    assert [(e.code, e.fatal) for e in caller.of(Failed)] == [("context_length_exceeded", True)]


async def test_a_voice_sample_of_any_format_is_passed_on(engine, omni):
    flac = io.BytesIO()
    soundfile.write(flac, np.stack([loud(6)] * 2, axis=1), 48_000, format="FLAC")
    uri = f"data:audio/flac;base64,{base64.b64encode(flac.getvalue()).decode()}"
    async with calling(engine, SessionSetup(instructions="Be brief.", ref_audio=uri)) as caller:
        await caller.say("t", loud(1))
        await omni.wait_for_units(1)
    (unit,) = await omni.units()
    assert (unit["voice_samples"], unit["instructions"]) == (32_000, "Be brief.")


async def test_a_bad_voice_sample_and_late_instructions_are_reported(engine):
    setup = SessionSetup(ref_audio="data:audio/wav;base64,AAAA")
    async with calling(engine, setup) as caller:
        await caller.say("t", loud(1))
        caller.session.configure(SessionSetup(ref_audio=setup.ref_audio, instructions="New."))
        assert isinstance((await caller.ask("r", ANSWER))[-1], ReplyEnded)
    codes = [error.code for error in caller.of(Failed)]
    assert codes == ["invalid_ref_audio", "instructions_update_unsupported"]


async def test_what_the_model_cannot_do_is_refused(engine):
    requests = {
        "tools": ReplyRequest(tools=(Tool("weather", "", {}),)),
        "outside the conversation": ReplyRequest(out_of_band=True),
        "typed text": ReplyRequest(history=(Message("user", "Hello", typed=True),)),
        "instructions": ReplyRequest(instructions="Only this once."),
    }
    async with calling(engine) as caller:
        for reason, request in requests.items():
            (failed,) = await caller.ask(reason, request)
            assert failed.code == "unsupported_by_model" and reason in failed.message


async def test_a_full_upstream_says_so_and_every_slot_comes_back(engine, omni):
    for _ in range(2):
        async with AsyncExitStack() as stack:
            callers = [await stack.enter_async_context(calling(engine)) for _ in range(5)]
            for caller in callers:
                await caller.say("t", loud(1))
        errors = [[(e.code, e.fatal) for e in caller.of(Failed)] for caller in callers]
        assert errors == [[], [], [], [], [("upstream_full", True)]]


@pytest.mark.parametrize("loop_turns", [1, 10, 100, 1000])
async def test_a_caller_who_leaves_during_the_handshake_leaves_no_slot(engine, omni, loop_turns):
    async with calling(engine) as caller:
        caller.open_turn("t")[0].put(loud(1))
        for _ in range(loop_turns):
            await asyncio.sleep(0)
    async with calling(engine) as caller:
        await caller.say("t", loud(1))
    assert all(session["closed"] for session in await omni.sessions())


async def test_a_stage_that_crashes_fails_the_reply_and_ends_the_session(engine, omni, caplog):
    caplog.set_level("DEBUG", "antiphon_engine")
    async with scripted(engine, reply_units=5, crash_at_unit=3) as caller:
        await caller.say("t", loud(1))
        events = await caller.ask("r", ANSWER)
        assert isinstance(events[0], ReplyStarted) and events[-1].code == "upstream_error"
    assert caller.events[-1].fatal and "scripted stage crashed" in caplog.text
    assert "scripted" not in caller.events[-1].message
    await omni.wait_until(lambda sessions: sessions[0]["closed"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "other"}, "serves openbmb/MiniCPM-o-4_5, not other"),
        ({"max_model_len": 40_961}, "Give 1024 to 40960"),
        ({"max_model_len": 1023}, "Give 1024 to 40960"),
    ],
)
async def test_flags_that_do_not_suit_the_server_stop_the_start(start_engine, options, complaint):
    with pytest.raises(StartupError, match=complaint):
        await start_engine(**options)
