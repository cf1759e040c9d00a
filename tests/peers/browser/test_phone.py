"""The page on a touch screen, held either way."""

import pytest

from tests.peers.browser.driver import visiting
from tests.support.server import serving
from tests.support.sim_speech import words

pytestmark = pytest.mark.asyncio(loop_scope="module")

IN_REACH = """(node) => {
    const { left, top, right, bottom } = node.getBoundingClientRect();
    const inside = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
    return inside && node.contains(document.elementFromPoint((left + right) / 2, bottom - 4));
}"""
SCREENS = [(320, 568), (568, 280), (844, 340)]


async def assert_in_reach(visitor, *names):
    for name in names:
        assert await visitor.button(name).evaluate(IN_REACH), name


@pytest.mark.parametrize(("width", "height"), SCREENS)
async def test_every_button_and_the_captions_stay_in_sight(browser, width, height):
    options = {"viewport": {"width": width, "height": height}, "has_touch": True}
    async with (
        serving("--api-key", "key", "--sim-options", '{"duplex": true}') as server,
        visiting(browser, server.url, **options) as visitor,
    ):
        page, settings = visitor.page, visitor.button("Settings")
        await visitor.notice("needs a key")
        await assert_in_reach(visitor, "Start")
        await visitor.use_key("key")
        folds = await settings.is_visible()
        if folds:
            await settings.tap()
        await page.get_by_label("Push to talk").tap()
        await assert_in_reach(visitor, "Start")
        await visitor.start("Ready")
        assert await page.get_by_label("Instructions").is_hidden() == folds

        await page.keyboard.down("Space")
        await visitor.say(words(2))
        await page.keyboard.up("Space")
        await visitor.caption("user")
        for _ in range(1 + folds):
            await assert_in_reach(visitor, "Hold to talk", "Mute", "Stop", "Interrupt", "Camera")
            assert await page.get_by_role("log").evaluate(IN_REACH)
            assert (await page.get_by_role("log").bounding_box())["height"] >= 80
            if folds:
                await settings.tap()


async def test_a_tap_interrupts(browser):
    async with serving() as server, visiting(browser, server.url, has_touch=True) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=600")
        await visitor.start()
        assert await visitor.button("Interrupt").is_disabled()
        await visitor.say(words(2))
        await visitor.until("playback.ack")
        await visitor.button("Interrupt").tap()
        assert (await visitor.until("conversation.item.truncated"))["audio_end_ms"] >= 500
        await visitor.page.locator("s").wait_for()
        assert await visitor.button("Interrupt").is_disabled()
