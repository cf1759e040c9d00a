"""A call on each transport has a record, with both sides in its audio."""

import pytest

from tests.support import webrtc
from tests.support.live import dial
from tests.support.phone import CALLER, TWILIO_FLAGS, AsteriskCall, TwilioCall
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, serving
from tests.support.sim_speech import speech, words
from tests.support.uploads import upload

SAID = words(2)


async def only_call(server):
    """Once it has ended. Also whether each side of its audio has any sound."""

    async def ended():
        calls = (await server.request("GET", "/v1/calls")).json()["data"]
        return [call["id"] for call in calls if call["status"] != "in_progress"]

    (call_id,) = await until(ended, DEADLINE_S)
    call = (await server.request("GET", f"/v1/calls/{call_id}")).json()
    peaks = (await server.request("GET", f"/v1/calls/{call_id}/peaks")).json()
    assert (call["status"], call["errors"]) == ("complete", [])
    return call, (any(peaks["caller"]), any(peaks["reply"]))


async def has_played(server):
    async def is_finished():
        (call,) = (await server.request("GET", "/v1/calls")).json()["data"]
        return (
            "playback_finished"
            in (await server.request("GET", f"/v1/calls/{call['id']}/events")).text
        )

    await until(is_finished, DEADLINE_S)


async def by_webrtc(server):
    async with webrtc.calling(server) as caller:
        caller.speak(speech(SAID, webrtc.RATE_HZ))
        await caller.until("output_audio_buffer.stopped")
        await server.request("POST", f"{webrtc.CALLS}/{caller.call_id}/hangup")


async def by_live(server):
    async with dial(server) as caller:
        await caller.say(SAID)
        await has_played(server)


def by_telephone(carrier):
    async def converse(server):
        async with carrier.dial(server, agent="plain") as call:
            await call.answered()
            await call.say(SAID)
            await call.hear_until(has_played(server))

    return converse


@pytest.mark.long
@pytest.mark.parametrize(
    ("transport", "converse"),
    [
        ("webrtc", by_webrtc),
        ("live", by_live),
        ("phone", by_telephone(AsteriskCall)),
        ("phone", by_telephone(TwilioCall)),
    ],
)
async def test_a_conversation(tmp_path, transport, converse):
    (tmp_path / "plain.yaml").write_text("description: No greeting")
    flags = ("--record", str(tmp_path / "records"), "--agents", str(tmp_path), *TWILIO_FLAGS)
    async with serving(*INSTANT, *flags) as server:
        await converse(server)
        call, sounds = await only_call(server)
        by_number = (await server.request("GET", "/v1/calls", params={"q": CALLER})).json()["data"]
    assert bool(by_number) == (transport == "phone")
    assert (call["transport"], sounds) == (transport, (True, True))
    asked, answer = (message for message in call["messages"] if message["kind"] == "speech")
    assert answer["heard_text"] == f"You said: {asked['text'].strip()}."
    assert answer["start_ms"] > asked["speech_end_ms"] and len(call["waits"]) == 1


async def test_an_upload(tmp_path):
    async with serving(*INSTANT, "--record", str(tmp_path)) as server:
        text = (await upload(server)).json()["text"]
        call, sounds = await only_call(server)
    assert (call["transport"], sounds) == ("uploads", (True, False))
    assert " ".join(message["text"].strip() for message in call["messages"]) == text


async def test_a_text_that_is_spoken(tmp_path):
    async with serving(*INSTANT, "--record", str(tmp_path)) as server:
        body = {"input": "Good morning.", "model": "tts-1", "voice": "alloy"}
        await server.request("POST", "/v1/audio/speech", json=body)
        call, sounds = await only_call(server)
    assert (call["transport"], sounds) == ("speech", (False, True))
    assert [(m["text"], m["recited"]) for m in call["messages"]] == [("Good morning.", True)]
