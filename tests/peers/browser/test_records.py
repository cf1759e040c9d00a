"""The Calls view: finding a recorded call, reading it and hearing it."""

import asyncio
import datetime
import json
import types

import numpy as np
import pytest
import pytest_asyncio

from tests.peers.browser.driver import RATE_HZ, visiting
from tests.peers.browser.recorded import hour_long_call, recorded_call
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, serving
from tests.support.sim_speech import speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b> &amp;'
TOOL = {
    "type": "function",
    "name": "look_up",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string"}},
        "required": ["query"],
    },
}
SPOKEN = speech(words(20), RATE_HZ) // 2
PHONE = {"viewport": {"width": 320, "height": 568}, "has_touch": True}
FOCUSED = "document.activeElement.textContent"
TOO_WIDE = """[...document.querySelectorAll("html, #finder, #record, #record li > div")]
    .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.textContent)"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def calls(tmp_path_factory):
    """A server, and the records of a spoken, a slow, a failed and a typed call, oldest first."""
    async with serving("--record", str(tmp_path_factory.mktemp("records")), *INSTANT) as server:
        async with recorded_call(server) as spoken:
            await spoken.transcribe(SPOKEN)
        async with recorded_call(server) as slow:
            await slow.transcribe(speech(words(2, start=50), RATE_HZ))
            await slow.respond(instructions="sim:words=1 sim:token_ms=1100")
        async with recorded_call(server) as failed:
            await failed.type("sim:fail")
            await failed.respond()
        async with recorded_call(server) as typed:
            await typed.update(tools=[TOOL], instructions=MARKUP)
            await typed.type(f"{MARKUP} look_up {'x' * 200}")
            [call] = (await typed.respond())["output"]
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": MARKUP}
            await typed.send("conversation.item.create", item=result)
            await typed.respond()
        callers = {"spoken": spoken, "slow": slow, "failed": failed, "typed": typed}
        yield types.SimpleNamespace(server=server, **{k: v.record for k, v in callers.items()})


def address(server, record=None):
    return f"{server.url}/#calls" + (f"/{record['id']}" if record else "")


def ids(*records):
    return [record["id"] for record in records]


async def plays_past(visitor, position_ms):
    async def has_passed():
        return await visitor.position_ms() > position_ms

    await until(has_passed, DEADLINE_S)


async def test_the_list_is_filtered_by_words_errors_waits_and_time(browser, calls):
    everything = [calls.typed, calls.failed, calls.slow, calls.spoken]
    async with visiting(browser, calls.server.url, timezone_id="Asia/Tokyo") as visitor:
        page = visitor.page
        await page.get_by_role("link", name="Calls").click()
        assert await visitor.listed_calls() == ids(*everything)

        await page.get_by_role("searchbox").fill(words(1, start=50).upper())
        assert await visitor.listed_calls() == ids(calls.slow)
        await page.get_by_label("With errors").check()
        await page.get_by_text("No call matches these filters.").wait_for()
        await page.get_by_role("searchbox").clear()
        assert await visitor.listed_calls() == ids(calls.failed)
        await page.get_by_label("With errors").uncheck()

        await page.get_by_label("Slowest turn").select_option("Waited over 1 s")
        # On a busy machine, other calls may have been slow too.
        slow = [record for record in everything if (record["slowest_wait_ms"] or 0) > 1000]
        assert calls.slow in slow and await visitor.listed_calls() == ids(*slow)
        await page.get_by_label("Slowest turn").select_option("Any wait")

        def minute(record, shift_s=0):
            tokyo = datetime.timezone(datetime.timedelta(hours=9))
            return f"{datetime.datetime.fromtimestamp(record['started_at'] + shift_s, tokyo):%FT%R}"

        await page.get_by_label("Time", exact=True).select_option("Between…")
        for first, last, expected in [
            (minute(calls.spoken), minute(calls.typed), everything),
            (minute(calls.typed, 60), "", []),
            ("", minute(calls.spoken, -60), []),
        ]:
            await page.get_by_label("From", exact=True).fill(first)
            await page.get_by_label("Until", exact=True).fill(last)
            assert await visitor.listed_calls() == ids(*expected)

        await page.clock.set_fixed_time(calls.typed["started_at"] + 7200)
        for period, expected in [("Last hour", []), ("Last 24 hours", everything)]:
            await page.get_by_label("Time", exact=True).select_option(period)
            assert await visitor.listed_calls() == ids(*expected)


async def test_a_clicked_word_plays_from_there_with_no_gap_between_pieces(browser, calls):
    [turn] = calls.spoken["messages"]
    async with visiting(browser, address(calls.server, calls.spoken), record=True) as visitor:
        # The first piece of audio ends 5 s after this word.
        await visitor.page.locator(".word").nth(1).click()
        await visitor.button("Play").wait_for()
        played = await visitor.loudspeaker()
    said = np.trim_zeros(SPOKEN)
    rest_ms = turn["words"][-1]["end_ms"] - turn["words"][1]["start_ms"]
    assert rest_ms > 5200 and len(played) / RATE_HZ == pytest.approx(rest_ms / 1000, abs=0.3)
    assert np.abs(played[-5 * RATE_HZ :].astype(int) - said[-5 * RATE_HZ :]).max() <= 1


async def test_a_call_is_opened_played_and_left_from_the_keyboard(browser, calls):
    [turn] = calls.spoken["messages"]
    async with visiting(browser, address(calls.server)) as visitor:
        page, keyboard = visitor.page, visitor.page.keyboard
        await page.get_by_role("link", name=words(3)).press("Enter")
        await page.locator("#record-title:focus").wait_for()
        for key in ["Tab"] * 4 + ["ArrowRight"]:
            await keyboard.press(key)
        assert await visitor.position_ms() == 5000
        for key in ["Tab", "ArrowDown"] + ["ArrowRight"] * 3:
            await keyboard.press(key)
        assert await page.evaluate(FOCUSED) == words(1, start=2)
        await keyboard.press("Enter")
        await keyboard.press("Space")
        assert await visitor.button("Play").is_visible()
        position_ms = await visitor.position_ms()
        [word] = [w for w in turn["words"] if w["start_ms"] <= position_ms < w["end_ms"]] or [None]
        assert position_ms >= turn["words"][2]["start_ms"]
        assert await page.locator(".now").all_text_contents() == (
            [word["text"].strip()] if word else []
        )
        await page.go_back()
        await page.locator("#record-list a:focus", has_text=words(3)).wait_for()


async def test_callers_and_tools_text_stays_text_and_fits_a_phone(browser, calls):
    async with visiting(browser, address(calls.server), bypass_csp=True, **PHONE) as visitor:
        page, transcript = visitor.page, visitor.page.get_by_role("region", name="Transcript")
        await page.get_by_role("link", name=MARKUP).tap()
        await transcript.get_by_text("Settings").tap()
        await transcript.get_by_text("Model input").tap()
        for row in (".note", ".assistant"):
            await transcript.locator(f"{row} pre", has_text=json.dumps(MARKUP)[1:-1]).wait_for()
        for part in (".user p", ".tool", ".assistant p"):
            assert MARKUP in await transcript.locator(part).text_content()
        assert await page.locator("#records img").count() == 0
        assert await page.get_by_role("searchbox").is_hidden()
        assert await page.evaluate(TOO_WIDE) == []
        await transcript.locator(".word").last.tap()
        box = await page.locator("#play").bounding_box()
        assert box["y"] >= 0 and box["y"] + box["height"] <= 568

        await page.get_by_role("link", name="All calls").tap()
        await page.get_by_role("searchbox").wait_for()
        assert await page.evaluate(TOO_WIDE) == []
        await page.get_by_role("link", name="1 error").tap()
        await transcript.locator(".error", has_text="The simulator was told").wait_for()


async def test_a_waits_bar_shows_where_it_went(browser, calls):
    [wait] = calls.slow["waits"]
    async with visiting(browser, address(calls.server, calls.slow)) as visitor:
        row = visitor.page.locator(".wait")
        assert f"model {wait['model_ms']} ms" in await row.text_content()
        whole, model = [await row.locator(part).bounding_box() for part in (".bar", "i.model")]
        share = wait["model_ms"] / max(1500, wait["total_ms"])
        assert model["width"] / whole["width"] == pytest.approx(share, abs=0.01)


async def test_a_key_opens_its_calls_a_page_at_a_time_and_deletes_one(browser, tmp_path):
    key = {"Authorization": "Bearer secret"}

    async def call(server):
        async with recorded_call(server, headers=key) as caller:
            await caller.type("Hello")
        return caller.record

    async with serving("--record", str(tmp_path), "--api-key", "secret") as server:
        oldest = await call(server)
        await asyncio.gather(*(call(server) for _ in range(30)))
        async with visiting(browser, address(server, oldest)) as visitor:
            page = visitor.page
            await visitor.use_key("secret")
            await page.get_by_text("The newest 30 calls").wait_for()
            await visitor.button("Show more").click()
            assert (await visitor.listed_calls())[30:] == ids(oldest)

            await visitor.button("Delete").click()  # Playwright answers no, unless told.
            assert (tmp_path / "default" / oldest["id"]).exists()
            page.once("dialog", lambda dialog: dialog.accept())
            await visitor.button("Delete").click()
            await page.get_by_text("Choose a call").wait_for()
            assert len(await visitor.listed_calls()) == 30
            await page.goto(address(server, oldest))
            await visitor.notice("There is no such call")


async def test_a_server_that_records_nothing_names_the_flag(browser):
    async with serving() as server, visiting(browser, address(server)) as visitor:
        assert "--record" in await visitor.notice("records no calls")
        await visitor.page.get_by_role("link", name="Talk").click()
        await visitor.page.get_by_role("alert").wait_for(state="hidden")


async def test_an_hour_long_call_plays_its_last_turn_without_fetching_the_rest(browser, tmp_path):
    async with serving("--record", str(tmp_path), *INSTANT) as server:
        record = await hour_long_call(server, turns=20, words_a_turn=4)
        async with visiting(browser, address(server, record)) as visitor:
            page = visitor.page
            await page.locator(".user .word").last.click()
            await plays_past(visitor, 3_599_000)
            await page.locator("#ruler", has_text="1:00:").wait_for()
            sizes = "performance.getEntriesByType('resource').map((each) => each.decodedBodySize)"
            assert sum(await page.evaluate(sizes)) < 3e6
