"""A call in the page becomes a test, by way of the Calls view."""

import asyncio
import sys
import zipfile

import numpy as np

from tests.peers.browser.driver import RATE_HZ, chromium, visiting
from tests.peers.browser.recorded import finished_record
from tests.support.backends import Backend, Call, Reply
from tests.support.server import DEADLINE_S, serving
from tests.support.sim_speech import words

QUESTION, INTERRUPTION = words(3), words(4, start=20)
ANSWER = " ".join(f"{words(8, start)}." for start in range(30, 330, 8))
TOOL = {"type": "function", "name": "find_booking", "parameters": {"type": "object"}}


def converse(chat):
    last = chat["messages"][-1]
    if last["content"] == QUESTION:
        return Reply(calls=[Call("find_booking", '{"name": "Ada"}')])
    return Reply(ANSWER if last["role"] == "tool" else "Very well.")


async def replay(scenario, server):
    command = ["-m", "antiphon_server", "replay", scenario, "--url", server.url]
    output = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, **output)
    printed, _ = await asyncio.wait_for(process.communicate(), 2 * DEADLINE_S)
    return process.returncode, printed.decode()


async def test_a_call_with_a_tool_and_a_barge_in_is_found_played_exported_and_replayed(tmp_path):
    with Backend() as backend:
        backend.default_reply = converse
        async with (
            serving("--record", str(tmp_path / "records"), "--llm-url", backend.url) as server,
            chromium() as browser,
            visiting(browser, server.url, record=True) as visitor,
        ):
            page, rows = visitor.page, visitor.page.get_by_role("region", name="Transcript")
            await page.evaluate("(tool) => instruments.offerTool(tool, 'Friday at ten')", TOOL)
            await visitor.start()
            await visitor.say(QUESTION)
            await visitor.until("playback.ack", lambda event: event["played_ms"] >= 1000)
            await visitor.say(INTERRUPTION)
            await visitor.captions("assistant").filter(has_text="Very well.").wait_for()
            await visitor.status("Listening")
            await visitor.stop()
            unheard = await page.locator("s").text_content()
            call_id = (await visitor.until("session.created"))["session"]["id"]
            record = await finished_record(server, call_id)

            await page.get_by_role("link", name="Calls").click()
            await page.get_by_role("searchbox").fill("find_booking")
            assert await visitor.listed_calls() == [call_id]
            await page.get_by_role("link", name=QUESTION).click()
            assert await rows.locator("s").text_content() == unheard
            assert await rows.locator(".user p").all_text_contents() == [QUESTION, INTERRUPTION]
            tool = await rows.locator(".tool pre").all_text_contents()
            assert tool == ['find_booking {"name": "Ada"}', "→ Friday at ten"]
            reason = record["overlaps"][0]["reason"]
            assert reason and await rows.locator(".interruption bdi").text_content() == reason
            assert await rows.locator(".wait .bar").count() == 3
            for channel in ("caller", "reply"):
                peaks = page.locator(f"#{channel}-peaks[d*=M]")
                assert await peaks.evaluate("path => path.getBBox().height") > 0.5

            await page.evaluate("instruments.recording = []")
            await rows.get_by_text("Very", exact=True).click()
            await visitor.button("Play").wait_for()
            assert 0.3 < np.count_nonzero(await visitor.loudspeaker()) / RATE_HZ < 0.5

            with zipfile.ZipFile(await visitor.download("Download scenario")) as archive:
                archive.extractall(tmp_path / "exported")
            scenario = tmp_path / "exported" / "scenario.yaml"
            status, printed = await replay(scenario, server)
            assert status == 0, printed
            await visitor.button("Refresh").click()
            replayed_id, _ = await visitor.listed_calls()
            replayed = await finished_record(server, replayed_id)
            assert (replayed["tool_count"], replayed["interruption_count"]) == (1, 1)

            backend.default_reply = Reply(calls=[Call("find_booking", '{"name": "Bob"}')])
            status, printed = await replay(scenario, server)
            assert status == 1, printed
            [link] = [word for word in printed.split() if "#calls/" in word]
            await page.goto(link)
            await rows.locator(".tool", has_text="Bob").wait_for()
