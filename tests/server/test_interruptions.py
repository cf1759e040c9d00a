"""Echo, backchannels and murmurs on a real socket, with real speech and real voice detection."""

import numpy as np
import pytest

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, encode, join, resample
from antiphon_engine.audio.vad import VadStream
from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.parts import Progress
from antiphon_server.runtime import intake
from benchmarks.interruptions import Call, Trial  # noqa: TID251 (it is under test)
from tests.support.scripted_parts import (
    ScriptedModel,
    ScriptedRecogniser,
    ScriptedVoice,
    detector,
)
from tests.support.server import COMPLETED, fixture, serving
from tests.support.sim_speech import silence, speech

STARTED = "input_audio_buffer.speech_started"
ANSWER = "Let me see. The train left the station early. It is on time."


def cascade(heard):
    """It gives no drafts. Its voice says a whole recording for each clause."""
    voice = ScriptedVoice(*[[fixture("long.wav", ScriptedVoice.rate_hz)]] * 3)
    recogniser = ScriptedRecogniser(*[[Progress(heard, 0)]] * 9)
    return Cascade("test", recogniser, ScriptedModel([ANSWER], ["Yes?"]), voice, detector())


async def told_of(audio, heard, *flags, **query):
    async with (
        serving(*flags, engine=cascade(heard)) as server,
        server.connect(**query) as caller,
    ):
        await caller.update(audio={"input": {"format": {"type": "audio/pcmu"}}})
        await caller.respond()
        caller.events.clear()
        await caller.say(encode(resample(audio, LISTEN_RATE_HZ, 8000), "audio/pcmu"))
        await caller.sync()
    return [event["type"] for event in caller.events[:-1]]


def echo(gain_db, delay_ms):
    reply = fixture("long.wav", LISTEN_RATE_HZ)[: 5 * LISTEN_RATE_HZ]
    return join([silence(delay_ms / 1000), (reply * 10 ** (gain_db / 20)).astype(np.int16)])


@pytest.mark.parametrize(("gain_db", "delay_ms"), [(-20, 120), (-35, 120), (-10, 600)])
async def test_a_reply_is_not_interrupted_by_its_own_echo(gain_db, delay_ms):
    assert await told_of(echo(gain_db, delay_ms), "Invented words.") == []


async def test_a_caller_is_heard_over_the_echo():
    audio, caller = echo(-20, 120), fixture("interrupt.wav", LISTEN_RATE_HZ)
    audio[2 * LISTEN_RATE_HZ :][: len(caller)] += caller // 2
    assert STARTED in await told_of(audio, "Wait, stop talking.")


@pytest.mark.parametrize("audio", [echo(-20, 120), speech("amber")], ids=["echo", "backchannel"])
async def test_a_setting_lets_any_speech_interrupt(audio):
    assert (await told_of(audio, "Yeah.", "--interrupt-on", "speech"))[0] == STARTED


async def test_only_a_client_with_extensions_learns_of_a_backchannel_at_once():
    audio = join([speech("amber"), silence(1)])
    assert await told_of(audio, "Yeah.") == []
    assert await told_of(audio, "Yeah.", extensions=1) == [
        "input_audio_buffer.overlap_started",
        "input_audio_buffer.overlap_dismissed",
    ]


@pytest.mark.long
async def test_an_assent_reaches_a_client_that_has_stopped_sending_audio():
    voice = ScriptedVoice([np.ones(ScriptedVoice.rate_hz * 3 // 2, np.int16)])
    recogniser = ScriptedRecogniser([Progress("Yeah.", 0)])
    engine = Cascade("test", recogniser, ScriptedModel(["Hello."]), voice, detector())
    detection = {"type": "server_vad", "create_response": False}
    async with (
        serving(engine=engine) as server,
        server.connect(rate_hz=16_000, turn_detection=detection, extensions=1) as caller,
    ):
        await caller.respond()
        await caller.say(join([speech("amber"), silence(0.6)]))
        await caller.until("input_audio_buffer.overlap_dismissed")
        assert (await caller.until(COMPLETED))["transcript"] == "Yeah."


async def test_the_rest_of_the_answer_comes_after_a_long_murmur():
    async with serving(engine=cascade("Hmm.")) as server, server.connect(rate_hz=16_000) as caller:
        [item] = (await caller.respond())["output"]
        await caller.say(speech("amber apple arrow"))
        await caller.until(STARTED)
        first_clause_ms = len(fixture("long.wav", LISTEN_RATE_HZ)) // 16 + 1
        place = {"item_id": item["id"], "content_index": 0, "audio_end_ms": first_clause_ms}
        await caller.send("conversation.item.truncate", **place)
        await caller.say(silence(1))
        [rest] = (await caller.until("response.done"))["response"]["output"]
    assert rest["content"][0]["transcript"] == ANSWER.removeprefix("Let me see. ")


async def test_a_slow_recogniser_does_not_hold_up_a_caller_who_talks_over_a_reply(monkeypatch):
    monkeypatch.setattr(intake, "_VERDICT_DEADLINE_S", 3600)
    monkeypatch.setattr(ScriptedRecogniser, "gives_drafts", True)  # It never gives one.
    async with serving(engine=cascade("")) as server, server.connect(rate_hz=16_000) as caller:
        await caller.respond()
        await caller.say(speech("amber apple arrow"))
        assert (await caller.until(STARTED))["audio_start_ms"] == 0


@pytest.mark.parametrize(("heard", "stops"), [("Emma.", True), ("Yeah.", False), ("", False)])
async def test_the_benchmark_tells_a_stop_from_a_kept_word_and_a_lost_one(heard, stops):
    line = join([silence(1), speech("amber"), silence(1.16)])
    call = Call(ANSWER, np.zeros(8 * LISTEN_RATE_HZ, np.int16), line.reshape(80, -1), 1000)
    async with serving(engine=cascade(heard)) as server:
        scores = await detector().score(VadStream(), line)
        result = await Trial(call, server.service).run(scores, wants_words=True)
    assert (result.stopped_at_ms is not None, result.transcript) == (stops, heard)
