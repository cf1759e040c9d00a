"""Conversations over WebRTC, with aiortc as the caller."""

import asyncio

import numpy as np
import pytest
from aiortc import RTCDtlsTransport
from aiortc.rtp import RtpPacket, is_rtcp
from openai import AsyncOpenAI

from antiphon_server.session.events import SessionEnded, SpeechStarted
from antiphon_server.transports.media import player
from antiphon_server.transports.webrtc.opus import Decoder
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, Caller
from tests.support.sim_server import gauge_reaches, reply_text, simulating
from tests.support.sim_speech import speech, words
from tests.support.webrtc import CALLS, RATE_HZ, calling, post_offer, unconnected

STARTED, STOPPED, CLEARED = (f"output_audio_buffer.{x}" for x in ("started", "stopped", "cleared"))
QUEUED = "output_audio_buffer.queued"
TRUNCATED = "conversation.item.truncated"
WORD_MS = 200


@pytest.fixture
async def server():
    async with simulating() as server:
        yield server


async def start_reply(caller, word_count):
    await caller.type(f"sim:words={word_count}")
    await caller.send("response.create")
    return (await caller.until(STARTED))["response_id"]


async def remembered_words(caller):
    await caller.type("sim:history")
    history = reply_text(await caller.respond(output_modalities=["text"]))
    return history.partition("assistant: ")[2].partition(" | ")[0].split()


async def test_speech_gets_a_spoken_reply_whatever_format_the_session_names(server):
    telephone = {"format": {"type": "audio/pcmu"}}
    async with calling(server, session={"audio": {"output": telephone}}) as caller:
        await caller.update(audio={"input": telephone})
        caller.speak(speech(words(2), RATE_HZ))
        assert (await caller.until(COMPLETED))["transcript"] == words(2)
        stopped = await caller.until(STOPPED)
        [started], [done] = caller.all(STARTED), caller.all("response.done")
        assert started["response_id"] == stopped["response_id"] == done["response"]["id"]
        reply_s = len(reply_text(done["response"]).split()) * WORD_MS / 1000
        await caller.wait_for_sound(0.7 * reply_s)
        assert not caller.all("response.output_audio.delta") and not caller.all(QUEUED)
    await gauge_reaches(server, "antiphon_sessions", 0)


async def test_a_call_with_extensions_is_told_how_long_a_replys_audio_is(server):
    async with calling(server, params={"extensions": "1"}) as caller:
        await caller.type("sim:words=3")
        await caller.respond()
        assert sum(event["duration_ms"] for event in caller.all(QUEUED)) == 3 * WORD_MS


async def test_speech_cuts_a_reply_and_the_history_keeps_what_was_played(server):
    vad = {"type": "server_vad", "create_response": False}
    async with calling(server, session={"audio": {"input": {"turn_detection": vad}}}) as caller:
        reply_id = await start_reply(caller, 600)
        caller.speak(speech(words(3), RATE_HZ))
        played_ms = (await caller.until(TRUNCATED))["audio_end_ms"]
        assert [event["response_id"] for event in caller.all(CLEARED)] == [reply_id]
        assert (await caller.until(COMPLETED))["transcript"] == words(3)
        assert 0 < caller.sound_s() <= played_ms / 1000 + 0.1
        assert len(await remembered_words(caller)) == pytest.approx(played_ms / WORD_MS, abs=1)
        assert not caller.all(STOPPED)


class Wire:
    """Keeps the sound of each packet that the server sends. As a transport, it sees a barge-in."""

    quiet_since_s = None

    def __init__(self, monkeypatch, caller):
        self.frames, self.barged_in, self._ended = [], asyncio.Event(), asyncio.Event()
        decoder, send = Decoder(), RTCDtlsTransport._send_rtp

        async def tapped(transport, data):
            if transport is not caller.sender.transport and not is_rtcp(data):
                self.frames.append(decoder.decode(RtpPacket.parse(data).payload))
            await send(transport, data)

        monkeypatch.setattr(RTCDtlsTransport, "_send_rtp", tapped)

    async def run(self):
        await self._ended.wait()

    def on_event(self, event):
        if isinstance(event, SpeechStarted):
            self.barged_in.set()
        elif isinstance(event, SessionEnded):
            self._ended.set()

    async def wait_for_room(self, *, for_reply):
        pass


@pytest.mark.long
@pytest.mark.parametrize("made_in_full", [False, True])
async def test_a_barge_in_empties_the_output_within_100_ms(server, monkeypatch, made_in_full):
    if made_in_full:
        monkeypatch.setattr(player, "_MAX_AHEAD_S", 600)
    vad = {"type": "server_vad", "create_response": False}
    async with calling(server, session={"audio": {"input": {"turn_detection": vad}}}) as caller:
        wire = Wire(monkeypatch, caller)
        server.service.find_session(caller.events[0]["session"]["id"]).attach(wire)
        await start_reply(caller, 200)
        if made_in_full and not caller.all("response.done"):
            await caller.until("response.done")
        assert bool(caller.all("response.done")) == made_in_full
        caller.speak(speech(words(3), RATE_HZ))
        async with asyncio.timeout(DEADLINE_S):
            await wire.barged_in.wait()
        sent_before = len(wire.frames)
        await until(lambda: asyncio.sleep(0, len(wire.frames) > sent_before + 25), DEADLINE_S)
    loud = np.flatnonzero(np.abs(np.concatenate(wire.frames).astype(int)) > 200)
    overrun_ms = (loud[-1] - sum(map(len, wire.frames[:sent_before]))) * 1000 / RATE_HZ
    assert overrun_ms > -500, "the reply had fallen silent before the barge-in"
    assert overrun_ms <= 100


@pytest.mark.long
async def test_clearing_cuts_a_reply_that_is_done_but_still_playing(server):
    async with calling(server) as caller:
        await caller.send("output_audio_buffer.clear")
        await caller.until(CLEARED)
        await caller.type("sim:words=14")
        reply_id = (await caller.respond())["id"]
        await caller.send("output_audio_buffer.clear")
        played_ms = (await caller.until(TRUNCATED))["audio_end_ms"]
        assert len(await remembered_words(caller)) == pytest.approx(played_ms / WORD_MS, abs=1)
        assert [event["response_id"] for event in caller.all(CLEARED)] == ["", reply_id]


@pytest.mark.long
async def test_a_sentence_is_transcribed_right_with_one_packet_in_twenty_lost(server):
    async with calling(server, session={"type": "transcription"}) as caller:
        caller.drop_audio(0.05, seed=1)
        caller.speak(speech(words(12), RATE_HZ))
        assert (await caller.until(COMPLETED))["transcript"] == words(12)
    assert caller.packets_dropped >= 10


async def test_a_sideband_runs_a_tool_and_leaves_and_then_the_call_is_hung_up(server):
    async with calling(server) as caller:
        async with server.open_socket(call_id=caller.call_id) as socket:
            sideband = Caller(socket)
            await sideband.until("session.created")
            await sideband.update(tools=[{"type": "function", "name": "look_up"}])
            await caller.type("sim:call")
            await caller.send("response.create")
            [call] = (await sideband.until("response.done"))["response"]["output"]
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": "42"}
            await sideband.send("conversation.item.create", item=result)
            await sideband.send("response.create")
        await caller.until(STOPPED)
        assert "42" in reply_text(caller.all("response.done")[-1]["response"])

        hangup = f"{CALLS}/{caller.call_id}/hangup"
        assert (await server.request("POST", hangup)).status_code == 200
        await caller.wait_for_hang_up()
        assert (await server.request("POST", hangup)).status_code == 404


@pytest.mark.long
async def test_openais_sdk_makes_a_call_and_hangs_up(server):
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        async with unconnected() as caller:
            session = {"type": "realtime", "instructions": "Be brief."}
            answer = await client.realtime.calls.create(sdp=await caller.offer(), session=session)
            await caller.accept(answer.text)
            created = await caller.until("session.created")
            assert created["session"]["instructions"] == "Be brief."
            call_id = answer.response.headers["Location"].rpartition("/")[2]
            async with client.realtime.connect(call_id=call_id) as sideband:
                assert (await sideband.recv()).session.instructions == "Be brief."
                await client.realtime.calls.hangup(call_id)
                assert [event async for event in sideband] == []


async def test_an_offer_with_a_camera_connects_and_is_told_to_send_no_video(server):
    async with unconnected() as caller:
        camera = caller.connection.addTransceiver("video")
        await caller.accept((await post_offer(server, await caller.offer())).text)
        await caller.until("session.created")
        assert camera.currentDirection == "inactive"


async def test_events_that_a_call_cannot_carry_are_refused_and_it_goes_on(server):
    async with calling(server) as caller:
        await caller.send("input_audio_buffer.append", audio="AAAA")
        assert "on its track" in (await caller.until("error"))["error"]["message"]
        await caller.send("session.update", session={"audio": "loud"})
        assert (await caller.until("error"))["error"]["param"] == "session.audio"
        async with server.open_socket(call_id=caller.call_id) as socket:
            await Caller(socket).update(instructions="é" * 200_000)
        assert (await caller.until("error"))["error"]["code"] == "event_too_large"
        await caller.sync()


@pytest.mark.long
async def test_draining_lets_a_reply_play_to_its_end(server):
    async with calling(server) as caller:
        await start_reply(caller, 8)
        await asyncio.gather(server.service.drain(), caller.wait_for_hang_up())
        assert caller.sound_s() > 0.7 * 8 * WORD_MS / 1000
