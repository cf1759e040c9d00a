"""The files in this folder are as users stored them. They never change, and must open whole."""

import json
import shutil
from pathlib import Path

from antiphon_server.agents.folder import AgentFolder
from antiphon_server.agents.tool_fields import mcp_tools
from tests.support.paths import FIXTURES
from tests.support.server import serving

STORED = Path(__file__).parent


def test_version_1_scenarios_play(antiphon, sim_url, tmp_path):
    shutil.copytree(STORED / "scenarios-v1", tmp_path / "scenarios")
    for speech in FIXTURES.glob("*.wav"):
        (tmp_path / speech.name).symlink_to(speech)
    ran = antiphon("replay", tmp_path / "scenarios", "--keep", tmp_path, "--url", sim_url)
    assert ran.code == 0 and ran.out.endswith("8 passed, 0 failed\n"), ran


def test_version_1_bench_runs_open(antiphon):
    for name, streams in {"bench-v1-manual.json": 2, "bench-v1-replies.json": 1}.items():
        assert json.loads((STORED / name).read_text())["version"] == 1
        ran = antiphon("bench", "--from-json", STORED / name)
        assert ran.code == 0 and f"at least {streams} stream" in ran.out


async def test_the_first_keys_file_opens():
    first_events = {
        "replace-this-with-a-random-key": "session.created",
        "replace-this-with-another-one": "session.created",
        "a-key-that-only-reads!": "error",
    }
    async with serving("--keys-file", str(STORED / "keys-v1.toml")) as server:
        for key, kind in first_events.items():
            async with server.open_socket(headers={"Authorization": f"Bearer {key}"}) as socket:
                assert json.loads(await socket.recv())["type"] == kind


def test_a_version_1_agent_with_tools_opens():
    agent = AgentFolder(str(STORED / "agents-v1")).load()["reception"]
    [diary] = mcp_tools(agent.session)
    assert (diary.server_url, diary.allowed_tools) == ("http://127.0.0.1:9/mcp", ["book"])
    assert diary.request_headers() == {
        "X-Branch": "007",
        "Authorization": "Bearer token-0123456789",
    }
    assert not diary.needs_approval("book", is_read_only=False)
    assert (agent.holding_phrase, agent.end_call) == ("One moment, please.", True)
    assert {name: (target.uri, target.description) for name, target in agent.transfer.items()} == {
        "desk": ("sip:desk@pbx.example", "A person at the front desk"),
        "nurse": ("tel:+15555550100", ""),
    }


async def test_a_version_1_agent_opens():
    async with serving("--agents", str(STORED / "agents-v1")) as server:
        async with server.connect(model="clinic") as caller:
            settings = server.service.find_session(caller.events[0]["session"]["id"]).settings
    assert settings.instructions == (
        "You book appointments at Riverside Clinic.\nThe caller's number is 007.\n"
    )
    assert (settings.max_output_tokens, settings.audio.output.voice) == (200, "marin")
    assert settings.audio.input.transcription.keywords == ["Nguyen"]
    assert settings.audio.input.turn_detection.silence_duration_ms == 700
    assert settings.tools[0].parameters["properties"] == {"floor": {"type": "integer"}}
    agent = settings.agent
    assert agent.description == "Books appointments at the clinic."
    assert agent.greeting == "Hello, this is Riverside Clinic."
    assert (agent.pronunciations, agent.key_names) == ((("Nguyen", "win"),), {"default", "website"})


async def test_a_version_1_record_opens(tmp_path):
    shutil.copytree(STORED / "records-v1", tmp_path, dirs_exist_ok=True)
    expected = json.loads((STORED / "records-v1.json").read_text())
    path = f"/v1/calls/{expected['id']}"
    async with serving("--record", str(tmp_path), "--record-days", "100000") as server:
        (listed,) = (await server.request("GET", "/v1/calls?q=weather")).json()["data"]
        call = (await server.request("GET", path)).json()
        audio = (await server.request("GET", f"{path}/audio")).content
        peaks = (await server.request("GET", f"{path}/peaks")).json()
        response_id = expected["waits"][-1]["response_id"]
        given = (await server.request("GET", f"{path}/model_input/{response_id}")).json()
    assert listed["id"] == expected["id"]
    assert _with_fields_of(expected, call) == expected
    assert audio == (STORED / "records-v1/default" / expected["id"] / "audio.wav").read_bytes()
    assert any(peaks["caller"]) and any(peaks["reply"])
    assert given["messages"][0] == {"role": "system", "content": "Be brief."}
    assert "tool" in [message["role"] for message in given["messages"]]


def _with_fields_of(expected, found):
    """A later release may show more of a record, but never less."""
    if isinstance(expected, dict):
        return {name: _with_fields_of(value, found[name]) for name, value in expected.items()}
    if isinstance(expected, list):
        return [_with_fields_of(*pair) for pair in zip(expected, found, strict=True)]
    return found
