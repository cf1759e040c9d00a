"""`/v1/calls`: who sees what, and what is never stored."""

import dataclasses
import io
import json
import zipfile

import numpy as np
import pytest
import soundfile
import yaml

from antiphon_engine.contract.errors import StartupError
from antiphon_server.records import store
from tests.support.keys import OPERATOR, SALES, SUPPORT, toml
from tests.support.live import dial
from tests.support.mcp_server import mcp_server
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, serving
from tests.support.sim_speech import speech, words

PARTS = ("", "/audio", "/peaks", "/events", "/model_input/resp_1")


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def recording(tmp_path):
    return lambda *flags: serving(*INSTANT, "--record", str(tmp_path / "records"), *flags)


@pytest.fixture
def with_keys(recording, tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(toml(support=(SUPPORT, None), sales=(SALES, None)))
    return lambda *flags: recording("--keys-file", str(path), "--api-key", OPERATOR, *flags)


async def at_rest(server):
    async def has_no_sessions():
        return not server.service._sessions

    await until(has_no_sessions, DEADLINE_S)


async def make_call(server, text="hello", **options):
    async with server.connect(turn_detection=None, **options) as caller:
        await caller.type(text)
        await caller.respond()
    await at_rest(server)
    return caller.events[0]["session"]["id"]


async def get(server, path="", key=None, **query):
    headers = bearer(key) if key else {}
    return await server.request("GET", f"/v1/calls{path}", params=query, headers=headers)


async def listed(server, key=None, **query):
    return [call["id"] for call in (await get(server, key=key, **query)).json()["data"]]


async def test_calls_are_listed_newest_first_in_pages(recording, monkeypatch):
    async with recording() as server:
        ids = [await make_call(server, f"Straße {words(1, index)}") for index in range(5)][::-1]
        first = (await get(server, limit=2)).json()
        assert [call["id"] for call in first["data"]] == ids[:2] and first["has_more"]
        assert await listed(server, after=first["next"]) == ids[2:]
        assert await listed(server, after=ids[2], q="") == ids[3:]
        assert not (await get(server, limit=5)).json()["has_more"]
        assert await listed(server, q=f"STRASSE {words(1, 1)}") == [ids[3]]
        second_s = first["data"][1]["started_at"]
        assert await listed(server, since=second_s) == ids[:2]
        assert await listed(server, until=second_s) == ids[1:]

        monkeypatch.setattr(store, "_SEARCH_S", 0)
        short = (await get(server, q=words(1, 3))).json()
        assert short["data"] == [] and short["has_more"]
        assert await listed(server, q=words(1, 3), after=short["next"]) == [ids[1]]

        for name, value in {"limit": 0, "since": "nan", "after": "../x", "errors": "2"}.items():
            refused = await get(server, **{name: value})
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, name)


async def test_audio_comes_whole_in_slices_in_ranges_and_as_peaks(recording):
    said = speech(words(8), 24_000)
    async with recording() as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.transcribe(said)
            await caller.respond()
        await at_rest(server)
        path = f"/{caller.events[0]['session']['id']}"
        start_ms = (await get(server, path)).json()["messages"][0]["start_ms"]
        whole = (await get(server, f"{path}/audio")).content
        assert (
            whole
            == (server.service.recording.store.folder / f"default{path}/audio.wav").read_bytes()
        )
        part = await get(server, f"{path}/audio", from_ms=start_ms, to_ms=start_ms + 3200)
        assert np.array_equal(
            soundfile.read(io.BytesIO(part.content), dtype="int16")[0][:, 0], said
        )
        for text, cut in {
            "3-9": slice(3, 10),
            "41-": slice(41, None),
            "-7": slice(-7, None),
        }.items():
            headers = {"Range": f"bytes={text}"}
            ranged = await server.request("GET", f"/v1/calls{path}/audio", headers=headers)
            assert (ranged.status_code, ranged.content) == (206, whole[cut])
        peaks = (await get(server, f"{path}/peaks", count=10)).json()
        frames = soundfile.read(io.BytesIO(whole), dtype="int16")[0]
        assert len(peaks["caller"]) == 10 and peaks["reply"][0] == 0
        loudest = [max(peaks["caller"]), max(peaks["reply"])]
        assert loudest == pytest.approx(np.abs(frames.astype(int)).max(axis=0) / 128, abs=1)
        assert len((await get(server, f"{path}/audio", from_ms=10**9)).content) == 44


async def test_a_key_sees_only_its_own_calls_and_a_client_secret_none(with_keys, tmp_path):
    async with with_keys() as server:
        made = await server.request(
            "POST", "/v1/realtime/client_secrets", json={}, headers=bearer(SUPPORT)
        )
        secret = made.json()["value"]
        call_id = await make_call(server, f"{SUPPORT} {secret}", headers=bearer(secret))
        assert await listed(server, SUPPORT) == [call_id]
        assert await listed(server, SALES) == await listed(server, OPERATOR) == []
        for key, status in {SALES: 404, OPERATOR: 404, secret: 401, None: 401}.items():
            for part in PARTS:
                assert (await get(server, f"/{call_id}{part}", key)).status_code == status
            headers = bearer(key) if key else {}
            deleted = await server.request("DELETE", f"/v1/calls/{call_id}", headers=headers)
            assert deleted.status_code == status
        assert (await get(server, key=secret)).status_code == 401
        for name in (f"..%2Fsupport%2F{call_id}", "%2E%2E", "by-time", "a%00"):
            assert (await get(server, f"/{name}", SALES)).status_code == 404
    for path in (tmp_path / "records", *(tmp_path / "records").rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
        if path.is_file():
            assert SUPPORT.encode() not in path.read_bytes()
            assert secret.encode() not in path.read_bytes()


async def test_deleting_a_live_calls_record_leaves_the_call_alone(recording, tmp_path):
    async with recording() as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.transcribe(speech(words(2), 24_000))
            path = f"/{caller.events[0]['session']['id']}"
            assert (await get(server, path)).json()["status"] == "in_progress"
            assert (await server.request("DELETE", f"/v1/calls{path}")).json()["deleted"]
            assert (await caller.respond())["status"] == "completed"
        await at_rest(server)
        assert (await get(server, path)).status_code == 404 and await listed(server) == []
        assert await server.metric("antiphon_incomplete_records_total") == 0
    assert not [path for path in (tmp_path / "records/default").rglob("*") if path.is_file()]


async def test_a_request_can_opt_out(recording):
    async with recording() as server:
        await make_call(server, record=0)
        body = {"input": "Hello.", "model": "tts-1", "voice": "alloy"}
        assert (await server.request("POST", "/v1/audio/speech?record=0", json=body)).is_success
        assert await listed(server) == []


async def test_a_client_secret_can_opt_out_on_live_too(with_keys):
    async with with_keys() as server:
        body = {"session": {"type": "realtime", "record": False}}
        made = await server.request(
            "POST", "/v1/realtime/client_secrets", json=body, headers=bearer(SUPPORT)
        )
        async with dial(server, made.json()["value"]) as caller:
            await caller.until("session.started")
            assert await listed(server, SUPPORT) == []


async def test_an_mcp_call_is_recorded_without_its_credentials(recording):
    async with (
        mcp_server() as clinic,
        recording("--mcp-servers", url := f"{clinic.url}?code=hunter2") as server,
    ):
        async with server.connect(turn_detection=None) as caller:
            headers = {"X-Team": "hunter2-header"}
            tool = clinic.tool(server_url=url, authorization="hunter2-token", headers=headers)
            await caller.update(tools=[tool])
            await caller.type('hours {"day": "Monday"}')
            await caller.send("response.create", response={"tools": [tool]})
            await caller.until("response.mcp_call.completed")
        path = f"/{caller.events[0]['session']['id']}"
        (called,) = (await get(server, path)).json()["tools"]
        assert (called["server"], called["name"]) == ("clinic", "hours")
        assert "Monday" in called["output"] and called["end_ms"] >= called["start_ms"]
        assert "hunter2" not in (await get(server, f"{path}/events")).text
        archive = zipfile.ZipFile(io.BytesIO((await get(server, f"{path}/scenario")).content))
        (exported,) = yaml.safe_load(archive.read("scenario.yaml"))["session"]["tools"]
        assert exported == clinic.tool()


async def test_a_result_that_comes_after_the_hang_up_is_recorded(recording):
    async with mcp_server() as clinic, recording("--mcp-servers", clinic.url) as server:
        clinic.may_book.clear()
        async with server.connect(turn_detection=None) as caller:
            await caller.update(tools=[clinic.tool()])
            await caller.until("mcp_list_tools.completed")
            await caller.type('book {"day": "Monday"}')
            await caller.respond()
            await clinic.booking.wait()
        path = f"/{caller.events[0]['session']['id']}"

        async def ending():
            return (await get(server, path)).json()["ended"]

        ended = await until(ending, DEADLINE_S)
        clinic.may_book.set()
        await at_rest(server)
        call = (await get(server, path)).json()
    assert [tool["output"] for tool in call["tools"]] == ["Booked for Monday."]
    assert (call["status"], call["duration_ms"]) == ("complete", ended["at_ms"])


async def test_a_caller_who_talks_over_the_goodbye_is_no_error(recording, tmp_path):
    (tmp_path / "clinic.yaml").write_text("end_call: true")
    async with recording("--agents", str(tmp_path)) as server:
        async with server.connect(model="clinic") as caller:
            await caller.type("end_call sim:words=500")
            await caller.respond()
            await caller.type("Wait.")
        await at_rest(server)
        call = (await get(server, f"/{caller.events[0]['session']['id']}")).json()
    assert "interrupted" in call["tools"][0]["error"] and call["errors"] == []


async def test_only_the_operator_sees_an_agents_own_parts(with_keys, tmp_path):
    (agents := tmp_path / "agents").mkdir()
    async with mcp_server() as clinic:
        tool = clinic.tool(authorization="hunter2-token")
        hints = {"input": {"transcription": {"prompt": "PRIVATE"}}}
        session = {"instructions": "PRIVATE sim:words=2", "tools": [tool], "audio": hints}
        (agents / "clinic.yaml").write_text(json.dumps({"session": session}))
        async with with_keys("--agents", str(agents)) as server:
            paths = {}
            for key in (SUPPORT, OPERATOR):
                async with server.connect(headers=bearer(key), model="clinic", record=0) as caller:
                    await caller.type("sim:call")
                    await caller.send("response.create")
                    await caller.until("response.output_audio_transcript.done")
                paths[key] = f"/{caller.events[0]['session']['id']}"
            own = (await get(server, paths[OPERATOR], OPERATOR)).json()
            assert (own["agent"], own["tools"][0]["name"]) == ("clinic", "hours")
            events = (await get(server, f"{paths[OPERATOR]}/events", OPERATOR)).text
            assert "PRIVATE" in events and "hunter2" not in events

            # A team that may open no more sessions has not become the operator.
            keys = server.service.admission.keys
            suspended = dataclasses.replace(keys["support"], max_sessions=0)
            server.service.replace_keys({**keys, "support": suspended})
            shown = await get(server, paths[SUPPORT], SUPPORT)
            assert shown.json()["withheld"] and len(shown.json()["tools"]) == 1
            assert "PRIVATE" not in shown.text and "hours" not in shown.text
            assert await listed(server, SUPPORT, q="hours") == []
            for part in PARTS[-2:]:
                assert (await get(server, paths[SUPPORT] + part, SUPPORT)).status_code == 403


async def test_a_server_that_keeps_no_records_says_so():
    async with serving() as server:
        assert "--record" in (await get(server)).json()["error"]["message"]


async def test_a_folder_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="it is not a folder"):
        async with serving("--record", str(tmp_path / "file")):
            pass
