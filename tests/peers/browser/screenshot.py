"""Retakes page.png and calls.png in docs/images, from conversations with the local models.

The pictures show each turn's latency, so take them on an idle machine:

.venv/bin/python -m tests.peers.browser.screenshot
"""

import asyncio
import tempfile

from tests.peers.browser.driver import chromium, visiting
from tests.support.paths import ROOT
from tests.support.server import fixture, server_process

EARLIER_CALLS = [["five_words.wav"], ["capital.wav", "germany.wav"], ["weather.wav"]]


async def answered(visitor, name):
    """Says a fixture, and returns when its reply has begun."""
    replies = await visitor.captions("assistant").count()
    await visitor.say(fixture(name))
    await visitor.delay_s("assistant", replies)


async def photograph(visitor, name):
    await visitor.page.mouse.move(0, 0)
    await visitor.page.screenshot(path=ROOT / "docs" / "images" / name)


async def converse(visitor):
    page = visitor.page
    for questions in EARLIER_CALLS:
        await page.get_by_label("Instructions").fill("Answer in one short sentence.")
        await visitor.start()
        for name in questions:
            await answered(visitor, name)
            await visitor.button("Interrupt").and_(page.locator("[aria-disabled=true]")).wait_for()
        await visitor.stop()
        await page.reload()

    await page.get_by_label("Instructions").fill("Be friendly and brief.")
    visitor.sent.clear()
    await visitor.start()
    await answered(visitor, "story.wav")
    await visitor.until("playback.ack", lambda event: event["played_ms"] > 1500)
    for name in ("capital.wav", "germany.wav"):
        await answered(visitor, name)
        await visitor.status("Listening")
    await photograph(visitor, "page.png")
    await visitor.stop()


async def review(visitor):
    page = visitor.page
    await page.set_viewport_size({"width": 1240, "height": 920})
    await page.get_by_role("link", name="Calls").click()
    await page.get_by_role("link", name="dragon").click()
    await page.locator(".word", has_text="Paris").first.click()
    await page.keyboard.press("Space")
    await page.locator("#caller-peaks[d*=M]").wait_for(state="attached")
    await page.evaluate("document.activeElement.blur(); transcript.scrollTop = 0")
    await photograph(visitor, "calls.png")


async def main():
    options = {"viewport": {"width": 1060, "height": 800}, "device_scale_factor": 1.5}
    with (
        tempfile.TemporaryDirectory() as folder,
        server_process("--engine", "local", "--record", folder) as server,
    ):
        async with chromium() as browser, visiting(browser, server.url, **options) as visitor:
            await converse(visitor)
            await review(visitor)


if __name__ == "__main__":
    asyncio.run(main())
