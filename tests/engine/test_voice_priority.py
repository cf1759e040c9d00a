"""What a cascade tells a voice that has a queue, and what it takes from one."""

import asyncio
import time

from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import ReplyRequest
from antiphon_engine.contract.priority import AT_ONCE, Priority
from tests.support.engine_caller import calling, question, started
from tests.support.scripted_parts import ScriptedModel, ScriptedRecogniser, ScriptedVoice, detector

CLAUSE_S = 0.5


def cascade(voice, recogniser=None, **options):
    parts = recogniser or ScriptedRecogniser(), ScriptedModel("One. Two. Three."), voice
    return Cascade("test", *parts, detector(), **options)


async def needs_of(request):
    voice = ScriptedVoice()
    async with calling(cascade(voice)) as caller:
        await caller.ask("r", request)
    return voice.needs


async def test_the_first_clause_is_needed_at_once_and_each_other_as_the_audio_runs_out():
    began_s = time.monotonic()
    first, second, third = await needs_of(question("Count"))
    assert first == AT_ONCE < second < third
    assert began_s + CLAUSE_S <= second.due_s <= time.monotonic() + CLAUSE_S
    assert third.due_s >= second.due_s + CLAUSE_S


def test_audio_after_a_gap_plays_from_when_it_came():
    assert Priority(due_s=10).after(2, now_s=9) == Priority(due_s=12)
    assert Priority(due_s=10).after(2, now_s=15) == Priority(due_s=17)


async def test_only_a_text_that_is_said_outside_a_call_is_in_the_background():
    for out_of_band in (True, False):
        needs = await needs_of(ReplyRequest(history=(), recite="A. Bee.", out_of_band=out_of_band))
        assert {need.is_background for need in needs} == {out_of_band}


async def test_a_voices_strain_and_restarts_are_the_engines():
    voice, recogniser = ScriptedVoice(), ScriptedRecogniser()
    engine = cascade(voice, recogniser)
    assert not engine.stats().strained
    voice.strained, voice.restarts, recogniser.restarts = True, 2, 1
    assert engine.stats().strained and engine.stats().engine_restarts == 3


async def test_a_voice_can_have_its_memory_before_the_recogniser_starts():
    voice, recogniser, order = ScriptedVoice(), ScriptedRecogniser(), []

    async def start_voice():
        await asyncio.sleep(0)
        order.append("voice")

    async def start_recogniser():
        order.append("recogniser")

    voice.start, recogniser.start = start_voice, start_recogniser
    async with started(cascade(voice, recogniser, voice_starts_first=True)):
        assert order == ["voice", "recogniser"]
