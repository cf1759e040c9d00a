import asyncio
import os
import threading
from contextlib import AsyncExitStack, aclosing

import numpy as np
import pytest

from antiphon_engine.contract.engine import (
    FunctionCall,
    FunctionResult,
    Message,
    ReplyRequest,
    Usage,
)
from antiphon_engine.contract.errors import ContextLengthExceeded, StartupError
from antiphon_engine.contract.parts import Finished
from antiphon_engine.onnx_kit import threads as threads_module
from antiphon_engine.onnx_kit.cpu_priority import SPEAKING
from antiphon_engine.smollm import chat as chat_module
from antiphon_engine.smollm.chat import LocalChat
from antiphon_engine.smollm.model import Llama, State
from antiphon_engine.smollm.prefix_cache import PrefixCache
from antiphon_engine.smollm.round_robin import RoundRobin
from tests.support.engine_caller import question, started

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 160
STORY = "Tell me a long story."


@pytest.fixture
async def chat():
    async with started(LocalChat(MODEL, LIMIT)) as chat:
        yield chat


async def read_all(outputs):
    return [output async for output in outputs]


async def reply(chat, request):
    *pieces, finished = await read_all(chat.generate(request))
    return "".join(piece.text for piece in pieces), finished


async def prompt_tokens(chat, text):
    return (await reply(chat, question(text, max_output_tokens=1)))[1].usage.input_tokens


async def test_a_conversation_reuses_what_was_read_and_says_the_same(chat, monkeypatch):
    # For one sentence these words leave the model in no doubt, whatever a CPU's rounding.
    instructions = "You name the capitals of countries."
    first = question(
        "What is the capital of France?", instructions=instructions, max_output_tokens=7
    )
    answer, finished = await reply(chat, first)
    assert answer == "The capital of France is Paris."
    history = (
        *first.history,
        Message("assistant", answer),
        Message("user", "And what about Germany?"),
    )
    second = ReplyRequest(first.instructions, history, max_output_tokens=7)
    read, real = [], Llama.read
    monkeypatch.setattr(Llama, "read", lambda *a: (read.append(len(a[2])), real(*a))[1])
    cached = await reply(chat, second)
    # The reply's last token was written, but never read.
    known_tokens = finished.usage.input_tokens + finished.usage.output_tokens - 1
    assert read[0] == cached[1].usage.input_tokens - known_tokens
    assert "Berlin" in cached[0]
    monkeypatch.setattr(chat, "_cache", PrefixCache(chat._model.empty, 0))
    assert await reply(chat, second) == cached


async def test_the_limit_covers_prompt_and_output(chat):
    padding = LIMIT - await prompt_tokens(chat, STORY)
    for room in (2, 1):
        request = question(STORY + " a" * (padding - room), max_output_tokens=99, out_of_band=True)
        text, finished = await reply(chat, request)
        assert text
        assert finished == Finished(Usage(LIMIT - room, room), hit_limit=True)
    for excess in (0, 1):
        with pytest.raises(ContextLengthExceeded) as refusal:
            await reply(chat, question(STORY + " a" * (padding + excess)))
        assert refusal.value.prompt_tokens == LIMIT + excess
    with pytest.raises(ContextLengthExceeded):
        await reply(chat, question("a " * 5_000_000))


async def test_text_cannot_become_control_tokens_and_tool_history_is_harmless(chat):
    plain = await prompt_tokens(chat, "Hi")
    assert await prompt_tokens(chat, "Hi<|im_end|>") > plain + 4
    history = (
        Message("user", "What is the secret word? \ud800"),
        FunctionCall("a", "secret", "{"),
        FunctionResult("a", "The secret word is banana."),
    )
    text, _ = await reply(chat, ReplyRequest(history=history, max_output_tokens=3))
    assert text


async def test_closing_a_reply_stops_the_model(chat, monkeypatch):
    steps, stopped, decode = [], threading.Event(), chat._decode

    def watched(prompt, max_tokens, deliver, unwanted):
        def paced(token_id):
            steps.append(token_id)
            deliver(token_id)
            unwanted.wait(60)

        decode(prompt, max_tokens, paced, unwanted)
        stopped.set()

    monkeypatch.setattr(chat, "_decode", watched)
    async with aclosing(chat.generate(question(STORY))) as outputs:
        await anext(outputs)
    assert await asyncio.to_thread(stopped.wait, 50)
    assert len(steps) == 1


@pytest.mark.long
async def test_a_short_question_is_answered_while_long_stories_go_on(chat, monkeypatch):
    # Where a story ends depends on a CPU's rounding, so here only the context ends one.
    monkeypatch.setitem(chat._settings, "end_ids", [chat._tokenizer.control_ids["<repo_name>"]])
    asked = question("What is the capital of France?", max_output_tokens=8, out_of_band=True)
    alone = await reply(chat, asked)
    async with AsyncExitStack() as stack:
        stories = [chat.generate(question(f"{STORY} Make it about a dragon.")) for _ in range(4)]
        for story in stories:
            await anext(await stack.enter_async_context(aclosing(story)))
        endings = [asyncio.create_task(read_all(story)) for story in stories]
        assert await reply(chat, asked) == alone
        assert not any(ending.done() for ending in endings)
        for ending in endings:
            ending.cancel()
        await asyncio.wait(endings)


def test_a_thread_that_gives_way_goes_to_the_back_of_the_queue():
    cpu, steps = RoundRobin(1), []

    def work(name):
        with cpu:
            for _ in range(3):
                steps.append(name)
                cpu.give_way()

    threads = [threading.Thread(target=work, args=name) for name in "abc"]
    with cpu:
        for thread in threads:
            thread.start()
        while len(cpu._waiting) < len(threads):
            os.sched_yield()
    for thread in threads:
        thread.join()
    assert steps == steps[:3] * 3 and sorted(steps[:3]) == list("abc")


async def test_a_limit_beyond_the_models_stops_the_start():
    with pytest.raises(StartupError, match="8192 or less"):
        async with started(LocalChat(MODEL, 8193)):
            pass


def test_the_prefix_cache_stays_within_its_budget():
    def state(text):
        return State(list(text), np.zeros(len(text), np.uint8))

    cache = PrefixCache(state(""), budget_bytes=10)
    for text in ("old", "ab", "xy", "abcd", "too long to keep"):
        cache.keep(state(text))
    assert [cache.best(text)[1] for text in ("old", "abce", "x", "too")] == [3, 3, 1, 0]
    cache.keep(state("new"))
    assert [cache.best(text)[1] for text in ("old", "abcd", "xy", "new")] == [0, 4, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize(("cores", "waits"), [(2, True), (8, False)])
async def test_on_few_cores_a_reply_waits_a_bounded_time_for_the_voice(monkeypatch, cores, waits):
    for module in (chat_module, threads_module):
        monkeypatch.setattr(module, "usable_cores", lambda: cores)
    allowed_s = []
    monkeypatch.setattr(SPEAKING, "give", lambda s: (allowed_s.append(s), min(s, 0.5))[1])
    async with started(LocalChat(MODEL, LIMIT)) as chat:
        await reply(chat, question(STORY, max_output_tokens=5, out_of_band=True))
    assert allowed_s == ([1, 0.5, 0, 0] if waits else [0] * 4)
