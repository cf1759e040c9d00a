"""An agent's own tools: its file, its calls, its endings, and what the operator sees of them."""

import asyncio

import pytest
from starlette.responses import Response
from websockets.exceptions import ConnectionClosedOK

from antiphon_server.agents.file import parse_agent
from antiphon_server.setup.flags import parse_config
from antiphon_server.setup.yaml_file import Mistake
from antiphon_server.tools.doctor_mcp import examine_tools
from tests.support import webrtc
from tests.support.collector import Collector
from tests.support.live import dial
from tests.support.mcp_server import mcp_server
from tests.support.server import INSTANT, serving
from tests.support.sim_server import gauge_reaches, reply_text

TOKEN = "token-0123456789"
LISTINGS = "antiphon_tool_listings_total"
AGENT = """
session:
  instructions: |
    sim:when "monday" call book {{"day": "Monday"}}
    sim:when "that is all" call end_call
  tools:
    - type: mcp
      server_label: diary
      server_url: {url}
      authorization: ${{DIARY_TOKEN}}
holding_phrase: One moment.
end_call: true
transfer:
  desk: sip:desk@pbx.example
"""


MCP = "session:\n  tools:\n    - type: mcp\n      server_label: diary\n"
URL = f"{MCP}      server_url: http://127.0.0.1:9/mcp\n"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("DIARY_TOKEN", TOKEN)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (MCP, 3, "needs `server_url:`"),
        (URL.replace("type: mcp", "name: diary"), 3, "needs `type: mcp`"),
        (f"{MCP}      server_url: stdio:diary", 5, "an address such as"),
        (f"{MCP}      server_url: http://me:${{DIARY_TOKEN}}@127.0.0.1:9", 5, "no user name"),
        (f"{URL}      command: diary", 6, "'command' is not a field"),
        (f"{URL}      authorization: ${{NO_SUCH_TOKEN}}", 6, "NO_SUCH_TOKEN is not set"),
        (f"{URL}      headers:\n        X-Key: [a]", 7, "Expected text"),
        (f"{URL}      headers:\n        Host: ${{DIARY_TOKEN}}", 3, "'Host' cannot be set"),
        (f"{URL}      require_approval: nevr", 6, "'always' or 'never'"),
        (f"{URL}      allowed_tools:\n        tool_name: [book]", 7, "'tool_names'?"),
        ("end_call: perhaps", 1, "boolean"),
        ("holding_phrase: Wait, {{name}}.", 1, "is not a variable"),
        ("transfer:\n  desk: 5550100", 2, "an address such as"),
        ("transfer:\n  desk:\n    to: sip:a&b", 3, "an address such as"),
        ("transfer:\n  desk:\n    description: A person", 3, "needs `to:`"),
    ],
)
def test_a_mistake_about_tools_is_reported_by_line_without_credentials(text, line, words):
    with pytest.raises(Mistake) as caught:
        parse_agent("clinic", text.encode())
    assert (caught.value.line, words in str(caught.value)) == (line, True), str(caught.value)
    assert TOKEN not in str(caught.value)


async def test_an_agent_holds_speaks_its_result_and_hangs_up(tmp_path):
    async with mcp_server() as clinic:
        (tmp_path / "clinic.yaml").write_text(AGENT.format(url=clinic.url))
        flags = ("--agents", str(tmp_path), "--record", str(records := tmp_path / "records"))
        async with serving(*INSTANT, *flags) as server:
            async with server.connect(model="clinic", turn_detection=None) as caller:
                await caller.update(output_modalities=["text"])
                await gauge_reaches(server, LISTINGS, 1)
                clinic.may_book.clear()
                await caller.type("On Monday, please.")
                assert (await caller.respond())["output"] == []
                assert (
                    reply_text((await caller.until("response.done"))["response"]) == "One moment."
                )
                clinic.may_book.set()
                spoken = (await caller.until("response.done"))["response"]
                assert reply_text(spoken) == "The tool said: Booked for Monday."

                await caller.type("transfer_call")  # A socket cannot be transferred.
                assert reply_text(await caller.respond()) == "You said: transfer_call."
                await caller.type("That is all.")
                await caller.respond()
                assert "goodbye" in reply_text((await caller.until("response.done"))["response"])
                with pytest.raises(ConnectionClosedOK, match="The agent ended the call"):
                    await caller.receive()
            assert not any(word in str(caller.events) for word in ("mcp", "diary", TOKEN))
            assert clinic.requests[0][2]["authorization"] == f"Bearer {TOKEN}"

            async with server.connect() as stranger:
                await stranger.send("session.update", session={"tools": [clinic.tool()]})
                assert (await stranger.until("error"))["error"]["code"] == "mcp_server_not_allowed"
    recorded = "".join(path.read_text("latin-1") for path in records.rglob("*") if path.is_file())
    assert "diary" in recorded and TOKEN not in recorded


@pytest.mark.long
async def test_a_webrtc_caller_hears_all_of_the_goodbye(tmp_path):
    (tmp_path / "clinic.yaml").write_text("end_call: true")
    async with serving(*INSTANT, "--agents", str(tmp_path)) as server:
        async with webrtc.calling(server, params={"model": "clinic"}) as caller:
            await caller.type("end_call sim:words=3")
            await caller.send("response.create")
            await caller.until("output_audio_buffer.stopped")
            await caller.wait_for_hang_up()
            assert caller.sound_s() > 0.4


@pytest.mark.long
async def test_a_live_caller_hears_a_result_and_then_all_of_the_goodbye(tmp_path):
    async with mcp_server() as clinic:
        text = AGENT.format(url=clinic.url).replace("holding_phrase: One moment.", "")
        (tmp_path / "clinic.yaml").write_text(text)
        async with serving(*INSTANT, "--agents", str(tmp_path)) as server:
            async with dial(server, session={"model": "clinic"}) as caller:
                await gauge_reaches(server, LISTINGS, 1)
                note = "session.commentary.append"
                await caller.send(note, content="On Monday, please.", delegation_id=None)
                await caller.hear("Booked for Monday.")
                await caller.send(note, content="That is all.", delegation_id=None)
                assert (await caller.until("session.closed"))["reason"] == "close_requested"
    assert caller.text("output").endswith("Say a short goodbye.")
    assert not caller.all("session.delegation.created")


async def test_a_call_is_a_span_of_its_turn_with_no_words_or_credentials(tmp_path, monkeypatch):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        async with mcp_server() as clinic:
            (tmp_path / "clinic.yaml").write_text(AGENT.format(url=clinic.url))
            async with serving(*INSTANT, "--agents", str(tmp_path)) as server:
                async with server.connect(model="clinic", turn_detection=None) as caller:
                    await gauge_reaches(server, LISTINGS, 1)
                    spoken = "response.output_audio_transcript.done"
                    for text in ("On Monday, please.", "broken"):
                        await caller.type(text)
                        await caller.send("response.create")
                        while "The tool" not in (await caller.until(spoken))["transcript"]:
                            pass
                        await caller.until("response.done")
    [booked], [broken] = (collector.named(f"execute_tool {name}") for name in ("book", "broken"))
    assert booked.parent_id == collector.named("turn")[0].id and not booked.has_failed
    assert booked.attributes["gen_ai.operation.name"] == "execute_tool"
    assert booked.attributes["gen_ai.tool.name"] == "book"
    assert broken.attributes["error.type"] == "tool_execution_error"
    assert not any(text.encode() in collector.received for text in (TOKEN, "Monday", "locked"))


async def test_doctor_lists_each_servers_tools_or_says_why_it_cannot(tmp_path):
    async def examine(*flags):
        config = parse_config(["--agents", str(tmp_path), "--mcp-servers", clinic.url, *flags])
        found = await asyncio.to_thread(lambda: list(examine_tools(config)))
        return [f"{finding.verdict} {finding.text}" for finding in found]

    async with mcp_server() as clinic:
        chosen = "      allowed_tools: [book, bok]\nholding"
        text = AGENT.format(url=clinic.url).replace("holding", chosen)
        (tmp_path / "clinic.yaml").write_text(text)
        (tmp_path / "unsound.yaml").write_text("greting: Hi")
        assert await examine("--engine", "sim") == [
            f"ok {clinic.url}: hours, book, broken, filler, whoami",
            "ok diary, of the agent clinic: book",
            "FAULT diary, of the agent clinic, has no tool bok",
        ]
        clinic.answer = Response(status_code=401)
        assert await examine("--engine", "local") == [
            f"ok {clinic.url} answers, and wants a client's credentials",
            "FAULT diary, of the agent clinic: The MCP server answered with HTTP 401.",
            "FAULT Only a chat server at --llm-url can call them.",
        ]
