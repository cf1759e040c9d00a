"""`antiphon calls`, against a server with workers."""

import asyncio
import json

import pytest
import soundfile

from tests.support.command import FAST_SIM
from tests.support.polling import until
from tests.support.server import server_process
from tests.support.sim_speech import speech, words

pytestmark = pytest.mark.long

KEY = "the-key-of-these-tests"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    with server_process(
        *FAST_SIM, "--workers", "2", "--record", folder, "--api-key", KEY
    ) as server:
        server.ids = asyncio.run(make_calls(server))
        yield server


async def make_calls(server):
    async with (
        server.connect(turn_detection=None, headers=HEADERS) as spoken,
        server.connect(turn_detection=None, headers=HEADERS) as typed,
        server.connect(headers=HEADERS) as quiet,
    ):
        await spoken.transcribe(speech(words(3), 24_000))
        item = (await spoken.respond())["output"][0]
        cut = {"item_id": item["id"], "content_index": 0, "audio_end_ms": 450}
        await spoken.send("conversation.item.truncate", **cut)
        await spoken.until("conversation.item.truncated")
        await typed.type("red\x1b[31m\n   0:00.0  reply    forged")
        await typed.send("no.such.event")
        await typed.until("error")

    async def all_are_complete():
        calls = (await server.request("GET", "/v1/calls", headers=HEADERS)).json()["data"]
        return [call["status"] for call in calls] == ["complete"] * 3

    await until(all_are_complete, 60)
    return [caller.events[0]["session"]["id"] for caller in (spoken, typed, quiet)]


@pytest.fixture
def calls(antiphon, server):
    return lambda *argv: antiphon("calls", *argv, "--url", server.url, "--api-key", KEY)


def test_every_workers_calls_are_listed_and_filtered(calls, server):
    spoken, typed, _ = server.ids
    assert {call_id.split("_")[1] for call_id in server.ids} == {"w0", "w1"}
    table = calls("list").out
    assert spoken in table and words(3) in table and "\x1b" not in table

    def found(*flags):
        return [call["id"] for call in json.loads(calls("list", "--json", *flags).out)["data"]]

    assert found("--errors") == [typed]
    assert found("--words", "APPLE amber", "--since", "1h") == [spoken]
    assert found("--until", "1h") == found("--slower-than", "5m") == []
    assert len(found("--limit", "1")) == 1


def test_a_call_is_shown_with_its_wait_and_what_was_not_heard(calls, server):
    story = calls("show", server.ids[0]).out
    assert f"caller   {words(3)}" in story and " ms: silence " in story
    assert f"reply    You said: [not heard: {words(3)}" in story
    response_id = json.loads(calls("show", server.ids[0], "--json").out)["waits"][0]["response_id"]
    given = json.loads(calls("show", server.ids[0], "--model-input", response_id).out)
    assert given["messages"] == [{"role": "user", "content": words(3)}]
    events = [
        json.loads(line) for line in calls("show", server.ids[0], "--events").out.splitlines()
    ]
    assert (events[0]["version"], events[-1]["type"]) == (1, "session_ended")


def test_a_callers_text_cannot_drive_the_terminal_or_forge_a_line(calls, server):
    story = calls("show", server.ids[1]).out
    assert "\x1b" not in story
    assert ["caller" in line for line in story.splitlines() if "forged" in line] == [True]


def test_audio_is_saved_privately(calls, server, tmp_path):
    path = tmp_path / "call.wav"
    assert calls("audio", server.ids[0], "-o", path).code == 0
    assert soundfile.read(path)[0].any(axis=0).tolist() == [True, True]
    assert path.stat().st_mode & 0o777 == 0o600
    saved = path.read_bytes()
    assert calls("audio", "sess_unknown", "-o", path).code == 1
    assert path.read_bytes() == saved


def test_a_deleted_call_is_gone(calls, server):
    assert calls("delete", server.ids[2]).code == 0
    again = calls("show", server.ids[2])
    assert again.code == 1 and "no record of that call" in again.err


def test_mistakes_are_named(antiphon, calls, server):
    assert "needs an API key" in antiphon("calls", "list", "--url", server.url).err
    assert "is not an id" in calls("show", "../metrics").err
    assert "neither a time ago" in calls("list", "--since", "yesterday").err
    assert "with its unit" in calls("list", "--slower-than", "5").err
