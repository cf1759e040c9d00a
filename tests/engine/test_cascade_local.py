"""The cascade on the real local models."""

import re

import jiwer
import pytest
import pytest_asyncio
import soundfile

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade, Deadlines
from antiphon_engine.piper.voice import PiperVoice
from antiphon_engine.smollm.chat import LocalChat
from antiphon_engine.whisper.recogniser import WhisperRecogniser
from tests.support.contract_suite import LISTENING_CHECKS, REPLYING_CHECKS, Subject
from tests.support.engine_caller import DEADLINE_S, calling, started
from tests.support.paths import librispeech
from tests.support.sim_speech import fixture_speech

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.long]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    detector = VoiceDetector()
    parts = (
        WhisperRecogniser(None, detector, VOXTRAL_DEFAULT_FRAMING.max_segment_samples(256), 256),
        LocalChat("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        PiperVoice(None),
    )
    deadlines = Deadlines(stall_s=DEADLINE_S)
    async with started(Cascade("local", *parts, detector, deadlines=deadlines)) as engine:
        yield engine


@pytest.mark.parametrize("check", LISTENING_CHECKS + REPLYING_CHECKS)
async def test_contract(engine, check):
    first = fixture_speech("capital.wav"), "What is the capital of France?"
    second = fixture_speech("five_words.wav"), "Please open the kitchen window."
    await check(Subject(engine, first, second))


def word_error_rate(reference, hypothesis):
    return jiwer.wer(*(re.sub(r"[^a-z']+", " ", text.lower()) for text in (reference, hypothesis)))


async def test_two_minutes_in_one_turn_are_heard_as_well_as_the_clips_alone(engine):
    clips, references = [], []
    for path, reference in librispeech():
        if sum(map(len, clips)) < 120 * LISTEN_RATE_HZ:
            clips.append(soundfile.read(path, dtype="int16")[0])
            references.append(reference)
    rollovers_before = engine.stats().rollovers

    async with calling(engine) as caller:
        whole = await caller.say("whole", join(clips))
        rollovers = engine.stats().rollovers - rollovers_before
        singly = [await caller.say(f"clip_{n}", clip) for n, clip in enumerate(clips)]

    wer_whole = word_error_rate(" ".join(references), whole)
    wer_singly = word_error_rate(" ".join(references), " ".join(singly))
    print(f"{len(clips)} clips, {rollovers} rollovers: {wer_whole:.1%}, singly {wer_singly:.1%}")
    assert rollovers >= 7
    assert wer_singly < 0.2
    assert wer_whole <= wer_singly + 0.03
