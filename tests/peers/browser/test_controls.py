"""The page's controls, and what it says when something is wrong."""

import re

import numpy as np
import pytest

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade
from antiphon_engine.sim.options import SimOptions
from antiphon_engine.sim.recogniser import SimRecogniser
from antiphon_server.session.events import SessionEnded
from tests.peers.browser.driver import INSECURE_HOST, OPEN_DEVICES, RATE_HZ, audio_file, visiting
from tests.peers.browser.proxy import proxying
from tests.support.backends import Backend
from tests.support.server import DELTA, serving
from tests.support.sim_speech import silence, speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_mute_keeps_speech_from_the_server_and_the_meter_shows_the_rest(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.start()
        await visitor.button("Mute").click()
        await visitor.status("Muted")
        await visitor.say(words(2))
        await visitor.say(silence(0.3, RATE_HZ))
        meter = visitor.page.get_by_role("meter")
        assert await meter.get_attribute("aria-valuenow") == "0"
        await meter.evaluate(
            """(meter) => new MutationObserver(() => {
                window.loudest = Math.max(window.loudest ?? 0, meter.ariaValueNow);
            }).observe(meter, { attributes: true })"""
        )
        await visitor.page.keyboard.press("m")
        await visitor.say(words(2, start=30))
        assert await visitor.caption("user") == words(2, start=30)
        assert await visitor.page.evaluate("loudest") > 50


async def test_push_to_talk_from_the_keyboard(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        keyboard = visitor.page.keyboard
        await visitor.page.get_by_label("Push to talk").press("Space")
        await visitor.button("Start").press("Enter")
        await visitor.status("Ready")
        await visitor.say(words(2))
        await visitor.say(silence(0.3, RATE_HZ))
        assert not visitor.all("input_audio_buffer.append")
        await keyboard.down("Space")
        await visitor.say(words(1, start=10))
        await visitor.say(silence(0.8, RATE_HZ))
        await visitor.say(words(1, start=11))
        await keyboard.up("Space")
        assert await visitor.caption("assistant") == f"You said: {words(2, start=10)}."
        assert not visitor.all("error")


async def test_push_to_talk_can_be_switched_on_and_its_button_interrupts(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=200")
        await visitor.start()
        await visitor.say(words(2))
        await visitor.until("playback.ack")
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.until("input_audio_buffer.cleared")
        await visitor.button("Hold to talk").hover()
        await visitor.page.mouse.down()
        await visitor.page.locator("s").wait_for()
        await visitor.say(words(2, start=40))
        await visitor.page.mouse.up()
        assert await visitor.caption("user", 1) == words(2, start=40)
        assert not visitor.all("error")


async def test_instructions_and_voice_reach_the_models_and_are_remembered(browser):
    with Backend() as backend:
        async with (
            serving("--llm-url", backend.url, "--tts-url", backend.url) as server,
            visiting(browser, server.url) as visitor,
        ):
            await visitor.page.get_by_label("Instructions").fill("Réponds en français.")
            await visitor.page.get_by_label("Voice").fill("marin")
            await visitor.page.keyboard.press("Tab")
            await visitor.page.reload()
            await visitor.start()
            await visitor.say(words(2))
            await visitor.until("response.done")
            assert "Réponds en français." in backend.chat_requests[-1]["messages"][0]["content"]
            assert backend.speech_requests[-1]["voice"] == "marin"


async def test_transcribe_only_makes_no_reply_and_stop_keeps_the_last_words(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.page.get_by_label("Transcribe only").check()
        await visitor.start()
        await visitor.say(words(2))
        await visitor.caption("user")
        await visitor.say(words(3, start=2))
        await visitor.say(silence(0.1, RATE_HZ))
        await visitor.stop()
        assert await visitor.transcript() == f"You: {words(2)}\nYou: {words(3, start=2)}\n"
        assert not visitor.all("response.created")
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0


async def test_a_server_that_only_transcribes_fixes_the_mode(browser):
    engine = Cascade("sim", SimRecogniser(None, SimOptions()), None, None, VoiceDetector())
    async with serving(engine=engine) as server, visiting(browser, server.url) as visitor:
        switch = visitor.page.get_by_role("switch", name="Transcribe only", disabled=True)
        assert await switch.is_checked()
        await visitor.drop("words.wav", audio_file(speech(words(3), RATE_HZ)))
        assert await visitor.caption("user") == words(3)
        await visitor.stop()
        assert not visitor.all("error")


async def test_a_dropped_file_is_one_turn_and_needs_no_microphone(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.drop("<b>notes.txt", b"This is no sound.")
        await visitor.notice("<b>notes.txt is not audio")
        await visitor.drop("day.flac", audio_file(silence(31 * 60, 8000), 8000, "FLAC"))
        await visitor.notice("day.flac is too long")

        rate_hz = 44_100
        parts = [speech(words(9), rate_hz), silence(2, rate_hz), speech(words(9, 9), rate_hz)]
        right = np.concatenate(parts)
        stereo = np.stack([np.zeros_like(right), right], axis=1)
        await visitor.drop("talk.flac", audio_file(stereo, rate_hz, "FLAC"))
        assert await visitor.caption("assistant") == f"You said: {words(18)}."
        assert await visitor.page.get_by_role("alert").count() == 0
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0

        await visitor.button("Mute").click()
        await visitor.say(words(2, start=40))
        assert await visitor.caption("user", 1) == words(2, start=40)


async def test_the_camera_sends_frames_to_an_engine_that_takes_them(browser):
    async with (
        serving("--sim-options", '{"duplex": true}') as server,
        visiting(browser, server.url) as visitor,
    ):
        await visitor.start()
        await visitor.button("Camera").click()
        await visitor.until("input_audio_buffer.append", lambda event: "video_frames" in event)
        await visitor.say(words(2))
        assert re.search(r"with \d+ image", await visitor.caption("assistant"))
        await visitor.stop()
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0
        assert not visitor.all("error")


async def test_a_key_of_any_characters_is_asked_for_and_used(browser):
    key = 'pä ss/wörd=, "鍵" 🔑'
    async with serving("--api-key", key) as server, visiting(browser, server.url) as visitor:
        await visitor.notice("needs a key")
        await visitor.button("Start").click()
        await visitor.notice("needs a key")
        for typed in ("wrong", key):
            await visitor.page.get_by_label("API key").fill(typed)
            await visitor.page.keyboard.press("Enter")
            await (visitor.status("Listening") if typed == key else visitor.notice("not accepted"))
        assert await visitor.page.get_by_label("API key").is_hidden()


async def test_a_refused_microphone_is_explained(browser):
    async with serving() as server, visiting(browser, server.url, permissions=[]) as visitor:
        await visitor.button("Start").click()
        assert "Allow the microphone" in await visitor.notice("The microphone was refused")
        await visitor.status("Not connected")
        assert server.service.open_sessions == 0


async def test_an_insecure_origin_is_explained_and_still_takes_files(browser):
    async with (
        serving("--allow-host", INSECURE_HOST) as server,
        visiting(browser, f"http://{INSECURE_HOST}:{server.port}") as visitor,
    ):
        await visitor.button("Dismiss").click()
        await visitor.button("Start").click()
        assert "HTTPS" in await visitor.notice("not secure")
        async with visitor.page.expect_file_chooser() as chooser:
            await visitor.button("Send an audio file").click()
        content = audio_file(speech(words(2), RATE_HZ))
        file = {"name": "words.wav", "mimeType": "audio/wav", "buffer": content}
        await (await chooser.value).set_files(file)
        assert await visitor.caption("user") == words(2)
        await visitor.until("playback.acknowledged", lambda event: event["played_ms"] > 0)


async def test_a_loading_then_full_server_is_explained(browser):
    async with serving("--max-sessions", "1") as server:
        server.service.started = False
        async with visiting(browser, server.url) as visitor:
            await visitor.notice("still loading")
            server.service.started = True
            await visitor.page.get_by_role("alert").wait_for(state="hidden")
            async with server.connect() as caller:
                await visitor.button("Start").click()
                assert "--max-sessions" in await visitor.notice("The server is full")
                assert await visitor.page.evaluate(OPEN_DEVICES) == 0
                await caller.send("session.close")
                await caller.until("session.closed")
            await visitor.start()
            assert await visitor.page.get_by_role("alert").count() == 0


async def test_a_failed_reply_a_lost_session_and_a_shutdown_are_explained(browser):
    async with (
        serving() as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.page.get_by_label("Instructions").fill("sim:fail")
        await visitor.start()
        await visitor.say(words(2))
        await visitor.page.get_by_text("The reply failed: The simulator was told").wait_for()
        proxy.go_silent()
        session_id = (await visitor.until("session.created"))["session"]["id"]
        server.service.find_session(session_id).end(SessionEnded("closed"))
        proxy.cut()
        await visitor.notice("could not be resumed")
        await visitor.start()
        await visitor.say(words(4))
        await visitor.until(DELTA, lambda event: words(1, start=2) in event["delta"])
        await server.service.drain()
        await visitor.notice("shutting down")
        assert f"---\nYou: {words(4)}\n" in await visitor.transcript()


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_it_fits_a_phone_and_names_the_simulator(browser, scheme):
    options = {"viewport": {"width": 320, "height": 568}, "color_scheme": scheme}
    async with serving() as server, visiting(browser, server.url, **options) as visitor:
        page = visitor.page
        await page.get_by_text("This engine is a simulator").wait_for()
        assert await visitor.button("Camera").count() == 0
        await visitor.button("Settings").click()
        await page.get_by_label("Instructions").fill("sim:words=200")
        await visitor.button("Settings").click()
        await visitor.drop("words.wav", audio_file(speech(words(2), RATE_HZ)))
        await visitor.caption("assistant")
        await page.evaluate("new Promise(requestAnimationFrame)")
        size = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
        assert await page.evaluate(size) == [320, 568]
        background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.findall(r"\d+", background)[0]) < 128) == (scheme == "dark")
