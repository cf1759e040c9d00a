"""The server's agents on the page: choosing one, and a call that it ends."""

import pytest
import pytest_asyncio

from antiphon_server.session.events import SessionEnded
from tests.peers.browser.driver import OPEN_DEVICES, RATE_HZ, audio_file, visiting
from tests.support.server import serving
from tests.support.sim_speech import speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")

CLINIC = f"""
description: <b>Books</b> appointments
greeting: Hello {{{{name}}}}, this is the {{{{place}}}}.
variables: {{name: null, place: clinic}}
end_call: true
session:
  instructions: sim:when "{words(1, start=9)}" call end_call {{}}
"""
SHOP = """
greeting: This is the shop.
session: {audio: {input: {turn_detection: {type: semantic_vad, eagerness: high}}}}
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "clinic.yaml").write_text(CLINIC)
    (folder / "shop.yaml").write_text(SHOP)
    async with serving("--agents", str(folder)) as server:
        yield server


async def test_an_agent_is_chosen_greets_and_ends_the_call_with_all_its_words_heard(
    browser, server
):
    async with visiting(browser, server.url) as visitor:
        page, agent = visitor.page, visitor.page.get_by_role("combobox", name="Agent")
        await page.get_by_label("Instructions").fill("sim:fail")
        await page.get_by_label("Transcribe only").check()
        await agent.select_option("clinic")
        assert await agent.get_by_role("option").all_text_contents() == ["None", "clinic", "shop"]
        assert await page.get_by_text("<b>Books</b> appointments").is_visible()
        assert await page.get_by_label("Instructions").is_disabled()
        assert "clinic" not in await page.locator("#models").text_content()

        await visitor.button("Start").click()
        await visitor.notice("needs a value for its variable 'name'")
        assert await page.evaluate(OPEN_DEVICES) == 0
        await page.get_by_label("name", exact=True).fill("Ada & <Bo>")
        await visitor.button("Start").click()
        assert await visitor.caption("assistant") == "Hello Ada & <Bo>, this is the clinic."
        assert await agent.is_disabled()
        await visitor.status("Listening")

        await visitor.say(words(1, start=9))
        await visitor.notice("The server ended the conversation")
        await visitor.status("Not connected")
        assert await visitor.captions("assistant").count() == 2
        assert await page.locator("s, .fault").count() == 0
        assert await page.evaluate(OPEN_DEVICES) == 0
        assert not visitor.all("error")
        assert "Ada" not in await page.evaluate("JSON.stringify([localStorage, sessionStorage])")

        await agent.select_option("None")
        assert await page.get_by_label("Transcribe only").is_checked()


async def test_the_chosen_agent_is_remembered_and_answers_over_webrtc(browser, server):
    async with visiting(browser, server.url, webrtc=True) as visitor:
        await visitor.page.get_by_role("combobox", name="Agent").select_option("shop")
        await visitor.page.reload()
        await visitor.button("Start").click()
        assert await visitor.caption("assistant") == "This is the shop."
        assert not visitor.all("error")


async def test_a_reply_that_is_still_playing_when_the_server_hangs_up_is_played_out(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.start()
        await visitor.say(words(1))
        await visitor.until("response.done")
        session_id = (await visitor.until("session.created"))["session"]["id"]
        server.service.find_session(session_id).end(SessionEnded("closed", "It is late."))
        assert "It is late." in await visitor.notice("The server ended the conversation")
        assert await visitor.page.locator("s, .fault").count() == 0


async def test_files_and_push_to_talk_work_where_an_agent_keeps_turn_detection_on(browser, server):
    async with visiting(browser, server.url) as visitor:
        await visitor.page.get_by_role("combobox", name="Agent").select_option("shop")
        await visitor.page.get_by_label("Push to talk").check()
        await visitor.start("Ready")
        await visitor.caption("assistant")
        await visitor.status("Ready")
        await visitor.button("Hold to talk").hover()
        await visitor.page.mouse.down()
        await visitor.say(words(2))
        assert await visitor.caption("assistant", 1) == f"You said: {words(2)}."
        await visitor.page.mouse.up()
        await visitor.until("input_audio_buffer.commit")
        await visitor.status("Ready")
        assert await visitor.page.locator("s").count() == 0
        await visitor.drop("words.wav", audio_file(speech(words(3, start=20), RATE_HZ)))
        await visitor.captions("assistant").filter(has_text=words(3, start=20)).wait_for()
        await visitor.stop()
        said = await visitor.captions("user").locator("p").all_text_contents()
        assert said == [words(2), words(3, start=20)]
        assert await visitor.captions("assistant").count() == 3
        assert await visitor.page.get_by_role("alert").count() == 0
