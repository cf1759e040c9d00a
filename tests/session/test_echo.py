"""What is taken for a reply's echo, and what becomes of speech that was taken for it wrongly."""

from itertools import permutations

import numpy as np
import pytest

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.sim.voice import SimVoice
from antiphon_server.session.settings import ServerVad
from antiphon_server.session.turn_detector import TurnDetector
from tests.support.paths import FIXTURES
from tests.support.sim_speech import speech, words

QUIET_FRAMES, PRE_ROLL_FRAMES, MASKED_FRAMES, ONSET_FRAMES = 30, 10, 20, 3
SENTENCES = ("capital", "germany", "five_words", "weather", "interrupt")


class ScriptedEcho:
    def __init__(self, verdicts, discoveries):
        self._verdicts, self.discoveries = iter(verdicts), discoveries

    def hears_echo(self, frame, *, is_speech):
        return next(self._verdicts)


@pytest.mark.parametrize(
    ("discoveries", "first_frame"),
    [(0, QUIET_FRAMES), (1, QUIET_FRAMES + MASKED_FRAMES)],
    ids=["no echo was ever found", "the line has an echo"],
)
def test_a_first_word_that_only_resembled_the_reply_stays_in_its_turn(discoveries, first_frame):
    verdicts = [False] * QUIET_FRAMES + [True] * MASKED_FRAMES + [False] * ONSET_FRAMES
    echo = ScriptedEcho(verdicts, discoveries)
    detector = TurnDetector(ServerVad(), 0, in_turn=False, gets_verdicts=False, echo=echo)
    detector.push(np.repeat(np.arange(len(verdicts), dtype=np.int16), FRAME_SAMPLES))
    detector.add_scores([0.0] * QUIET_FRAMES + [1.0] * (MASKED_FRAMES + ONSET_FRAMES))
    began, audio = detector.cuts()
    expected = list(range(first_frame - PRE_ROLL_FRAMES, len(verdicts)))
    assert audio[::FRAME_SAMPLES].tolist() == expected
    assert began.at_samples == expected[0] * FRAME_SAMPLES


@pytest.mark.parametrize("start", [0, 20, 40])
async def test_speech_is_never_the_echo_of_plain_tones(start):
    echo = EchoDetector(SimVoice.rate_hz)
    async for tone in SimVoice().speak(words(16, start), "", 1):
        echo.play(tone)
    frames = speech(words(8, start)).reshape(-1, FRAME_SAMPLES)
    assert not any(echo.hears_echo(frame, is_speech=True) for frame in frames)


def finds_echo(reply, heard):
    echo = EchoDetector(LISTEN_RATE_HZ)
    echo.play(reply)
    for frame in heard[: len(heard) - len(heard) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES):
        echo.hears_echo(frame, is_speech=bool(frame.any()))
    return echo.discoveries > 0


@pytest.mark.parametrize(("reply", "said"), list(permutations(SENTENCES, 2)))
def test_other_words_in_the_replys_own_voice_are_not_its_echo(reply, said):
    assert not finds_echo(*(read_audio(FIXTURES / f"{name}.wav") for name in (reply, said)))


@pytest.mark.parametrize("divisor", [1, 30], ids=["as loud as the reply", "at -30 dB"])
@pytest.mark.parametrize("name", SENTENCES)
def test_a_reply_that_comes_back_is_its_echo(name, divisor):
    reply = read_audio(FIXTURES / f"{name}.wav")
    assert finds_echo(reply, np.pad(reply // divisor, (LISTEN_RATE_HZ * 3 // 10, 0)))
