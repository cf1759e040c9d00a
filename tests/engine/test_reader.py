"""Which voice says a reply, and in which words."""

import asyncio
import threading

import pytest

from antiphon_engine.cascade import Cascade, Reader
from antiphon_engine.contract.engine import ModelInfo, ReplyAudio, ReplyRequest, VoiceInfo
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.text.reading.pronunciations import Pronunciations
from antiphon_engine.text.reading.reader import ReplyReading
from tests.support.engine_caller import calling, question, started
from tests.support.scripted_parts import ScriptedModel, ScriptedRecogniser, ScriptedVoice, detector

VOICES = (VoiceInfo("amy", "en-US"), VoiceInfo("cori", "en-GB"), VoiceInfo("eva", "de-DE"))


class NamedVoices(ScriptedVoice):
    def __init__(self, voices):
        super().__init__()
        self.info = ModelInfo("scripted", "voice", voices=voices)

    def speak(self, text, voice, speed, priority):
        return super().speak(f"{voice}: {text}", voice, speed, priority)


def engine_of(tokens, voice, reader):
    parts = ScriptedRecogniser(), ScriptedModel(tokens), voice
    return started(Cascade("test", *parts, detector(), reader=reader))


async def said(reply, *, asked="Hello", voice="alloy", voices=VOICES, **options):
    speaker = NamedVoices(voices)
    async with engine_of(reply, speaker, Reader(**options)) as engine, calling(engine) as caller:
        await caller.ask("r", question(asked, voice=voice))
    assert caller.text("r") == reply
    return speaker.said


async def test_the_language_of_the_reply_picks_the_voice():
    assert await said("Das dauert noch 3 Tage.") == ["eva: Das dauert noch drei Tage."]
    assert await said("That will take 3 days.", asked="Wie lange dauert das?") == [
        "amy: That will take three days."
    ]


async def test_a_short_first_clause_is_in_the_language_of_the_call():
    assert await said("Okay, 12.", asked="Wie viele sind es?") == ["eva: Okay,", "eva: zwölf."]
    assert await said("Okay, 12.", asked="How many are there?") == ["amy: Okay,", "amy: twelve."]


@pytest.mark.parametrize(
    "reply",
    [
        "Your hotel is in München, Bahnhofstraße 5. Ask for Jürgen Müller.",
        "Currywurst mit Pommes, $9.",
    ],
)
async def test_foreign_names_do_not_change_the_voice(reply):
    assert {line.split(":")[0] for line in await said(reply)} == {"amy"}


async def test_a_short_clause_in_another_script_finds_its_voice():
    voices = (*VOICES, VoiceInfo("yan", "zh-CN"))
    english = "This is how you would greet the people that you meet there."
    assert await said(f"{english} 你好。", voices=voices) == [f"amy: {english}", "yan: 你好。"]


async def test_a_voice_that_is_named_speaks_whatever_the_language():
    assert await said("On 3 days", voice="cori") == ["cori: On three days"]
    assert await said("Das ist nicht schön.", voice="amy") == ["amy: Das ist nicht schön."]


async def test_the_default_voice_gives_way_to_the_language():
    reply = "Das ist nicht schön."
    assert await said(reply, voice="amy", default_voice="amy") == [f"eva: {reply}"]


async def test_an_alias_picks_its_voice_for_replies_in_that_language():
    voices = (*VOICES, VoiceInfo("george", "en-GB", alias="ballad"))
    assert await said("Hello", voice="ballad", voices=voices) == ["george: Hello"]
    reply = "Das ist nicht schön."
    assert await said(reply, voice="ballad", voices=voices) == [f"eva: {reply}"]


async def test_what_no_voice_can_say_is_shown_and_not_said():
    assert await said("你好，世界。😀 Hello.") == ["amy: Hello."]  # noqa: RUF001


async def test_a_voice_of_unknown_languages_gets_each_in_its_own_words():
    for reply, spoken in [
        ("It is **$5**.", "It is five dollars."),
        ("Das dauert noch 3 Tage.", "Das dauert noch drei Tage."),
        ("你好世界😀", "你好世界"),
    ]:
        assert await said(reply, voices=()) == [f"alloy: {spoken}"]


async def test_a_voice_with_one_stated_language_gets_only_that():
    assert await said("Hi 你好 at 3", voices=(), locales=["en-GB"]) == ["alloy: Hi at three"]


@pytest.mark.parametrize(("voices", "name"), [((), "alloy"), (VOICES, "eva")])
async def test_text_can_be_left_as_written(voices, name):
    reply = "Das kostet **5 €** für dich 😀"
    assert await said(reply, voices=voices, as_written=True) == [f"{name}: {reply}"]


async def test_the_first_clause_is_said_while_a_number_is_still_being_written():
    gate, voice = asyncio.Event(), ScriptedVoice()
    tokens = ["Sure", ",", " $1", gate, "9.", "99"]
    async with (
        engine_of(tokens, voice, Reader(locales=["en"])) as engine,
        calling(engine) as caller,
    ):
        asking = caller.spawn(caller.ask("r", question("How much?")))
        await caller.wait_for(ReplyAudio)
        gate.set()
        await asking
    assert voice.said == ["Sure,", "nineteen dollars and ninety-nine cents"]


async def test_a_live_clause_does_not_wait_for_a_background_one():
    may_finish = threading.Event()

    class Slow(Pronunciations):
        def edits(self, text):
            assert text == "Live" or may_finish.wait(30)
            return super().edits(text)

    reader = Reader(locales=["en"], pronunciations=Slow({}))
    background = Priority(is_background=True)
    slow = asyncio.create_task(reader.read(ReplyReading(ReplyRequest()), "Slow", background))
    live = asyncio.create_task(reader.read(ReplyReading(ReplyRequest()), "Live", LIVE))
    assert (await live).text == "Live" and not slow.done()
    may_finish.set()
    assert (await slow).text == "Slow"
    await reader.aclose()
