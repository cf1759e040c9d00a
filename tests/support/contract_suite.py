"""What every engine must do. Run it against a started engine:

    @pytest.mark.parametrize("check", LISTENING_CHECKS + REPLYING_CHECKS)
    async def test_contract(engine, check):
        await check(Subject(engine, first=(pcm, "its words"), second=(other_pcm, "other words")))

An engine that only transcribes runs `LISTENING_CHECKS`. The checks may share one engine.
"""

import asyncio
import re
from dataclasses import dataclass

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.engine import (
    Draft,
    Engine,
    Failed,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    SessionSetup,
    Transcript,
    Usage,
)
from antiphon_engine.contract.turn_audio import Pause
from tests.support.engine_caller import DEADLINE_S, calling, question, send
from tests.support.polling import until

TRANSCRIPTION = SessionSetup(wants_replies=False)


@dataclass
class Subject:
    engine: Engine
    first: tuple[Pcm, str | None]
    """A few seconds at 16 kHz, and their words: None for a model with random weights."""
    second: tuple[Pcm, str | None]
    may_listen: bool = False
    """Whether it may answer a question with silence."""


def bare(text):
    assert isinstance(text, str), text
    return re.findall(r"\w+", text.lower())


async def words_of(subject, utterance):
    """The known words, or else what the engine makes of the audio in a session of its own."""
    samples, text = utterance
    if text is None:
        async with calling(subject.engine, TRANSCRIPTION) as caller:
            text = await caller.say("alone", samples)
    assert bare(text), "an utterance with no words would prove nothing"
    return bare(text)


async def requests_return_to_zero(engine):
    # An engine may release a request in another process, and has no event for that.
    async def released():
        return not engine.stats().open_requests

    await until(released, DEADLINE_S)


async def states_what_it_is(subject):
    info = subject.engine.info
    assert subject.engine.healthy
    assert info.models[0].role in ("listening", "duplex")
    assert info.max_sessions >= 1
    assert info.output_rate_hz >= 8000


async def gives_each_turn_its_own_words(subject):
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        first = await caller.say("one", subject.first[0])
        second = await caller.say("two", subject.second[0])
    assert bare(first) == await words_of(subject, subject.first)
    assert bare(second) == await words_of(subject, subject.second)
    assert bare(first) != bare(second)
    assert first == first.lstrip()


async def ignores_how_audio_is_chunked(subject):
    samples = subject.first[0]
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        for chunk in (317, len(samples)):
            text = await caller.say(f"by_{chunk}", samples, chunk)
            assert bare(text) == await words_of(subject, subject.first)


async def ends_a_turn_with_next_to_no_audio(subject):
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        assert await caller.say("empty", np.zeros(0, np.int16)) == ""
        assert isinstance(await caller.say("tiny", np.zeros(1, np.int16)), str)


async def keeps_overlapping_turns_apart(subject):
    utterances = {"one": subject.first, "two": subject.second, "three": subject.first}
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        for turn_id, (samples, _) in utterances.items():
            audio, _ = caller.open_turn(turn_id)
            audio.put(samples)
            audio.end()
        await asyncio.wait_for(asyncio.gather(*caller.tasks), DEADLINE_S)
    for turn_id, utterance in utterances.items():
        assert bare(caller.outcome(turn_id)) == await words_of(subject, utterance)


async def keeps_sessions_apart(subject):
    engine = subject.engine
    async with calling(engine, TRANSCRIPTION) as a, calling(engine, TRANSCRIPTION) as b:
        # The same id in both, since ids are unique only within a session.
        texts = await asyncio.gather(a.say("t", subject.first[0]), b.say("t", subject.second[0]))
    assert bare(texts[0]) == await words_of(subject, subject.first)
    assert bare(texts[1]) == await words_of(subject, subject.second)


async def forgets_a_cleared_turn(subject):
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        audio, listening = caller.open_turn("cleared")
        await send(audio, subject.first[0])
        await taken(audio)
        listening.cancel()
        await asyncio.wait([listening])
        before = caller.of(about="cleared")
        assert bare(await caller.say("next", subject.second[0])) == await words_of(
            subject, subject.second
        )
    assert caller.of(about="cleared") == before
    assert not any(isinstance(event, Failed) or getattr(event, "final", False) for event in before)


async def drafts_the_turn_at_a_pause_if_it_says_so(subject):
    samples = np.concatenate([subject.first[0], np.zeros(LISTEN_RATE_HZ // 5, np.int16)])
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        audio, listening = caller.open_turn("t")
        await send(audio, samples)
        audio.put(Pause())
        if subject.engine.info.gives_drafts:
            await caller.wait_for(Draft)
        audio.end()
        await asyncio.wait_for(listening, DEADLINE_S)
    assert bare(caller.outcome("t"))
    draft = Draft("t", caller.outcome("t"), len(samples))
    assert caller.of(Draft) == ([draft] if subject.engine.info.gives_drafts else [])


async def releases_a_session_that_leaves_in_mid_turn(subject):
    async with calling(subject.engine, TRANSCRIPTION) as caller:
        audio, _ = caller.open_turn("t")
        await send(audio, subject.first[0])
        await taken(audio)
    await requests_return_to_zero(subject.engine)
    assert not any(event.final for event in caller.of(Transcript))
    assert subject.engine.healthy


async def taken(audio):
    async with asyncio.timeout(DEADLINE_S):
        while audio.queued_samples:
            audio._has_room.clear()
            await audio._has_room.wait()


async def ask_aloud(caller, name, utterance, **fields):
    """A duplex model answers what it has heard, so the question is spoken first."""
    text = await caller.say(f"turn_{name}", utterance[0])
    return question(text, **{"max_output_tokens": 24, **fields})


def assert_resolved(subject, events):
    if subject.may_listen and isinstance(events[-1], ReplyDeclined):
        assert len(events) == 1
        return
    assert isinstance(events[0], ReplyStarted), events
    assert isinstance(events[-1], ReplyEnded), events[-1]
    assert all(isinstance(event, ReplyText | ReplyAudio) for event in events[1:-1])
    assert isinstance(events[1], ReplyText), "words come before their audio"


async def speaks_a_reply(subject):
    async with calling(subject.engine) as caller:
        events = await caller.ask("r", await ask_aloud(caller, "r", subject.first))
    assert_resolved(subject, events)
    if isinstance(events[-1], ReplyEnded):
        chunks = [event.samples for event in caller.of(ReplyAudio, "r")]
        assert all(chunk.dtype == np.int16 and chunk.ndim == 1 and len(chunk) for chunk in chunks)
        assert max(np.abs(chunk).max() for chunk in chunks) > 100
        assert caller.text("r").strip()


async def writes_a_reply_without_audio(subject):
    async with calling(subject.engine) as caller:
        events = await caller.ask("r", await ask_aloud(caller, "r", subject.first, spoken=False))
    assert_resolved(subject, events)
    assert not caller.of(ReplyAudio, "r")


async def emits_nothing_after_a_cancel(subject):
    async with calling(subject.engine) as caller:
        request = await ask_aloud(caller, "cancelled", subject.first)
        caller.reading.clear()
        responding = caller.spawn(caller.session.respond("cancelled", request))
        await caller.wait_for(ReplyStarted | ReplyDeclined | Failed, "cancelled")
        assert isinstance(caller.session.cancel("cancelled"), Usage)
        before = len(caller.of(about="cancelled"))
        responding.cancel()
        caller.reading.set()
        await asyncio.wait([responding], timeout=DEADLINE_S)
        events = await caller.ask("next", await ask_aloud(caller, "next", subject.second))
    assert_resolved(subject, events)
    assert not caller.of(Failed)
    assert len(caller.of(about="cancelled")) == before


async def shrugs_at_unknown_ids_and_withdrawn_hints(subject):
    async with calling(subject.engine) as caller:
        assert caller.session.cancel("unknown") == Usage()
        caller.session.heard("unknown", 100)
        caller.session.speculate(question("Never asked."))
        request = await ask_aloud(caller, "r", subject.first)
        caller.session.speculate(None)
        assert caller.of(Transcript) == caller.events
        assert_resolved(subject, await caller.ask("r", request))
        count = len(caller.events)
        caller.session.cancel("r")
        caller.session.heard("r", 1)
    assert len(caller.events) == count


LISTENING_CHECKS = [
    states_what_it_is,
    gives_each_turn_its_own_words,
    ignores_how_audio_is_chunked,
    ends_a_turn_with_next_to_no_audio,
    keeps_overlapping_turns_apart,
    keeps_sessions_apart,
    forgets_a_cleared_turn,
    drafts_the_turn_at_a_pause_if_it_says_so,
    releases_a_session_that_leaves_in_mid_turn,
]
REPLYING_CHECKS = [
    speaks_a_reply,
    writes_a_reply_without_audio,
    emits_nothing_after_a_cancel,
    shrugs_at_unknown_ids_and_withdrawn_hints,
]
