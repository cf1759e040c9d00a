from dataclasses import replace

import pytest

from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import ReplyEnded, ReplyRequest, Tool, Usage
from antiphon_engine.text.reasoning import ReasoningFilter
from antiphon_engine.text.tool_syntax import ToolSyntaxFilter
from tests.support.engine_caller import calling, question
from tests.support.scripted_parts import ScriptedModel, ScriptedRecogniser, ScriptedVoice, detector


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("<think>do not mention the refund</think>\n\nHello.", "Hello."),
        ("One. <Thinking>a <b> </think> c</thinking> Two.<thought>d</thought> 3", "One. Two. 3"),
        ("[THINK]hm[/THINK]Yes", "Yes"),
        ("Yes. <think>cut off by the lim", "Yes. "),
        ("</think>\nHello", "Hello"),
        ("The `<think>` tag.", "The `<think>` tag."),
        (
            "Wrap it in a <thought> tag. Then call 911.",
            "Wrap it in a <thought> tag. Then call 911.",
        ),
        ("It ends at </think>, you see.", "It ends at </think>, you see."),
        (" 1 < 2, [this] <thin", " 1 < 2, [this] <thin"),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_reasoning_is_removed_wherever_the_chunks_are_cut(written, shown, size):
    reasoning = ReasoningFilter()
    pieces = [reasoning.push(written[at : at + size]) for at in range(0, len(written), size)]
    assert "".join(pieces) + reasoning.flush() == shown


def test_only_a_possible_tag_is_held_back():
    reasoning = ReasoningFilter()
    assert [reasoning.push(text) for text in ("a <", "3", " [th", "at")] == [
        "a ",
        "<3",
        " ",
        "[that",
    ]


@pytest.mark.parametrize("spoken", [True, False])
async def test_reasoning_is_neither_spoken_nor_shown_but_is_counted(spoken):
    tokens = ["<th", "ink>Do not", " mention the refund.", " No.</", "think>", "\n\nHello", " <"]
    voice = ScriptedVoice()
    engine = Cascade("test", ScriptedRecogniser(), ScriptedModel(tokens), voice, detector())
    async with calling(engine) as caller:
        events = await caller.ask("r", replace(question("Hi"), spoken=spoken))
    assert caller.text("r") == "Hello <"
    assert voice.said == (["Hello <"] if spoken else [])
    assert events[-1] == ReplyEnded("r", Usage(7, 7))


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ('Sure! set_light(room="kitchen")', "Sure! "),
        ('A set_light(room="a) \\" b", at=(1, 2)) B set_light() C', "A  B  C"),
        ('Sure,<tool_call>\n{"name": "set_light"}\n</tool_call> done.', "Sure, done."),
        ('Sure! <tool_call>{"name": "set_li', "Sure! "),
        ("A <tool_call> tag, your order(s), reorder(1) or set", None),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_tool_syntax_is_removed_wherever_the_chunks_are_cut(written, shown, size):
    syntax = ToolSyntaxFilter(["set_light", "order"])
    pieces = [syntax.push(written[at : at + size]) for at in range(0, len(written), size)]
    assert "".join(pieces) + syntax.flush() == (shown or written)


CALL = 'Sure! set_light(room="kitchen")'
TAGGED = "<thought> is a tag."


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        (question("Lights", tools=(Tool("set_light", "", {}),)), "Sure! "),
        (question("Lights", tools=(Tool("set_light", "", {}),), spoken=False), CALL),
        (ReplyRequest(recite=TAGGED), TAGGED),
    ],
)
async def test_tool_syntax_is_not_spoken_and_a_recital_is_whole(asked, shown):
    parts = ScriptedRecogniser(), ScriptedModel([CALL]), ScriptedVoice()
    async with calling(Cascade("test", *parts, detector())) as caller:
        await caller.ask("r", asked)
    assert caller.text("r") == shown
