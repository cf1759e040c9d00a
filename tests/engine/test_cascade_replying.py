import asyncio
import itertools
from dataclasses import replace

import pytest

from antiphon_engine.cascade import Cascade, Deadlines
from antiphon_engine.contract.engine import (
    Failed,
    FunctionCall,
    FunctionResult,
    Message,
    ReplyAudio,
    ReplyEnded,
    ReplyRequest,
    ReplyStarted,
    ReplyText,
    ToolCall,
    Usage,
)
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.parts import GeneratedCall
from antiphon_engine.sim.chat import SimChat
from antiphon_engine.text.clauses import MAX_CLAUSE_CHARS, ClauseSplitter
from tests.support.engine_caller import calling, question
from tests.support.scripted_parts import (
    HANG,
    ScriptedModel,
    ScriptedRecogniser,
    ScriptedVoice,
    detector,
)
from tests.support.virtual_time import on_virtual_time

HELLO = question("Hello")


def talking(model, voice=None, deadlines=None):
    parts = ScriptedRecogniser(), model, voice or ScriptedVoice()
    return calling(Cascade("test", *parts, detector(), deadlines=deadlines))


async def settle():
    """Scripted parts never wait for time, so this many turns of the loop exhaust their work."""
    for _ in range(200):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "marked",
    [
        "Sure,| it is red, green and blue.| Is it?| Yes!",
        "Dr. Smith met Mrs. J. Doe in the U.S. today.| So did I.| Fine.",
        "It costs $3.50 or 1,000 yen at 10:30.| See example.com or e.g. this.",
        'He said "Stop."| Wait...| What?!| (Really.)| Yes.',
        "Steps:|\n1. Open it.|\n2. Close it|\n\nDone in 2024.| Good.",
        "Hi.| This clause is long enough to end at its comma,| so it does.",
        "你好呀，|今天很好。|他说：「走吧！」|好。",  # noqa: RUF001
        "... well then.| 🙂",
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_clauses(marked, size):
    text, splitter = marked.replace("|", ""), ClauseSplitter()
    clauses = [c for at in range(0, len(text), size) for c in splitter.push(text[at : at + size])]
    assert clauses + splitter.flush() == marked.split("|")


@pytest.mark.parametrize("text", ["word " * 200, "字" * 1000, " " * 1000, "." * 1000])
def test_text_without_a_break_is_cut_at_a_cap(text):
    splitter = ClauseSplitter()
    clauses = splitter.push(text) + splitter.flush()
    assert "".join(clauses) == text
    assert max(map(len, clauses)) <= MAX_CLAUSE_CHARS
    assert sum(clause.count("word") for clause in clauses) == text.count("word")


async def test_the_voice_starts_at_the_first_clause_and_text_precedes_its_audio():
    gate, voice = asyncio.Event(), ScriptedVoice()
    async with talking(
        ScriptedModel(["Hello", ".", " Good", gate, " day.", "\n"]), voice
    ) as caller:
        asking = caller.spawn(caller.ask("r", HELLO))
        await caller.wait_for(ReplyAudio)
        gate.set()
        events = await asking
    half_second = [4410, 4410, 2205]
    assert [len(e.samples) if isinstance(e, ReplyAudio) else e for e in events] == [
        ReplyStarted("r"),
        *[ReplyText("r", "Hello."), *half_second],
        *[ReplyText("r", " Good day."), *half_second],
        ReplyText("r", "\n"),
        ReplyEnded("r", Usage(7, 5)),
    ]
    assert voice.said == ["Hello.", "Good day."]


async def test_the_model_runs_ahead_of_the_voice_but_not_far_and_stops_with_the_session():
    model = ScriptedModel(itertools.repeat(" More."))
    async with talking(model, ScriptedVoice([HANG])) as caller:
        caller.spawn(caller.ask("r", HELLO))
        await settle()
        assert 3 <= model.tokens <= 10
    assert model.running == 0


@pytest.mark.parametrize("spoken", [True, False])
async def test_calls_follow_all_the_words(spoken):
    pieces = [GeneratedCall("c", "f", '{"a"'), GeneratedCall("c", "f", ": 1}")]
    async with talking(ScriptedModel(["Let me", *pieces, " look"])) as caller:
        events = await caller.ask("r", replace(HELLO, spoken=spoken))
    assert caller.text("r") == "Let me look"
    assert events[-3:-1] == [ToolCall("r", "c", "f", '{"a"'), ToolCall("r", "c", "f", ": 1}")]


async def test_the_words_before_a_call_do_not_wait_for_its_arguments():
    async with talking(ScriptedModel(["One moment.", GeneratedCall("c", "f", ""), HANG])) as caller:
        caller.spawn(caller.ask("r", HELLO))
        await caller.wait_for(ReplyAudio)
    assert caller.text("r") == "One moment."


async def test_a_missing_part_names_the_flag_that_supplies_it():
    for model, flag in [(None, "--llm-url"), (ScriptedModel(), "--tts-url")]:
        async with calling(
            Cascade("test", ScriptedRecogniser(), model, None, detector())
        ) as caller:
            caller.session.speculate(HELLO)
            [failed] = await caller.ask("r", HELLO)
        assert flag in failed.message


@pytest.mark.parametrize(
    ("tokens", "speech", "code"),
    [
        ([HANG], [], "reply_timeout"),
        (["One", HANG], [], "reply_timeout"),
        (["One"], [[HANG]], "reply_timeout"),
        (["One", BackendError("refused", "No.")], [], "refused"),
        (["One.", " Two", HANG], [[ValueError()]], "engine_error"),
    ],
)
async def test_a_fault_fails_only_its_own_reply(tokens, speech, code):
    model = ScriptedModel(tokens, ["Fine"])
    async with talking(model, ScriptedVoice(*speech), Deadlines(stall_s=0.05)) as caller:
        assert (await caller.ask("r", HELLO))[-1].code == code
        assert model.running == 0
        assert isinstance((await caller.ask("next", HELLO))[-1], ReplyEnded)


async def test_a_slow_model_does_not_hold_up_the_start_of_its_reply():
    gate = asyncio.Event()
    async with talking(ScriptedModel([gate, "Late"]), None, Deadlines(announce_s=0.01)) as caller:
        asking = caller.spawn(caller.ask("r", replace(HELLO, spoken=False)))
        await caller.wait_for(ReplyStarted)
        gate.set()
        events = await asking
    assert events == [ReplyStarted("r"), ReplyText("r", "Late"), ReplyEnded("r", Usage(7, 1))]


async def test_cancel_counts_the_tokens_that_were_emitted_and_ends_respond():
    model = ScriptedModel(["One", " two.", " Three", " four", HANG])
    async with talking(model) as caller:
        asking = caller.spawn(caller.ask("r", HELLO))
        await settle()
        assert caller.session.cancel("r") == Usage(7, 2)
        assert isinstance((await asking)[-1], ReplyAudio)
        await settle()
        assert model.running == 0


async def test_a_speculative_reply_is_silent_and_bounded_until_it_is_adopted():
    model, voice = ScriptedModel([" More."] * 50), ScriptedVoice()
    async with talking(model, voice) as caller:
        caller.session.speculate(HELLO)
        caller.session.speculate(question("Hello"))
        await settle()
        assert caller.events == []
        assert 1 <= len(voice.said) <= 2 and model.tokens <= 10
        await caller.ask("r", question("Hello"))
    assert caller.text("r") == " More." * 50
    assert len(model.requests) == 1


@pytest.mark.parametrize("how", ["withdrawn", "superseded", "failed"])
async def test_a_speculative_reply_of_no_use_leaves_no_trace(how):
    ending = BackendError("refused", "No.") if how == "failed" else HANG
    model = ScriptedModel(["Wrong.", " Words", ending], ["Right"])
    async with talking(model) as caller:
        caller.session.speculate(question("Hell") if how == "superseded" else HELLO)
        await settle()
        if how == "withdrawn":
            caller.session.speculate(None)
        await caller.ask("r", HELLO)
        assert model.running == 0
    assert caller.text("r") == "Right"


class Watched(SimChat):
    def __init__(self, limit):
        super().__init__(limit)
        self.requests = []

    def generate(self, request, priority):
        self.requests.append(request)
        return super().generate(request, priority)


def exchange(n):
    return Message("user", f"ask {n} " * 5), Message("assistant", f"say {n} " * 5)


async def test_a_long_conversation_loses_its_oldest_turns_in_rare_large_cuts():
    model, history = Watched(200), (Message("system", "stay"),)
    async with talking(model) as caller:
        for n in range(60):
            history += exchange(n)
            request = ReplyRequest("Be brief.", history[:-1], spoken=False, max_output_tokens=999)
            assert isinstance((await caller.ask(str(n), request))[-1], ReplyEnded)
            system, *kept = model.requests[-1].history
            assert model.requests[-1] == replace(request, history=(system, *kept))
            assert system == history[0] and kept[0].role == "user"
            assert tuple(kept) == request.history[-len(kept) :]
            assert len(kept) >= min(2 * n + 1, 11)
    assert len(model.requests) - 60 <= 15


async def test_the_cut_is_remembered_when_old_entries_are_deleted():
    model = Watched(200)
    history = (*(entry for n in range(20) for entry in exchange(n)), Message("user", "now"))
    async with talking(model) as caller:
        await caller.ask("1", ReplyRequest(history=history))
        accepted, count = model.requests[-1], len(model.requests)
        await caller.ask("2", ReplyRequest(history=history[3:5] + history[8:]))
    assert model.requests[count:] == [accepted]


@pytest.mark.parametrize("limit", range(25, 70, 4))
async def test_a_call_goes_with_its_result_and_the_newest_entry_stays(limit):
    history = (
        *exchange(0),
        FunctionCall("a", "f", "x " * 5),
        FunctionCall("b", "f", "x " * 5),
        FunctionResult("a", "y " * 5),
        Message("user", "meanwhile"),
        FunctionResult("b", "y " * 5),
        *exchange(1),
        FunctionCall("c", "f", "x " * 5),
        FunctionResult("c", "y " * 5),
    )
    model = Watched(limit)
    async with talking(model) as caller:
        assert isinstance((await caller.ask("r", ReplyRequest(history=history)))[-1], ReplyEnded)
    kept = model.requests[-1].history
    assert kept[-2:] == history[-2:]
    calls = [entry.call_id for entry in kept if isinstance(entry, FunctionCall)]
    assert calls == [entry.call_id for entry in kept if isinstance(entry, FunctionResult)]
    assert exchange(1)[0] in kept


@pytest.mark.parametrize("calls", ["a", "ab"])
async def test_the_question_stays_and_large_results_are_shortened(calls):
    asked = Message("user", "Which of my orders is late?")
    results = [FunctionResult(name, f"{name}{name}{name} " * 5000) for name in calls]
    history = (*exchange(0), asked, *(FunctionCall(name, "f", "{}") for name in calls), *results)
    model = Watched(4096)
    async with talking(model) as caller:
        events = await caller.ask("r", ReplyRequest(history=history, max_output_tokens=5))
    assert isinstance(events[-1], ReplyEnded)
    kept = model.requests[-1].history
    assert kept[: -len(calls)] == history[2 : -len(calls)]
    for name, result in zip(calls, kept[-len(calls) :], strict=True):
        assert result.output.count(name * 3) > 1000 and "was cut" in result.output


@pytest.mark.parametrize(("truncate", "newest_words"), [(False, 1), (True, 20)])
async def test_a_prompt_that_cannot_fit_fails_before_the_reply_starts(truncate, newest_words):
    history = (*exchange(0), Message("user", "word " * newest_words))
    async with talking(SimChat(20)) as caller:
        [failed] = await caller.ask("r", ReplyRequest(history=history, truncate_history=truncate))
    assert isinstance(failed, Failed) and failed.code == "context_length_exceeded"


async def test_the_text_before_the_limit_is_spoken():
    voice = ScriptedVoice()
    async with talking(SimChat(8), voice) as caller:
        events = await caller.ask("r", question("one two three four"))
    assert events[-1] == ReplyEnded("r", Usage(4, 4), hit_limit=True)
    assert voice.said == ["You said:", "one two"]


@pytest.mark.parametrize(
    "marked",
    [
        "The weather in Paris today is mostly sunny| with a high of 25 degrees and a low of 10,|"
        " and it will stay dry for the rest of the week,| with some wind in the evening.",
        "The capital of France is Paris.| It lies on the Seine in the north| and is very old.",
        "We are open on weekdays from 9 to 5 and between 10 and 12 on Saturdays.",
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_in_a_hurry_the_first_clauses_end_between_phrases_and_never_beside_a_number(marked, size):
    text, splitter = marked.replace("|", ""), ClauseSplitter(hurried=True)
    clauses = [c for at in range(0, len(text), size) for c in splitter.push(text[at : at + size])]
    assert clauses + splitter.flush() == marked.split("|")


@pytest.mark.parametrize(
    ("first_token_s", "token_s", "first_clause"),
    [
        (0, 0.001, "The weather in Paris today is mostly sunny with a light wind."),
        (5, 0.001, "The weather in Paris today is mostly sunny with a light wind."),
        (0, 0.05, "The weather in Paris today is mostly sunny"),
    ],
)
@on_virtual_time
async def test_only_a_model_that_writes_slowly_is_hurried(first_token_s, token_s, first_clause):
    class Paced(ScriptedModel):
        async def generate(self, request, priority):
            await asyncio.sleep(first_token_s)
            async for output in super().generate(request, priority):
                yield output
                await asyncio.sleep(token_s)

    text, voice = "The weather in Paris today is mostly sunny with a light wind.", ScriptedVoice()
    parts = ScriptedRecogniser(), Paced([f" {word}" for word in text.split()]), voice
    async with calling(Cascade("test", *parts, detector(), hurry_after_s=0.08)) as caller:
        await caller.ask("r", HELLO)
    assert (voice.said[0], " ".join(voice.said)) == (first_clause, text)
