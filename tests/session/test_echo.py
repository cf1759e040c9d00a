"""What is taken for a reply's echo, and what becomes of speech that was taken for it wrongly."""

from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.contract.engine import (
    Draft,
    ReplyAudio,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    Transcript,
)
from antiphon_engine.contract.turn_audio import Pause
from antiphon_engine.sim.voice import SimVoice
from antiphon_server.session.commands import AppendAudio
from antiphon_server.session.inputs import SpeechScores
from tests.support.bare_session import INFO, LOUD, BareSession
from tests.support.line_audio import at_speaking_level, down_the_line, echo_of
from tests.support.paths import FIXTURES
from tests.support.sim_speech import speech, words

QUIET_FRAMES, PRE_ROLL_FRAMES, MASKED_FRAMES, ONSET_FRAMES = 30, 10, 20, 3
SENTENCES = ("capital", "germany", "five_words", "weather", "interrupt")


@pytest.fixture
def scripted(monkeypatch):
    def session(verdicts, line_echoes):
        """A session whose echo detector gives these verdicts, one for each frame."""
        verdicts = iter(verdicts)
        monkeypatch.setattr(EchoDetector, "hears_echo", lambda *_, is_speech: next(verdicts))
        monkeypatch.setattr(EchoDetector, "line_echoes", line_echoes)
        return BareSession({"type": "server_vad"})

    return session


@pytest.mark.parametrize(
    ("line_echoes", "first_frame"),
    [(False, QUIET_FRAMES), (True, QUIET_FRAMES + MASKED_FRAMES)],
    ids=["no echo was ever found", "the line has an echo"],
)
def test_a_first_word_that_only_resembled_the_reply_stays_in_its_turn(
    scripted, line_echoes, first_frame
):
    verdicts = [False] * QUIET_FRAMES + [True] * MASKED_FRAMES + [False] * ONSET_FRAMES
    bare = scripted(verdicts, line_echoes)
    numbers = np.arange(LOUD - QUIET_FRAMES, LOUD + MASKED_FRAMES + ONSET_FRAMES, dtype=np.int16)
    bare.append(np.repeat(numbers, FRAME_SAMPLES))
    first = first_frame - PRE_ROLL_FRAMES
    assert bare.port.audio_of(*bare.port.opened)[::FRAME_SAMPLES].tolist() == list(numbers[first:])
    assert bare.all("speech_started")[0]["audio_start_ms"] == first * 32


def sound_over_a_reply(bare, frames):
    bare.send("response.create")
    bare.speak(("It leaves at noon.", 5000))
    bare.sound(frames)
    return bare.port.opened[0]


@pytest.mark.parametrize("line_echoes", [False, True])
def test_no_verdict_is_asked_for_while_an_echo_is_only_suspected(scripted, line_echoes):
    bare = scripted([False] * 4 + [True] * 10, line_echoes)
    turn_id = sound_over_a_reply(bare, 14)
    assert isinstance(bare.port.inputs[turn_id][-1], Pause) == line_echoes


@pytest.mark.parametrize(("first_word", "is_too_long"), [("Yeah.", False), ("", True)])
def test_a_first_word_that_the_echo_made_unreadable_counts_towards_the_rest(
    scripted, first_word, is_too_long
):
    bare = scripted([False] * 6 + [True] * 8 + [False] * 6, True)
    turn_id = sound_over_a_reply(bare, 20)
    bare.engine(Draft(turn_id, first_word, len(bare.port.audio_of(turn_id))))
    assert bare.session.is_talked_over == is_too_long


@pytest.mark.parametrize("start", [0, 20, 40])
async def test_speech_is_never_the_echo_of_plain_tones(start):
    echo = EchoDetector(SimVoice.rate_hz)
    async for tone in SimVoice().speak(words(16, start), "", 1):
        echo.play(tone)
    frames = speech(words(8, start)).reshape(-1, FRAME_SAMPLES)
    assert not any(echo.hears_echo(frame, is_speech=True) for frame in frames)


def frames_of(samples):
    return samples[: len(samples) - len(samples) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)


def finds_echo(reply, heard, echo=None):
    echo = echo or EchoDetector(LISTEN_RATE_HZ)
    echo.play(reply)
    for frame in frames_of(heard):
        echo.hears_echo(frame, is_speech=bool(frame.any()))
    return echo.line_echoes


@pytest.mark.parametrize(("reply", "said"), list(permutations(SENTENCES, 2)))
def test_other_words_in_the_replys_own_voice_are_not_its_echo(reply, said):
    assert not finds_echo(*(read_audio(FIXTURES / f"{name}.wav") for name in (reply, said)))


@pytest.mark.parametrize("divisor", [1, 30], ids=["as loud as the reply", "at -30 dB"])
@pytest.mark.parametrize("name", SENTENCES)
def test_a_reply_that_comes_back_is_its_echo(name, divisor):
    reply = read_audio(FIXTURES / f"{name}.wav")
    assert finds_echo(reply, np.pad(reply // divisor, (LISTEN_RATE_HZ * 3 // 10, 0)))


@pytest.mark.parametrize("gain_db", [-10, -22, -35])
@pytest.mark.parametrize("seed", range(3))
def test_an_echo_through_a_room_and_a_line_is_found_within_half_a_second(gain_db, seed):
    rng, reply = np.random.default_rng(seed), at_speaking_level(read_audio(FIXTURES / "long.wav"))
    until_samples = np.argmax(reply > 1000) + (300 + 500) * LISTEN_RATE_HZ // 1000
    heard = down_the_line([(0, echo_of(reply, gain_db, 300, rng))], until_samples, rng)
    echo = EchoDetector(LISTEN_RATE_HZ)
    echo.play(reply)
    for frame in frames_of(heard):
        echo.hears_echo(frame, is_speech=frame.std() > 20)
    assert echo.line_echoes


@pytest.mark.parametrize(
    ("sharpness", "is_echo"), [(4.5, False), (8, True)], ids=["chance", "sure"]
)
def test_a_sound_far_louder_than_the_echo_needs_more_than_a_chance_likeness(
    monkeypatch, sharpness, is_echo
):
    echo, reply = EchoDetector(LISTEN_RATE_HZ), read_audio(FIXTURES / "long.wav")
    assert finds_echo(reply, np.pad(reply // 30, (3200, 0))[: 2 * LISTEN_RATE_HZ], echo)
    match = SimpleNamespace(place=echo._place, sharpness=sharpness, agreement=0.5)
    monkeypatch.setattr("antiphon_engine.audio.echo._Search.match", lambda *_: match)
    loudest = max(frames_of(read_audio(FIXTURES / "capital.wav")), key=np.std)
    assert echo.hears_echo(loudest, is_speech=True) == is_echo


def test_an_echo_is_given_up_when_the_speakerphone_goes_off_and_found_when_it_comes_on():
    echo, reply = EchoDetector(LISTEN_RATE_HZ), read_audio(FIXTURES / "long.wav")
    heard = np.pad(reply // 10, (LISTEN_RATE_HZ // 5, LISTEN_RATE_HZ))
    found = [finds_echo(reply, heard * is_on, echo) for is_on in (1, 0, 1)]
    assert found == [True, False, True]


@pytest.mark.parametrize("after_end_ms", [-300, 100], ids=["before its end", "after it"])
def test_a_word_of_the_question_is_an_answer_on_a_line_with_an_echo(after_end_ms):
    rng, reply = np.random.default_rng(0), at_speaking_level(read_audio(FIXTURES / "long.wav"))
    word = at_speaking_level(read_audio(FIXTURES / "capital.wav"))[4000:10_000]
    start = len(reply) + after_end_ms * LISTEN_RATE_HZ // 1000
    sounds = [(0, echo_of(reply, -25, 200, rng)), (start, word)]
    info = replace(INFO, output_rate_hz=LISTEN_RATE_HZ, gives_drafts=False)
    bare = BareSession({"type": "server_vad"}, info=info)
    bare.send("response.create")
    asked, question = bare.last_reply_id, "Would you like the small or the large one?"
    bare.engine(ReplyStarted(asked), ReplyText(asked, question), ReplyAudio(asked, reply))
    bare.engine(ReplyEnded(asked))
    for frame in frames_of(down_the_line(sounds, start + 2 * LISTEN_RATE_HZ, rng)):
        bare.session.receive(AppendAudio(frame.tobytes()), 0)
        bare.receive(SpeechScores([float(frame.std() > 40)]))
        for turn_id in bare.port.committed:
            bare.engine(Transcript(turn_id, "Small.", final=True))
    (started,) = bare.all("speech_started")
    assert started["audio_start_ms"] > start * 1000 // LISTEN_RATE_HZ - 500
    assert bare.port.requests[bare.last_reply_id].history[-1].text == "Small."
