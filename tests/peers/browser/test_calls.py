"""The page over WebRTC.

A busy machine makes Chromium drop sound before it is sent, so a word may go, or a turn may split.
"""

import asyncio

import pytest

from antiphon_server.transports.webrtc import aiortc_internals
from tests.peers.browser.driver import OPEN_DEVICES, RATE_HZ, audio_file, visiting
from tests.peers.browser.proxy import proxying
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, serving
from tests.support.sim_speech import silence, speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")


def shares_a_word(text, said):
    return bool(set(text.split()) & set(said.split()))


async def transcribed(visitor, said):
    await visitor.until(COMPLETED, lambda event: shares_a_word(event["transcript"], said))


async def sounded(visitor):
    await until(lambda: visitor.page.evaluate("instruments.callHasSounded()"), DEADLINE_S)


async def sessions_reach(server, count):
    await until(lambda: asyncio.sleep(0, server.service.open_sessions == count), DEADLINE_S)


async def test_a_call_is_answered_aloud_interrupted_and_ended(browser):
    async with (
        serving("--api-key", "secret") as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url, webrtc=True) as visitor,
    ):
        await visitor.use_key("secret")
        await visitor.page.get_by_label("Instructions").fill("sim:words=600")
        await visitor.start()
        await visitor.say(words(4))
        await transcribed(visitor, words(4))
        await sounded(visitor)
        await visitor.status("Replying")

        await visitor.say(words(6, start=20))
        await transcribed(visitor, words(6, start=20))
        await visitor.until("conversation.item.truncated")
        await visitor.page.locator("s").first.wait_for()

        await visitor.drop("words.wav", audio_file(speech(words(2), RATE_HZ)))
        await visitor.notice("carries only the microphone")
        await visitor.say(words(4, start=40))
        await visitor.stop()
        lines = (await visitor.transcript()).splitlines()
        said = " ".join(line for line in lines if line.startswith("You:"))
        assert shares_a_word(said, words(4, start=40))
        assert not visitor.sent, "a socket was used"
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0
        await sessions_reach(server, 0)


async def test_push_to_talk_sends_only_what_is_said_while_held(browser):
    async with serving() as server, visiting(browser, server.url, webrtc=True) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=600")
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.start("Ready")
        await visitor.say(words(3))
        await visitor.say(silence(0.5, RATE_HZ))
        await visitor.push_and_say(words(4, start=10))
        heard = await visitor.caption("user")
        assert shares_a_word(heard, words(4, start=10))
        assert not shares_a_word(heard, words(3))

        await sounded(visitor)
        await visitor.say(words(3))
        assert await visitor.delay_s("assistant") > 0
        assert not visitor.all("output_audio_buffer.cleared")[1:]
        await visitor.button("Interrupt").click()
        cut = await visitor.until("conversation.item.truncated")
        await visitor.status("Ready")
        await visitor.stop()
        unheard = await visitor.page.locator("s").text_content()
        standing = (await visitor.caption("assistant")).removesuffix(unheard)
        assert abs(len(standing.split()) - cut["audio_end_ms"] / 200) <= 2
        assert await visitor.captions("user").count() == 1
        assert not visitor.all("error")


async def test_a_call_takes_the_camera_and_a_shutdown_lets_its_reply_finish(browser):
    async with (
        serving("--sim-options", '{"duplex": true}') as server,
        visiting(browser, server.url, webrtc=True) as visitor,
    ):
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.start("Ready")
        await visitor.button("Camera").click()
        video = visitor.page.get_by_label("What the camera sends")
        await until(lambda: video.evaluate("(video) => video.videoWidth"), DEADLINE_S)
        await visitor.push_and_say(words(4))
        assert "image" in await visitor.caption("assistant")
        await server.service.drain()
        await visitor.notice("The server ended the conversation")
        assert await visitor.page.locator("s, .fault").count() == 0
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0


async def test_a_call_that_ends_in_mid_reply_strikes_the_rest(browser):
    async with serving() as server, visiting(browser, server.url, webrtc=True) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=600")
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.start("Ready")
        await visitor.push_and_say(words(4))
        await sounded(visitor)
        await visitor.say(silence(1.5, RATE_HZ))
        call_id = (await visitor.until("session.created"))["session"]["id"].replace("sess", "rtc")
        assert (await server.request("POST", f"/v1/realtime/calls/{call_id}/hangup")).is_success
        await visitor.notice("The server ended the conversation")
        unheard = await visitor.page.locator("s").text_content()
        assert (await visitor.caption("assistant")).removesuffix(unheard).split()


async def test_a_call_that_is_refused_or_cannot_connect_is_explained(browser):
    async with (
        serving("--max-sessions", "1", connect_s=600) as server,
        visiting(browser, server.url, webrtc=True) as visitor,
    ):
        async with server.connect():
            await visitor.button("Start").click()
            await visitor.notice("The server is full")
        await sessions_reach(server, 0)
        # As if UDP were blocked: the page never learns where to send. Its wait is cut short.
        await visitor.page.evaluate(
            """() => {
                RTCPeerConnection.prototype.setRemoteDescription = async () => {};
                const wait = setTimeout;
                window.setTimeout = (job, ms) => wait(job, ms === 15_000 ? 0 : ms);
            }"""
        )
        await visitor.button("Start").click()
        assert "--webrtc-address" in await visitor.notice("The call could not connect")
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0
        await sessions_reach(server, 0)


async def test_a_closed_tab_frees_its_place_at_once(browser, monkeypatch):
    monkeypatch.setattr(aiortc_internals, "_CONSENT_INTERVAL_S", 600)
    async with (
        serving("--api-key", "secret") as server,
        visiting(browser, server.url, webrtc=True) as visitor,
    ):
        await visitor.use_key("secret")
        await visitor.start()
        await visitor.page.close()
        await sessions_reach(server, 0)
