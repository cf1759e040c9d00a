"""A recorded call becomes a scenario that passes as it is, and fails when the server differs."""

import asyncio
import json
import re
from xml.etree import ElementTree

import pytest
import yaml
from websockets.exceptions import ConnectionClosedOK

from antiphon_server.records.scenario.yaml_text import Step, scenario_text
from antiphon_server.records.store import CallFilter, RecordStore
from antiphon_server.setup.yaml_file import json_object, parse_yaml
from antiphon_server.tools.replay.scenario import load_scenario
from tests.support.backends import Backend, Call, Reply
from tests.support.server import COMPLETED, server_process
from tests.support.sim_server import RATE_HZ, sim_flags
from tests.support.sim_speech import silence, speech, words

STORY = " ".join(["The dragon flew over the hills."] * 4)
BOOK = {"type": "function", "name": "book", "parameters": {"type": "object", "properties": {}}}
AGENT = "version: 1\ngreeting: Hello and welcome.\nend_call: true\nsession: {instructions: Hush.}\n"
FIRST, SECOND, THIRD = (words(3, start=start) for start in (0, 10, 20))


def answer(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return Reply(STORY)
    if last["content"] == FIRST and request.get("tools"):
        name = request["tools"][0]["function"]["name"]
        calls = [Call(name, '{"day": "Friday", "name": 12}', f"call_{len(request['messages'])}")]
        return Reply("Goodbye.", calls=calls) if name == "end_call" else Reply(calls=calls)
    return Reply("Very well.")


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        backend.default_reply = answer
        yield backend


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    agents = tmp_path_factory.mktemp("agents")
    (agents / "clinic.yaml").write_text(AGENT)
    records = str(tmp_path_factory.mktemp("records"))
    flags = "--llm-url", backend.url, "--record", records, "--agents", str(agents)
    with server_process("--engine", "sim", *sim_flags(), *flags) as server:
        yield server


@pytest.fixture
def export(antiphon, server, tmp_path):
    """Makes a call, and gives its scenario's steps once it has been seen to pass."""

    def export(talk, *flags, **options):
        async def call():
            async with server.connect(**options) as caller:
                await talk(caller)
            return caller.events[0]["session"]["id"]

        folder = tmp_path / "test"
        ran = antiphon(
            "calls", "scenario", asyncio.run(call()), "--url", server.url, "-o", folder, *flags
        )
        assert ran.code == 0, ran.err
        text = (folder / "scenario.yaml").read_text()
        ran = antiphon("replay", folder, "--url", server.url, "--keep", tmp_path / "kept")
        assert ran.code == 0, ran.out + text
        return yaml.safe_load(text)["steps"]

    return export


def values(steps, name):
    return [step[name] for step in steps if isinstance(step, dict) and name in step]


async def take_turn(caller, text):
    await caller.say(speech(text, RATE_HZ))
    await caller.say(silence(0.6, RATE_HZ))
    await caller.until(COMPLETED)


async def book_and_interrupt(caller, output="Booked."):
    await caller.update(tools=[BOOK], instructions="Be brief.")
    await take_turn(caller, FIRST)
    [call] = (await caller.until("response.done"))["response"]["output"]
    item = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
    await caller.send("conversation.item.create", item=item)
    await caller.respond()
    await caller.say(silence(2, RATE_HZ))
    await take_turn(caller, SECOND)
    await caller.until("response.done")


def test_a_tool_and_a_barge_in_are_replayed(export, backend):
    steps = export(book_and_interrupt)
    assert values(steps, "expect_transcript") == [FIRST, SECOND]
    assert values(steps, "expect_tool_call") == [
        {"name": "book", "arguments": {"day": "Friday", "name": 12}}
    ]
    assert values(steps, "answer_tool_call") == ["Booked."] and not values(steps, "expect_reply")
    # The replay's last request: the story was cut at the point where the caller spoke.
    cut_at_s = float(values(steps, "listen")[0].removesuffix("s"))
    system, *_, story, last = (m["content"] for m in backend.chat_requests[-1]["messages"])
    assert (system, last) == ("Be brief.", SECOND) and cut_at_s > 1.5
    assert STORY.startswith(story) and len(story.split()) == pytest.approx(cut_at_s * 5, abs=1.5)


def test_a_long_output_goes_in_a_file_and_comes_back_whole(export, backend):
    output = "Zeile: ü\r\n" * 100
    steps = export(lambda caller: book_and_interrupt(caller, output))
    assert values(steps, "answer_tool_call") == [{"file": "output-1.txt"}]
    assert output in [message["content"] for message in backend.chat_requests[-1]["messages"]]


def test_manual_turns_typed_text_and_new_settings_are_replayed(export, backend):
    async def talk(caller):
        await caller.transcribe(speech(THIRD, RATE_HZ))
        await caller.respond()
        await caller.respond(conversation="none", instructions="Aside.")
        await caller.update(instructions="Now: 007", output_modalities=["text"])
        content = [{"type": "input_text", "text": "no"}]
        item = {"type": "message", "role": "user", "content": content}
        await caller.send("conversation.item.create", item=item)
        await caller.respond(max_output_tokens=50)

    steps = export(talk, "--replies", turn_detection=None)
    assert values(steps, "expect_reply") == [{"text": "Very well."}] * 2
    request = backend.chat_requests[-1]
    said = [message["content"] for message in request["messages"]]
    assert said == ["Now: 007", THIRD, "Very well.", "no"] and request["max_tokens"] == 50


def test_an_idle_timeout_is_replayed(export):
    async def talk(caller):
        await take_turn(caller, SECOND)
        await caller.until("response.done")
        await caller.send("output_audio_buffer.clear")
        await caller.say(silence(2, RATE_HZ))
        await caller.until("input_audio_buffer.timeout_triggered")
        await caller.until("response.done")

    steps = export(talk, turn_detection={"type": "server_vad", "idle_timeout_ms": 1200})
    assert steps.count("expect_speaking") == 2


def test_an_agents_call_is_replayed_to_its_end_without_its_secrets(export, tmp_path):
    async def talk(caller):
        await caller.update(instructions="Mine.")
        await caller.until("response.done")
        await caller.say(silence(1.5, RATE_HZ))
        await take_turn(caller, FIRST)
        with pytest.raises(ConnectionClosedOK):
            await caller.until("nothing, since the agent hangs up")

    steps = export(talk, model="clinic")
    assert steps[0] == "expect_speaking" and steps[-1] == "expect_end"
    assert not re.search("Hush|end_call", (tmp_path / "test/scenario.yaml").read_text())


def test_a_masked_card_number_is_not_exported(export, tmp_path):
    async def talk(caller):
        content = [{"type": "input_text", "text": "It is 4111 1111 1111 1111."}]
        item = {"type": "message", "role": "user", "content": content}
        await caller.send("conversation.item.create", item=item)
        await caller.respond()

    [typed] = values(export(talk), "type")
    assert "4111" not in typed and typed.startswith("It is *")


def test_a_call_with_nothing_in_it_is_refused_and_no_file_is_replaced(
    export, antiphon, server, tmp_path
):
    async def silent_call():
        async with server.connect() as caller:
            return caller.events[0]["session"]["id"]

    command = "calls", "scenario", asyncio.run(silent_call()), "--url", server.url, "-o"
    ran = antiphon(*command, tmp_path / "new")
    assert ran.code == 1 and "said and typed nothing" in ran.err
    assert not (tmp_path / "new").exists()
    (tmp_path / "scenario.yaml").write_text("edited")
    ran = antiphon(*command, tmp_path)
    assert ran.code == 1 and "not empty" in ran.err
    assert (tmp_path / "scenario.yaml").read_text() == "edited"


def test_a_wrong_call_fails_with_junit_and_a_link_to_its_record(export, antiphon, server, tmp_path):
    export(book_and_interrupt)
    good, bad = tmp_path / "test/scenario.yaml", tmp_path / "test/wrong <day>.yaml"
    bad.write_text(good.read_text().replace("Friday", '"Mon\\x01day"'))
    report = tmp_path / "junit.xml"
    ran = antiphon(
        "replay", good.parent, "--url", server.url, "--junit", report, "--keep", tmp_path
    )
    assert ran.code == 1 and re.search(rf"{server.url}/#calls/sess_\w+", ran.out)
    suite = ElementTree.parse(report).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "1", "0")
    [failure] = suite.findall("testcase[@name='wrong <day>']/failure")
    assert "Expected book to be called with" in failure.get("message")


def test_a_private_server_keeps_the_records_of_failed_runs_only(antiphon, tmp_path):
    for name, check in (("good", "You said hello"), ("bad", "Something else")):
        steps = f"[type: hello, respond, expect_reply: {check}]"
        (tmp_path / f"{name}.yaml").write_text(f"version: 1\nsteps: {steps}")
    ran = antiphon("replay", tmp_path, "--engine", "sim", "--keep", tmp_path / "kept")
    folder = tmp_path / re.search(r"antiphon serve .*--record (\S+)", ran.out)[1]
    [kept] = RecordStore(folder).page("default", CallFilter(), 10).summaries
    assert ran.code == 1 and kept["status"] == "complete" and kept["preview"] == "hello"


@pytest.mark.parametrize(
    "text",
    ["no", "007", "1e5", "TRUE", "null", "", " a: b #c ", "x\n\n y\n", "\n", "é\u2028\x85😀\x7f"],
)
def test_any_text_stays_text(text, tmp_path):
    steps = [Step("type", f"{text}.", note=f"{text}\n- commit"), Step("expect_tool_call", "a")]
    steps.append(Step("answer_tool_call", text))
    written = scenario_text(text, {"tools": [{"enum": [text, 1, 0.5, True]}]}, steps)
    (tmp_path / "s.yaml").write_text(written)
    assert json_object(parse_yaml(written.encode()))["description"] == text
    scenario = load_scenario(tmp_path / "s.yaml")
    typed, _, answered = (step.on_model.keywords for step in scenario.steps)
    assert typed["event"]["item"]["content"][0]["text"] == f"{text}." and answered["output"] == text
    assert json.dumps(scenario.settings) == json.dumps({"tools": [{"enum": [text, 1, 0.5, True]}]})
