"""However a conversation or a file ends, the captions say what really happened."""

import pytest

from tests.peers.browser.driver import OPEN_DEVICES, RATE_HZ, STOP, audio_file, visiting
from tests.peers.browser.proxy import proxying
from tests.support.backends import Backend, Reply, Speech
from tests.support.server import serving
from tests.support.sim_speech import silence, speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_second_press_of_stop_loses_nothing_and_opens_nothing(browser):
    async with (
        serving() as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.page.get_by_label("Transcribe only").check()
        await visitor.start()
        await visitor.say(words(3))
        await visitor.say(silence(0.1, RATE_HZ))
        proxy.flowing.clear()
        await visitor.button("Stop").click()
        await visitor.button("Stop").click(force=True)
        await visitor.page.keyboard.press("Enter")
        await visitor.drop("next.wav", audio_file(speech(words(2, start=9), RATE_HZ)))
        await visitor.status("Finishing")
        proxy.flowing.set()
        await visitor.caption("user", 1)
        await visitor.stop()
        assert await visitor.transcript() == f"You: {words(3)}\n---\nYou: {words(2, start=9)}\n"
        assert await visitor.page.evaluate("instruments.tracks.length") == 1


async def test_a_double_click_is_one_press(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.button("Start").dblclick()
        await visitor.status("Listening")
        await visitor.stop()
        await visitor.page.mouse.down(click_count=2)
        await visitor.page.mouse.up(click_count=2)
        assert await visitor.page.get_by_role("status").inner_text() == "Not connected"
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0


async def test_a_file_with_no_speech_and_one_stopped_before_it_was_read_say_so(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.drop("hush.wav", audio_file(silence(2, RATE_HZ)))
        await visitor.page.get_by_text("No speech was found in hush.wav.").wait_for()
        await visitor.page.evaluate(
            """() => {
                const { arrayBuffer } = Blob.prototype;
                Blob.prototype.arrayBuffer = function () {
                    STOP;
                    return arrayBuffer.call(this);
                };
            }""".replace("STOP", STOP)
        )
        await visitor.drop("late.wav", audio_file(speech(words(2), RATE_HZ)))
        await visitor.notice("late.wav was not sent")
        await visitor.status("Not connected")
        assert await visitor.transcript() == "You: [No speech was found in hush.wav.]\n"


async def test_a_shutdown_strikes_the_words_that_were_never_played(browser):
    story = " ".join(f"{words(8, start)}." for start in range(0, 800, 8))
    with Backend() as backend:
        backend.default_reply = Reply(story)
        async with (
            serving("--llm-url", backend.url) as server,
            visiting(browser, server.url) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            await visitor.until("response.done")
            await visitor.until("playback.ack", lambda event: event["played_ms"] >= 2000)
            await server.service.drain()
            await visitor.notice("shutting down")
            unheard = await visitor.page.locator("s").text_content()
            heard = story.removesuffix(unheard)
            assert heard.endswith(" ")
            # The last report is up to half a second old, and more on a busy machine.
            acked_words = visitor.all("playback.ack")[-1]["played_ms"] / 200
            assert -2 <= len(heard.split()) - acked_words <= 15
            assert f"Assistant: {heard}[not heard: {unheard}] [" in await visitor.transcript()


async def test_a_lost_server_strikes_the_words_that_had_no_audio_yet(browser):
    with Backend() as backend:
        backend.default_reply = Reply("One two three four five six seven eight.")
        backend.default_speech = Speech(chunk_s=0.1, stall_after=7)
        async with (
            serving("--llm-url", backend.url, "--tts-url", backend.url) as server,
            serving() as restarted,
            proxying(server) as proxy,
            visiting(browser, proxy.url) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            await visitor.until("playback.ack")
            proxy.upstream_port = restarted.port
            proxy.cut()
            await visitor.notice("could not be resumed")
            assert "Assistant: One two [not heard: three " in await visitor.transcript()
            backend.release()


@pytest.mark.parametrize("old_key", ["old", ""])
async def test_a_restart_with_another_key_asks_for_it(browser, old_key):
    async with (
        serving(*(("--api-key", old_key) if old_key else ())) as server,
        serving("--api-key", "new") as restarted,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        if old_key:
            await visitor.use_key(old_key)
        await visitor.start()
        proxy.upstream_port = restarted.port
        proxy.cut()
        await visitor.notice("key was not accepted" if old_key else "needs a key")
        assert await visitor.page.evaluate(OPEN_DEVICES) == 0
        await visitor.use_key("new")
        await visitor.start()
        assert restarted.service.open_sessions == 1


@pytest.mark.parametrize("new_key", [(), ("--api-key", "new")], ids=["same", "another-key"])
async def test_a_shutdowns_notice_goes_when_the_server_is_back(browser, new_key):
    async with (
        serving() as server,
        serving(*new_key) as restarted,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.start()
        async with visitor.page.expect_response("**/health"):
            await server.service.drain()
        await visitor.notice("shutting down")
        proxy.upstream_port = restarted.port
        proxy.cut()
        if new_key:
            await visitor.notice("needs a key")
            await visitor.use_key("new")
        await visitor.page.get_by_role("alert").wait_for(state="hidden")


async def test_a_lost_microphones_notice_goes_when_it_is_back(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.start()
        await visitor.page.evaluate("instruments.tracks[0].dispatchEvent(new Event('ended'))")
        await visitor.notice("The microphone was disconnected")
        await visitor.button("Mute").click()
        await visitor.status("Listening")
        assert await visitor.page.get_by_role("alert").count() == 0
