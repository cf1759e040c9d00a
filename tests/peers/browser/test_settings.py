"""The settings panel: what it keeps, what it lists, and the keys that work while it has focus."""

import pytest

from antiphon_engine.contract.engine import ModelInfo, VoiceInfo
from antiphon_engine.sim.voice import SimVoice
from tests.peers.browser.driver import visiting
from tests.support.server import serving
from tests.support.sim_speech import words

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_typing_survives_a_reload_and_another_tab(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        first, second = visitor.page, await visitor.page.context.new_page()
        await second.goto(server.url)
        await first.get_by_label("Instructions").press_sequentially("Be brief.")
        await first.reload()
        assert await first.get_by_label("Instructions").input_value() == "Be brief."

        await second.get_by_label("Push to talk").check()
        await second.reload()
        assert await second.get_by_label("Instructions").input_value() == "Be brief."
        assert await second.get_by_label("Push to talk").is_checked()

        await second.get_by_label("Instructions").fill("Be thorough.")
        await first.reload()
        assert await first.get_by_label("Instructions").input_value() == "Be brief."


async def test_the_servers_voices_are_listed_and_the_choice_is_kept(browser, monkeypatch):
    voices = (VoiceInfo("ada", "en-GB"), VoiceInfo("<b>mia", "en-US"))
    monkeypatch.setattr(SimVoice, "info", ModelInfo("sim-voice", "voice", voices=voices))
    async with serving() as server, visiting(browser, server.url) as visitor:
        field = visitor.page.get_by_role("combobox", name="Voice")
        await field.select_option(label="<b>mia (en-US)")
        listed = await field.get_by_role("option").all_text_contents()
        assert listed == ["Automatic", "ada (en-GB)", "<b>mia (en-US)"]
        await visitor.page.reload()
        await visitor.start()
        assert await field.input_value() == "<b>mia"
        await field.select_option("ada")
        await visitor.until("session.updated", lambda event: voice_of(event) == "ada")
        assert voice_of(visitor.all("session.updated")[0]) == "<b>mia"


def voice_of(event):
    return event["session"]["audio"]["output"]["voice"]


async def test_escape_interrupts_from_a_text_field_where_other_keys_type(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.page.get_by_label("Instructions").fill("sim:words=600")
        await visitor.start()
        await visitor.say(words(2))
        await visitor.until("playback.ack")
        await visitor.page.get_by_label("Voice").press_sequentially("m m")
        await visitor.page.keyboard.press("Escape")
        await visitor.page.locator("s").wait_for()
        await visitor.status("Listening")
        assert await visitor.page.get_by_label("Voice").input_value() == "m m"


async def test_space_talks_after_a_click_and_works_a_control_after_tab(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        page, keyboard = visitor.page, visitor.page.keyboard
        push_to_talk = page.get_by_label("Push to talk")
        await visitor.start()
        await push_to_talk.click()
        await visitor.status("Ready")
        await keyboard.down("Space")
        await visitor.say(words(2))
        await keyboard.up("Space")
        assert await visitor.caption("user") == words(2)
        assert await push_to_talk.is_checked()

        for _ in range(2):
            await visitor.button("Mute").click()
        await keyboard.down("Space")
        assert await visitor.button("Hold to talk").get_attribute("aria-pressed") == "true"
        await keyboard.up("Space")
        assert await visitor.button("Mute").get_attribute("aria-pressed") == "false"

        await push_to_talk.press("Tab")
        await keyboard.press("Space")
        assert await page.get_by_label("Transcribe only").is_checked()
