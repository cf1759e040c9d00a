"""`antiphon bench --conversations`."""

import asyncio
import base64
import json
import random
import types

import numpy as np
import pytest
import soundfile

from antiphon_server.client import ClientError
from antiphon_server.tools.bench import caller, conversation_caller
from antiphon_server.tools.bench.caller import Timings, Workload
from antiphon_server.tools.bench.conversation_caller import ConversationCaller, as_sentence
from antiphon_server.tools.bench.report import Report, verdict
from tests.support.server import server_process
from tests.support.sim_speech import silence
from tests.support.virtual_time import now_s, on_virtual_time

BYTES_PER_S = 48_000
SENTENCE = b"\1\1" * 24_000


def audio(seconds):
    delta = base64.b64encode(bytes(round(seconds * BYTES_PER_S))).decode()
    return {"type": "response.output_audio.delta", "delta": delta}


def done(status="completed"):
    details = {"error": {"code": "backend_error", "message": "The voice is down."}}
    return {"type": "response.done", "response": {"status": status, "status_details": details}}


class ScriptedSession:
    """Answers each sentence with the script: events, at their seconds from the sentence's end."""

    def __init__(self, script):
        self.sentences_began_s, self.commits, self.silent_bytes = [], 0, 0
        self._script, self._heard_bytes = script, 0
        self._events = asyncio.Queue()

    def __aiter__(self):
        return self

    async def __anext__(self):
        return await self._events.get()

    async def stream(self, chunk):
        if not any(chunk):
            self.silent_bytes += len(chunk)
            return
        if self._heard_bytes % len(SENTENCE) == 0:
            self.sentences_began_s.append(began_s := now_s() - len(chunk) / BYTES_PER_S)
            for after_s, event in self._script:
                at_s = began_s + len(SENTENCE) / BYTES_PER_S + after_s
                asyncio.get_running_loop().call_at(at_s, self._events.put_nowait, event)
        self._heard_bytes += len(chunk)

    async def commit(self):
        self.commits += 1

    async def send(self, event):
        assert event == {"type": "response.create"}


@pytest.fixture
def converse(monkeypatch):
    for module in (caller, conversation_caller):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=now_s))

    async def run(script, seconds=0, server_vad=True):
        session, timings = ScriptedSession(script), Timings()
        load = Workload("", None, b"", seconds, server_vad, replies=True, sentences=(SENTENCE,))
        talker = ConversationCaller(session, load, timings, random.Random(0))
        try:
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(talker.listen())
                await talker.talk(now_s() + seconds)
                listening.cancel()
        except* ClientError as errors:
            timings.failure = str(errors.exceptions[0])
        return session, timings

    return run


@pytest.mark.parametrize("server_vad", [True, False])
@on_virtual_time
async def test_a_caller_hears_each_reply_out_before_it_speaks_again(converse, server_vad):
    session, timings = await converse([(0.6, audio(5)), (0.7, done())], 10, server_vad)
    assert timings.first_audio_ms == pytest.approx([600, 600])
    assert (timings.reply_ms, timings.stalled_replies) == ([5000, 5000], 0)
    first_s, second_s = session.sentences_began_s
    # The sentence, the wait, the buffer and the reply, and then a pause.
    assert 0.2 <= second_s - first_s - (1 + 0.6 + 0.1 + 5) <= 0.85
    assert session.commits == (0 if server_vad else 2)
    quiet_s = now_s() - 2 if server_vad else 0
    assert session.silent_bytes / BYTES_PER_S == pytest.approx(quiet_s)


@pytest.mark.parametrize(("second_at_s", "stalls"), [(1.59, 0), (1.61, 1)])
@on_virtual_time
async def test_a_reply_stalls_when_the_buffer_runs_dry(converse, second_at_s, stalls):
    script = [(0.5, audio(1)), (second_at_s, audio(1)), (1.7, audio(1)), (1.8, done())]
    _, timings = await converse(script)
    assert (timings.stalled_replies, timings.reply_ms) == (stalls, [3000])


@pytest.mark.parametrize(
    "early",
    [
        [(-0.5, audio(1)), (-0.4, done())],
        [(-0.5, audio(1)), (0.1, done())],
        [(0.1, audio(1)), (0.2, done("cancelled"))],
    ],
)
@on_virtual_time
async def test_a_reply_to_a_part_of_the_sentence_is_not_timed(converse, early):
    _, timings = await converse([*early, (0.9, audio(2)), (1, done())])
    assert timings.first_audio_ms == pytest.approx([900])
    assert (timings.reply_ms, timings.stalled_replies) == ([2000], 0)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([(1, audio(1))], "no whole spoken reply within 30 s"),
        ([(1, done())], "had no audio"),
        ([(1, audio(1)), (2, done("failed"))], "The voice is down."),
    ],
)
@on_virtual_time
async def test_a_turn_with_no_spoken_reply_fails_the_call(converse, script, cause):
    _, timings = await converse(script)
    assert cause in timings.failure and not timings.first_audio_ms


def test_a_sentence_ends_with_its_last_loud_sample():
    clip = np.array([0, -32768, 0, 2000, 1000, 0], np.int16)
    assert as_sentence(clip) == bytes(1920 - 8) + clip[:4].tobytes()


def test_a_silent_sentence_is_refused(antiphon, tmp_path):
    soundfile.write(tmp_path / "hush.wav", silence(0.1), 16000)
    ran = antiphon("bench", "--conversations", "--audio", tmp_path / "hush.wav")
    assert ran.code == 1 and "hush.wav is silent" in ran.err


def new_report(**fields):
    return Report(
        turn_detection="manual", silence_wait_ms=0, replies=True, seconds=1, limit_ms=800, **fields
    )


def test_a_level_holds_with_under_two_percent_stalling():
    report = new_report(conversations=True)
    for callers, replies in ((1, 51), (2, 50)):
        one = Timings(first_audio_ms=[800] * replies, reply_ms=[1] * replies, stalled_replies=1)
        report.add([one] * callers)
    assert verdict(report) == (
        "Capacity: 1 conversation within p95 800 ms, with under 2% of replies stalling."
    )


def test_other_runs_are_saved_without_the_fields_of_conversations():
    report = new_report()
    report.add([Timings([10.0])])
    saved = json.loads(report.as_json())
    assert "conversations" not in saved and list(saved["levels"][0])[-1] == "holds"


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--server-vad",)])
def test_the_admitted_are_timed_and_the_refused_counted(antiphon, tmp_path, flags):
    # The voice is slower than real time, so every reply stalls.
    options = json.dumps({"step_ms": 0, "voice_pace": 2})
    saved = tmp_path / "run.json"
    flags += ("--conversations", "--streams", 3, "--seconds", 0.3, "--json", saved)
    with server_process("--engine", "sim", "--sim-options", options, "--max-sessions", "2") as up:
        ran = antiphon("bench", "--url", up.url, *flags)
    [level] = json.loads(saved.read_text())["levels"]
    assert (level["turns"], level["failed_streams"], level["refused_streams"]) == (2, 1, 1), ran.out
    assert (level["stalled_share"], level["holds"], ran.code) == (1, False, 0)
    # The first word takes 400 ms to make, and follows the silence wait.
    assert level["first_audio_ms"]["p50"] >= (500 if "--server-vad" in flags else 400)
    assert ("silence wait included" in ran.out) == ("--server-vad" in flags)
    assert antiphon("bench", "--from-json", saved).out.endswith(ran.out)
