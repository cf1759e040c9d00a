"""Two calls to examples/clinic, from baresip through Asterisk and from the stand-in for Twilio.

Whisper, Piper and the MCP server are real. The chat model is scripted, because none that calls
tools is small enough to run here.
"""

import asyncio
import contextlib
import json
import re
import socket
import sys

import pytest

from antiphon_engine.audio import pcm
from antiphon_engine.audio.files import read_audio
from antiphon_server.tools.word_errors import count_errors
from tests.peers.phone.pbx import KEY, RATE_HZ, asterisk, running, softphone
from tests.support import polling
from tests.support.backends import Backend, Call, Reply
from tests.support.paths import ROOT, shared
from tests.support.phone import CALLED, TWILIO_FLAGS, TwilioCall
from tests.support.server import COMPLETED, DEADLINE_S, Caller, fixture, server_process

CLINIC = ROOT / "examples/clinic"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
# A person's voice, from LibriSpeech.
RECORDING, ITS_WORDS = "ls-533-1066-0009.flac", "something is going to occur he said"
WORDS, STOPPED = "response.output_audio_transcript.delta", "output_audio_buffer.stopped"
GREETING = "Good morning, Riverside Clinic. How can I help?"
GOODBYE = "Thank you for calling, and have a good day."
ADVICE = "Please come ten minutes early. " + "Bring your card and your list of medicines. " * 12


def receptionist(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return Reply(f"{last['content']} {ADVICE}")
    if keys := re.search(r"keypad: (\d+)#", last["content"].rpartition("(")[2]):
        return Reply(calls=[Call("find_appointment", json.dumps({"booking_number": keys[1]}))])
    if re.search("stop|talking", last["content"].lower()):
        transfer = Call("transfer_call", '{"target": "reception"}')
        return Reply("I will put you through to the front desk.", [transfer])
    if re.search("kitchen|window", last["content"].lower()):
        return Reply(GOODBYE, [Call("end_call")])
    return Reply("What is your booking number?")


@pytest.fixture(scope="module")
def clinic(local_models, loopback_only, tmp_path_factory):
    with Backend() as chat:
        chat.default_reply = receptionist
        flags = ("--engine", "local", "--llm-url", chat.url, "--port", "8000", "--api-key", KEY)
        flags += ("--agents", CLINIC, "--record", tmp_path_factory.mktemp("records"))
        # A busy machine must not be taken for a silent caller.
        flags += (*TWILIO_FLAGS, "--silence-timeout", "0", "--keypad-ms", "60000")
        env = {"CLINIC_URL": "http://127.0.0.1:8200/mcp", "HF_HUB_OFFLINE": "1"}
        with server_process(*flags, env=env) as server:
            yield server


@pytest.fixture(autouse=True)
async def diary(clinic):
    async def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 8200)) == 0

    async with running(sys.executable, CLINIC / "server.py"):
        await polling.until(is_listening, DEADLINE_S)
        yield


class ThroughAsterisk:
    def __init__(self, caller, desk):
        self._caller, self._desk = caller, desk
        self.say, self.press = caller.say, caller.press

    @contextlib.asynccontextmanager
    async def dial(self):
        await self._caller.dial(CALLED)
        yield

    async def wait_for_transfer(self):
        await self._desk.until("CALL_ESTABLISHED")
        await self._desk.command("hangup")
        return await self.wait_for_hang_up()

    async def wait_for_hang_up(self):
        await self._caller.until("CALL_CLOSED")
        return await self._caller.heard()


class ThroughTwilio:
    def __init__(self, server):
        self._server = server

    @contextlib.asynccontextmanager
    async def dial(self):
        async with TwilioCall.dial(self._server, agent="clinic") as call, call.in_real_time():
            self._call, self.press = call, call.press
            yield

    async def say(self, samples):
        self._call.microphone = samples

    async def wait_for_transfer(self):
        assert await self._call.outcome() == ("transfer", "sip:desk@pbx")
        await self._call.target_answers()
        return pcm.decode(bytes(self._call.played), self._call.encoding)

    async def wait_for_hang_up(self):
        assert await self._call.outcome() == ("hangup",)
        return pcm.decode(bytes(self._call.played), self._call.encoding)


@pytest.fixture(params=["asterisk", "twilio"])
async def telephone(request, clinic, tmp_path):
    if request.param == "twilio":
        yield ThroughTwilio(clinic)
        return
    async with (
        asterisk(tmp_path),
        softphone(tmp_path, "softphone", 4444) as caller,
        softphone(tmp_path, "desk", 4445) as desk,
    ):
        yield ThroughAsterisk(caller, desk)


@contextlib.asynccontextmanager
async def greeted(server, telephone):
    """Dials, and gives the call's sideband and its session's id once the greeting has played."""
    old_lines = len(server.log)

    async def ids():
        return re.search(r"(rtc_\w+) is answered .* (sess_\w+)", "".join(server.log[old_lines:]))

    async with telephone.dial():
        call_id, session_id = (await polling.until(ids, DEADLINE_S)).groups()
        async with server.open_socket(call_id=call_id, headers=AUTHORIZED) as events:
            sideband = Caller(events)
            await sideband.until(STOPPED)
            yield sideband, session_id


async def transcript_of(server, samples):
    upload = {"file": ("heard.wav", pcm.to_wav(samples, RATE_HZ))}
    options = {"files": upload, "data": {"model": "any", "language": "en"}, "headers": AUTHORIZED}
    answer = await server.request("POST", "/v1/audio/transcriptions", **options)
    return answer.raise_for_status().json()["text"].lower()


async def record_of(server, session_id):
    async def complete():
        record = (await server.request("GET", f"/v1/calls/{session_id}", headers=AUTHORIZED)).json()
        return record.get("status") == "complete" and record

    return await polling.until(complete, DEADLINE_S)


def heard_replies(record):
    replies = (message for message in record["messages"] if message["role"] == "assistant")
    return ["".join(w["text"] for w in reply["words"] if w["heard"]) for reply in replies]


async def test_a_caller_speaks_keys_in_a_number_interrupts_and_is_transferred(clinic, telephone):
    speech = await asyncio.to_thread(read_audio, shared("speech") / RECORDING, rate_hz=RATE_HZ)
    async with greeted(clinic, telephone) as (sideband, session_id):
        await telephone.say(speech)
        await sideband.until(STOPPED)
        said = " ".join(event["transcript"] for event in sideband.all(COMPLETED))
        assert count_errors(ITS_WORDS, said) <= 3, said

        await telephone.press("1234#")
        # The voice works only a few seconds ahead, so by then the first sentence has been heard.
        while "".join(event["delta"] for event in sideband.all(WORDS)).count("medicines") < 3:
            await sideband.until(WORDS)
        await telephone.say(fixture("interrupt.wav", RATE_HZ))
        await sideband.until("output_audio_buffer.cleared")
        heard = await transcript_of(clinic, await telephone.wait_for_transfer())

    keys = sideband.all("input_audio_buffer.dtmf_event_received")
    assert [key["event"] for key in keys] == list("1234#")
    # Piper never says a word twice alike, so Whisper may miss one.
    assert re.search("(morning|clinic).*(booking|number).*(tuesday|10.30).*(front|desk)", heard), (
        heard
    )
    record = await record_of(clinic, session_id)
    assert 0 < " ".join(heard_replies(record)).count("Bring") < 12
    assert (record["agent"], record["transport"]) == ("clinic", "phone")
    [lookup] = [tool for tool in record["tools"] if tool["name"] == "find_appointment"]
    assert "Tuesday at 10:30" in lookup["output"]
    assert any(overlap["interrupted"] for overlap in record["overlaps"])
    assert "sip:desk@pbx" in json.dumps(record["notes"])
    assert "did not report the transfer" not in "".join(clinic.log)


async def test_the_agent_ends_a_call_once_its_goodbye_has_been_heard(clinic, telephone):
    async with greeted(clinic, telephone) as (_, session_id):
        await telephone.say(fixture("five_words.wav", RATE_HZ))
        heard = await transcript_of(clinic, await telephone.wait_for_hang_up())
    assert count_errors(f"{GREETING} {GOODBYE}", heard) <= 4, heard
    record = await record_of(clinic, session_id)
    assert record["ended"]["cause"] == "agent_ended"
    assert heard_replies(record) == [GREETING, GOODBYE]
