"""The page never shows a transcript as finished, or words as heard, when they are not."""

import io

import av
import numpy as np
import pytest

from tests.peers.browser.driver import RATE_HZ, STOP, audio_file, visiting
from tests.peers.browser.proxy import proxying
from tests.support.backends import Backend, Reply, Speech
from tests.support.polling import until
from tests.support.server import DEADLINE_S, server_process, serving
from tests.support.sim_speech import silence, speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOT_DELIVERED = "Not delivered: what was said here did not reach the server."
PHONE = {"viewport": {"width": 320, "height": 568}}
NEXT_WORD_IS_IN_VIEW = """(log) => {
    const [[line]] = [...CSS.highlights.get("unplayed")].map((range) => range.getClientRects());
    const { top, bottom } = log.getBoundingClientRect();
    return line.top >= top && line.bottom <= bottom;
}"""


async def after_sending(visitor, appends, script):
    """Runs a script in the page when it has sent that many pieces of audio."""
    await visitor.page.evaluate(
        """(left) => {
            const { send } = WebSocket.prototype;
            WebSocket.prototype.send = function (message) {
                if (message.includes("buffer.append") && --left === 0) queueMicrotask(() => SCRIPT);
                send.call(this, message);
            };
        }""".replace("SCRIPT", script),
        appends,
    )


async def test_a_killed_servers_call_strikes_what_a_slow_voice_had_not_said(browser):
    with Backend() as backend:
        backend.default_reply = Reply("Go on now. Do it all. We are in. It is on. Be at one.")
        backend.default_speech = Speech(seconds_per_word=1)
        flags = ("--llm-url", backend.url, "--tts-url", backend.url, "--workers", "1")
        with server_process("--engine", "sim", *flags) as server:
            async with visiting(browser, server.url, webrtc=True) as visitor:
                await visitor.page.get_by_label("Push to talk").check()
                await visitor.start("Ready")
                await visitor.push_and_say(words(4))
                # Text runs 3 s ahead of its sound, so the second sentence is only now beginning.
                await visitor.captions("assistant").filter(has_text="We are").wait_for()
                server.process.kill()
                await visitor.push_and_say(words(2))
                unheard = await visitor.page.locator("s").text_content()
                assert "it all. We are" in unheard and "Go" not in unheard
                await visitor.page.get_by_text("waiting for the connection").wait_for()
                await visitor.stop()
                transcript = await visitor.transcript()
                assert f"[not heard: {unheard}]" in transcript and NOT_DELIVERED in transcript


async def test_a_call_that_is_hung_up_as_a_finished_reply_plays_strikes_its_end(browser):
    async with serving() as server, visiting(browser, server.url, webrtc=True) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=14")
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.start("Ready")
        await visitor.push_and_say(words(4))
        await visitor.until("response.done")
        session_id = (await visitor.until("session.created"))["session"]["id"]
        await server.request("POST", f"/v1/realtime/calls/rtc{session_id[4:]}/hangup")
        await visitor.notice("The server ended the conversation")
        assert await visitor.page.locator("s").count() == 1


async def test_while_reconnecting_an_interruption_strikes_and_speech_is_marked(browser):
    async with (
        serving() as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.page.get_by_label("Instructions").fill("sim:words=200")
        await visitor.start()
        await visitor.say(words(2))
        await visitor.until("response.done")
        await visitor.until("playback.ack")
        proxy.go_down()
        await visitor.status("Reconnecting")
        await visitor.button("Interrupt").focus()
        await visitor.page.keyboard.press("Enter")
        assert await visitor.page.locator("s").count() == 1
        assert await visitor.button("Interrupt").is_disabled()
        assert await visitor.page.evaluate("document.activeElement.id") == "interrupt"

        await visitor.say(words(2, start=20))
        assert (await visitor.transcript()).endswith("You: [waiting for the connection]\n")
        proxy.flowing.set()
        await visitor.captions("user").filter(has_text=words(2, start=20)).wait_for()
        assert "waiting" not in await visitor.transcript()

        proxy.go_down()
        await visitor.status("Reconnecting")
        await visitor.say(words(2, start=40))
        await visitor.stop()
        assert (await visitor.transcript()).endswith(f"You: [{NOT_DELIVERED}]\n")


async def test_a_transcript_that_is_still_coming_is_marked(browser):
    stalls = '{"fault": "no_final", "deadline_s": 600}'
    async with (
        serving("--sim-options", stalls, drain_s=0) as server,
        visiting(browser, server.url) as visitor,
    ):
        await visitor.drop("talk.wav", audio_file(speech(words(12), RATE_HZ)))
        await visitor.status("Transcribing")
        await visitor.captions("user").filter(has_text=words(2)).wait_for()
        assert await visitor.page.get_by_text("still being transcribed").is_visible()
        assert (await visitor.transcript()).endswith(" [still being transcribed]\n")


async def test_on_a_phone_a_long_reply_is_followed_as_it_plays_and_its_rest_is_marked(browser):
    async with serving() as server, visiting(browser, server.url, **PHONE) as visitor:
        page, log = visitor.page, visitor.page.get_by_role("log")
        name = f"{'recording_' * 6}.wav"
        await visitor.drop(name, audio_file(silence(1, RATE_HZ)))
        await page.get_by_text(f"No speech was found in {name}.").wait_for()
        box = await page.locator(".fault").bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 320

        await visitor.button("Settings").click()
        await page.get_by_label("Instructions").fill("sim:words=200")
        await visitor.button("Settings").click()
        await visitor.drop("words.wav", audio_file(speech(words(2), RATE_HZ)))
        reply = await visitor.caption("assistant")
        await visitor.until("playback.ack", lambda event: event["played_ms"] >= 1000)
        await page.evaluate("new Promise(requestAnimationFrame)")
        assert await log.evaluate(NEXT_WORD_IS_IN_VIEW)
        top = await log.evaluate("log => log.scrollTop")
        await until(lambda: log.evaluate(f"log => log.scrollTop > {top}"), DEADLINE_S)

        unplayed = await visitor.unplayed()
        assert reply.endswith(unplayed) and 50 < len(unplayed.split()) <= 196
        line = (await visitor.transcript()).splitlines()[-1]
        played, _, rest = line.removeprefix("Assistant: ").partition(" [not played yet: ")
        assert f"{played} {rest}" == f"{reply}]"


async def test_a_file_gets_no_reply_if_transcribe_only_is_chosen_as_it_is_sent(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await after_sending(visitor, 2, "document.getElementById('transcribe-only').click()")
        await visitor.drop("talk.wav", audio_file(speech(words(20), RATE_HZ)))
        assert await visitor.caption("user") == words(20)
        await visitor.stop()
        assert not visitor.all("response.created") and not visitor.all("error")


@pytest.mark.parametrize(
    ("opening_s", "words_sent", "verdict"),
    [(0, f"{words(10)} ", ""), (30, "", " [No speech was found in that part.]")],
)
async def test_a_file_that_is_stopped_is_judged_by_the_part_that_was_sent(
    browser, opening_s, words_sent, verdict
):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await after_sending(visitor, 2, STOP)
        parts = [silence(opening_s, RATE_HZ), speech(words(10), RATE_HZ)]
        samples = np.concatenate([*parts, silence(61 - opening_s, RATE_HZ)])
        await visitor.drop("talk.wav", audio_file(samples))
        await visitor.caption("user")
        await visitor.status("Not connected")
        remark = "Only 0:05 of talk.wav's 1:05 was sent."
        assert await visitor.page.get_by_text(remark).is_visible()
        assert await visitor.transcript() == f"You: {words_sent}[{remark}]{verdict}\n"


async def test_opposed_channels_are_heard_and_a_silent_video_is_named(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.drop("clip.webm", silent_video())
        await visitor.notice("clip.webm is a video with no sound")
        samples = speech(words(3), RATE_HZ)
        await visitor.drop("miswired.wav", audio_file(np.column_stack([samples, -samples])))
        assert await visitor.caption("user") == words(3)


def silent_video():
    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream("libvpx", 10, width=64, height=64)
        picture = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
        for frame in (picture, picture, None):
            container.mux(stream.encode(frame))
    return file.getvalue()
