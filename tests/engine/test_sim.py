import asyncio
import json

import numpy as np
import pytest

from antiphon_engine.audio import framing
from antiphon_engine.audio.pcm import decode, encode, join, resample
from antiphon_engine.contract.engine import (
    FunctionCall,
    FunctionResult,
    Message,
    NamedTool,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyRequest,
    SessionSetup,
    Tool,
    ToolCall,
    Transcript,
    Turn,
)
from antiphon_engine.contract.errors import BackendError, StartupError
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_engine.sim import build_simulator
from antiphon_engine.sim.duplex import UNIT_SAMPLES, SimDuplex
from antiphon_engine.sim.options import SimOptions
from antiphon_engine.sim.recogniser import SimRecogniser
from tests.support.engine_caller import calling, question, send, started
from tests.support.scripted_parts import ScriptedRecogniser, detector
from tests.support.sim_speech import fixture_speech, silence, speech, words

INSTANT = SimOptions(step_ms=0)
WEATHER = Tool(
    "get_weather",
    "",
    {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "u": {"enum": ["C"]}}},
)


def simulator(**options):
    return started(build_simulator(None, None, {"step_ms": 0, **options}, detector()))


async def decode_whole(recogniser, samples):
    async with recogniser.open_segment(Turn("t")) as segment:
        segment.feed(samples)
        segment.end()
        return [output async for output in segment]


@pytest.mark.parametrize(("samples", "steps"), [(1, 10), (40, 11), (12_839, 20), (12_840, 21)])
async def test_a_request_takes_as_many_steps_as_voxtral_does(samples, steps):
    async with started(SimRecogniser(None, INSTANT)) as recogniser:
        await decode_whole(recogniser, np.zeros(samples, np.int16))
    assert recogniser.steps == steps


async def test_a_word_comes_after_the_transcription_delay():
    async with started(SimRecogniser(None, INSTANT)) as recogniser:
        outputs = await decode_whole(recogniser, join([speech("amber"), silence(2)]))
    # The word ends in the fifth frame.
    assert (outputs[0].text, outputs[0].decoded_samples) == (" amber", (5 + 6) * 1280 + 40)


async def test_the_listening_context_is_enforced():
    limit = framing.VOXTRAL_DEFAULT_FRAMING.max_segment_samples(100)
    async with started(SimRecogniser(100, INSTANT)) as recogniser:
        await decode_whole(recogniser, np.zeros(limit, np.int16))
        assert framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens + recogniser.steps == 100
        with pytest.raises(BackendError, match="context"):
            await decode_whole(recogniser, np.zeros(limit + 1, np.int16))


@pytest.mark.parametrize("streams", [1, 50])
async def test_streams_share_steps_whose_time_grows_with_the_batch(streams, monkeypatch):
    loop, real_sleep = asyncio.get_running_loop(), asyncio.sleep
    now = 0.0

    async def virtual_sleep(seconds):
        nonlocal now
        now += seconds
        await real_sleep(0)

    options = SimOptions(step_ms=5, step_ms_per_stream=0.1)
    async with started(SimRecogniser(None, options)) as recogniser:
        with monkeypatch.context() as patch:
            patch.setattr(loop, "time", lambda: now)
            patch.setattr(asyncio, "sleep", virtual_sleep)
            await asyncio.gather(*(decode_whole(recogniser, silence(1)) for _ in range(streams)))
    assert now == pytest.approx(
        framing.VOXTRAL_DEFAULT_FRAMING.total_steps(16_000) * (5 + 0.1 * streams) / 1000
    )


async def test_real_speech_gives_the_same_deltas_whatever_the_chunking_and_pace():
    runs = []
    for chunk, step_ms in [(97, 0), (100_000, 0), (1280, 0.01)]:
        async with simulator(step_ms=step_ms) as engine, calling(engine) as caller:
            await caller.say("t", fixture_speech("story.wav"), chunk)
        runs.append(caller.of(Transcript))
    assert len(runs[0]) > 4
    assert runs[0] == runs[1] == runs[2]


async def test_words_survive_a_telephone_line_and_any_offset():
    line = decode(encode(speech(words(64), 8000), "audio/pcmu"), "audio/pcmu")
    async with simulator() as engine, calling(engine) as caller:
        for offset in (0, 111, 250):
            audio = join([np.zeros(offset, np.int16), resample(line, 8000, 16_000)])
            assert await caller.say(str(offset), audio) == words(64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stal": True}, "no option 'stal'. Use: step_ms"),
        ({"fault": "melt"}, "fault cannot be 'melt'.*'stall'"),
        ({"step_ms": -1}, "step_ms cannot be -1"),
        ({"step_ms": float("nan")}, "step_ms cannot be nan"),
        ({"duplex": "no"}, "duplex cannot be 'no'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(StartupError, match=message):
        build_simulator(None, None, options, detector())


def test_a_duplex_model_cannot_only_transcribe():
    with pytest.raises(StartupError, match="--transcribe-only"):
        build_simulator(None, None, {"duplex": True}, detector(), transcribe_only=True)


async def test_it_says_that_it_is_a_simulator(caplog):
    async with simulator() as engine:
        assert engine.info.simulated
    assert "simulator" in caplog.text


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        (ReplyRequest(), "Hello from the simulator."),
        (question("amber apple"), "You said: amber apple."),
        (question("Hi?", instructions="sim:words=5"), "You said: Hi? amber apple"),
        (question("sim:history", instructions="Hi"), "instructions: Hi | user: sim:history"),
        (question("get_weather", tools=(WEATHER,), tool_choice="none"), "You said: get_weather."),
        (
            ReplyRequest(
                "sim:call",
                (FunctionCall("c", "f", "{}"), FunctionResult("c", "Sun")),
                tools=(WEATHER,),
            ),
            "The tool said: Sun.",
        ),
    ],
)
async def test_replies(request_, reply):
    async with simulator() as engine, calling(engine) as caller:
        await caller.ask("r", request_)
    assert caller.text("r") == reply
    assert sum(len(e.samples) for e in caller.of(ReplyAudio)) == 4800 * len(reply.split())


@pytest.mark.parametrize(
    ("options", "instructions"),
    [({"token_ms": 30}, ""), ({}, "sim:token_ms=30"), ({"voice_pace": 0.15}, "")],
)
async def test_a_reply_can_be_slowed_down(options, instructions):
    loop = asyncio.get_running_loop()
    async with simulator(**options) as engine, calling(engine) as caller:
        started_s = loop.time()
        await caller.ask("r", question("one two", instructions=instructions))
        assert loop.time() - started_s > 4 * 0.029


@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": "sim:call"},
        {"tool_choice": "required"},
        {"tool_choice": NamedTool("get_weather")},
    ],
)
async def test_a_tool_is_called_with_arguments_that_fit_its_schema(fields):
    async with simulator() as engine, calling(engine) as caller:
        await caller.ask("r", question("New York", tools=(WEATHER,), **fields))
    pieces = caller.of(ToolCall)
    assert len(pieces) > 1 and {piece.name for piece in pieces} == {"get_weather"}
    arguments = json.loads("".join(piece.arguments for piece in pieces))
    assert arguments == {"city": "New York", "days": 1, "u": "C"}


async def test_a_tool_with_an_empty_name_can_be_called():
    nameless = Tool("", "", {})
    async with simulator() as engine, calling(engine) as caller:
        await caller.ask("r", question("Hello", tools=(nameless,), tool_choice="required"))
    assert "".join(piece.arguments for piece in caller.of(ToolCall)) == "{}"


async def test_duplex_pads_each_turns_last_unit_once_and_carries_nothing_over():
    recogniser = ScriptedRecogniser()
    turns = [np.full(22_400, value, np.int16) for value in (1, 2)]
    async with calling(SimDuplex("sim", recogniser, None, None, detector())) as caller:
        for number, samples in enumerate(turns):
            await caller.say(str(number), samples, chunk=777)
    for segment, samples in zip(recogniser.segments, turns, strict=True):
        assert [len(unit) for unit in segment.chunks] == [UNIT_SAMPLES] * 2
        assert np.array_equal(segment.audio, join([samples, silence(0.6)]))


async def test_duplex_answers_speech_and_typing_and_listens_to_silence():
    async with simulator(duplex=True) as engine, calling(engine) as caller:
        await caller.say("quiet", silence(1.4))
        assert await caller.ask("1", question("")) == [ReplyDeclined("1")]
        await caller.say("spoken", speech(words(3)))
        await caller.ask("2", question(""))
        assert await caller.ask("3", question(words(3))) == [ReplyDeclined("3")]
        await caller.ask("4", ReplyRequest(history=(Message("user", "hi", typed=True),)))
    assert [caller.text("2"), caller.text("4")] == [f"You said: {words(3)}.", "You said: hi."]


async def test_duplex_speaks_unasked_after_a_quiet_unit_and_sees_images():
    async with simulator(duplex=True) as engine, calling(engine) as caller:
        caller.session.configure(SessionSetup(still_image="AAAA"))
        turn, _ = caller.open_turn("t")
        turn.put(VideoFrames(("AAAA", "BBBB")))
        await send(turn, join([speech(words(2)), silence(1.2)]))
        ended = await caller.wait_for(ReplyEnded)
    assert caller.text(ended.reply_id) == f"You said: {words(2)}, with 3 images."


async def test_duplex_keeps_quiet_in_a_transcription_session():
    setup = SessionSetup(wants_replies=False)
    async with simulator(duplex=True) as engine, calling(engine, setup) as caller:
        assert await caller.say("t", join([speech(words(2)), silence(3)])) == words(2)
    assert caller.events == caller.of(Transcript)
