"""Retakes docs/images/page.png from a conversation with the local models.

The picture shows each turn's latency, so take it on an idle machine:

.venv/bin/python -m tests.peers.browser.screenshot
"""

import asyncio

from tests.peers.browser.driver import chromium, visiting
from tests.support.paths import ROOT
from tests.support.server import fixture, server_process


async def main():
    options = {"viewport": {"width": 1060, "height": 650}, "device_scale_factor": 1.5}
    with server_process("--engine", "local") as server:
        async with chromium() as browser, visiting(browser, server.url, **options) as visitor:
            await visitor.page.get_by_label("Instructions").fill("Be friendly and brief.")
            await visitor.start()
            await visitor.say(fixture("story.wav"))
            await visitor.until("playback.ack", lambda event: event["played_ms"] > 2000)
            for turn, name in enumerate(["capital.wav", "germany.wav"], 1):
                await visitor.say(fixture(name))
                await visitor.caption("assistant", turn)
                await visitor.delay_s("assistant", turn)
                await visitor.status("Listening")
            await visitor.page.mouse.move(0, 0)
            await visitor.page.screenshot(path=ROOT / "docs" / "images" / "page.png")


if __name__ == "__main__":
    asyncio.run(main())
