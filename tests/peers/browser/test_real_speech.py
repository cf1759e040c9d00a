"""The whole path: a fixture as Chromium's own microphone, and the local models."""

from tests.peers.browser.driver import chromium, visiting
from tests.support.paths import FIXTURES
from tests.support.server import server_process


async def test_a_spoken_question_is_transcribed_and_answered_aloud():
    with server_process("--engine", "local") as server:
        async with (
            chromium(FIXTURES / "capital.wav") as browser,
            visiting(browser, server.url, device=True) as visitor,
        ):
            await visitor.button("Start").click()
            assert "capital of france" in (await visitor.caption("user")).lower()
            await visitor.until("playback.acknowledged", lambda event: event["played_ms"] > 0)
            assert await visitor.captions("assistant").locator("p").text_content()
            microphone = await visitor.page.evaluate("instruments.tracks[0].getSettings()")
            assert microphone["echoCancellation"] is True
            assert await visitor.page.get_by_text("This engine is a simulator").is_hidden()
            voices = visitor.page.get_by_role("combobox", name="Voice").get_by_role("option")
            assert "en_US-ljspeech-medium (en-US)" in await voices.all_text_contents()
