"""What a cascade tells the models that have a queue, and what it takes from them."""

import asyncio
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest

from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.priority import BACKGROUND, LIVE, Priority
from antiphon_engine.onnx_kit.threads import ModelThreads
from tests.support.engine_caller import calling, question
from tests.support.scripted_parts import ScriptedModel, ScriptedRecogniser, ScriptedVoice, detector

CLAUSE_S = 0.5


def cascade(voice, recogniser=None, **options):
    parts = recogniser or ScriptedRecogniser(), ScriptedModel("One. Two. Three."), voice
    return Cascade("test", *parts, detector(), **options)


async def priorities_of(request):
    voice = ScriptedVoice()
    async with calling(cascade(voice)) as caller:
        await caller.ask("r", request)
    return voice.priorities


async def test_the_first_clause_is_needed_at_once_and_each_other_as_the_audio_runs_out():
    began_s = time.monotonic()
    first, second, third = await priorities_of(question("Count"))
    assert first == LIVE < second < third
    assert began_s + CLAUSE_S <= second.due_s <= time.monotonic() + CLAUSE_S
    assert third.due_s >= second.due_s + CLAUSE_S


def test_audio_after_a_gap_plays_from_when_it_came():
    assert Priority(due_s=10).after(2, now_s=9) == Priority(due_s=12)
    assert Priority(due_s=10).after(2, now_s=15) == Priority(due_s=17)


@pytest.mark.parametrize("priority", [LIVE, BACKGROUND])
async def test_a_sessions_priority_reaches_all_three_parts(priority):
    recogniser, model, voice = ScriptedRecogniser(), ScriptedModel("A."), ScriptedVoice()
    recogniser.open_segment = Mock(wraps=recogniser.open_segment)
    model.generate = Mock(wraps=model.generate)
    engine = Cascade("test", recogniser, model, voice, detector())
    async with calling(engine, priority=priority) as caller:
        await caller.say("turn", np.ones(1600, np.int16))
        await caller.ask("r", question("Count"))
    given = [part.call_args.args[1] for part in (recogniser.open_segment, model.generate)]
    assert [each._replace(due_s=0) for each in given + voice.priorities] == [priority] * 3


async def test_a_models_threads_run_the_most_urgent_call_first_and_skip_an_abandoned_one():
    threads, is_free, order = ModelThreads("test", 1), threading.Event(), []
    later = Priority(due_s=time.monotonic() + 100)
    asked = {"file": BACKGROUND, "later": later, "first": LIVE, "gone": LIVE, "second": LIVE}
    busy = asyncio.create_task(threads.run(lambda _: is_free.wait()))
    calls = {
        name: asyncio.create_task(threads.run(lambda _, name=name: order.append(name), priority))
        for name, priority in asked.items()
    }
    await asyncio.sleep(0)
    calls["gone"].cancel()
    await asyncio.wait([calls["gone"]])
    is_free.set()
    await asyncio.wait([busy, *calls.values()])
    await threads.aclose()
    assert order == ["first", "second", "later", "file"]


async def test_a_voices_strain_and_restarts_are_the_engines():
    voice, recogniser = ScriptedVoice(), ScriptedRecogniser()
    engine = cascade(voice, recogniser)
    assert not engine.stats().strained
    voice.strained, voice.restarts, recogniser.restarts = True, 2, 1
    assert engine.stats().strained and engine.stats().engine_restarts == 3
