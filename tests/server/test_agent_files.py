"""The folder of `--agents`: what a file may hold, its mistakes, and reading it again."""

import logging

import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents import folder as agent_folder
from antiphon_server.agents.directory import AgentDirectory
from antiphon_server.agents.file import parse_agent
from antiphon_server.session.errors import Refused
from antiphon_server.setup import watched_file
from antiphon_server.setup.yaml_file import Mistake
from tests.support.polling import until
from tests.support.server import DEADLINE_S

CLINIC = """\
greeting: Grüß Gott, {{name}}.
variables:
  name: no
session:
  instructions: |
    Be brief.
    Answer as {"json": {"nested": true}}.
"""
VAD = "session:\n  audio:\n    input:\n      turn_detection:\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("greeting: Hi\ngreting: Hi", 2, "Did you mean 'greeting'?"),
        ("greeting: Hi\nversion: 2\nfuture: 1", 2, "needs a later Antiphon"),
        ("greeting: Hi\ngreeting: Ho", 2, "given twice"),
        ("greeting: {{name}}", 1, "Quote"),
        ("\ngreeting: [Hi]", 2, "Expected text"),
        ("- greeting", 1, "Expected fields"),
        ("session:\n  instructions: a: b", 2, "not valid YAML"),
        ("session:\n  instructions: Hi\n  voice: ash", 3, "'voice' is not a field"),
        ("session:\n  audio:\n    output:\n      voise: ash", 4, "Did you mean 'voice'?"),
        ("session:\n  audio:\n    output:\n      speed: 9", 4, "1.5"),
        ("session:\n  audio: loud", 2, "Expected fields"),
        ("session:\n  model: gpt-realtime", 2, "leave out `model`"),
        (f"{VAD}        threshold: 0.5\n        silence_duration_ms: long", 6, "integer"),
        (f"{VAD}        type: semantic_vad\n        threshold: 0.5", 6, "'threshold' is not"),
        ("session:\n  tools:\n    - name: a\n    - description: b", 4, "needs `name:`"),
        ("session:\n  tools:\n    - name: a\n      paramters: {}", 4, "'parameters'?"),
        ("session:\n  instructions: |\n    One.\n    Dear {{nmae}}.", 4, "{{nmae}} is not a"),
        ("variables:\n  first name: x", 2, "A variable's name"),
        ("variables:\n  name: [x]", 2, "Expected text"),
        ("pronunciations:\n  a: b\n  Nguyen:", 3, "characters to say"),
        ("greeting: Hi\nkeys:", 2, "leave `keys:` out"),
    ],
)
def test_a_mistake_names_its_line(text, line, words):
    with pytest.raises(Mistake) as caught:
        parse_agent("clinic", text.encode())
    assert (caught.value.line, words in str(caught.value)) == (line, True), caught.value


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clinic.yaml", CLINIC.encode()),
        ("clinic.yml", CLINIC.encode("utf-8-sig")),
        ("clinic.YAML", CLINIC.replace("\n", "\r\n").encode()),
        ("clinic.yaml", f"---\nversion: 1\n{CLINIC}".encode("utf-16")),
    ],
)
def test_each_form_of_a_file_gives_the_same_agent(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for other in (".#clinic.yaml", "clinic.yaml~", "README.md"):
        (tmp_path / other).write_text("[")
    agents = AgentDirectory(str(tmp_path))
    agent = agents.require("clinic", "default")
    assert list(agents.by_name) == ["clinic"] and agent.greeting == "Grüß Gott, no."
    assert agent.session == {"instructions": 'Be brief.\nAnswer as {"json": {"nested": true}}.\n'}


def test_a_value_stays_text(tmp_path):
    (tmp_path / "a.yaml").write_text("variables: {a: ~, b: secret}\ngreeting: Hi {{a}}")
    agents = AgentDirectory(str(tmp_path))
    for value in ("{{b}}", r"\1 \g<0> ${HOME} %s {0}", "x\nkeys: [all]", "007"):
        assert agents.require("a", "default", {"a": value}).greeting == f"Hi {value}"
    for given, code in (({}, "missing_variable"), ({"a": "x" * 8001}, "invalid_value")):
        with pytest.raises(Refused) as caught:
            agents.require("a", "default", given)
        assert (caught.value.code, caught.value.param) == (code, "variables.a")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.yaml": "\ngreting: Hi"}, r"a\.yaml: line 2: 'greting'"),
        ({"a.yaml": ""}, "empty"),
        ({"a.yaml": CLINIC, "a.yml": CLINIC}, "has the same name"),
        ({"front desk.yaml": CLINIC}, "a name has up to 64"),
        ({}, "Cannot read --agents .*no such file"),
    ],
)
def test_a_server_does_not_start_on_a_mistake(tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=words):
        AgentDirectory(str(tmp_path if files else tmp_path / "absent"))


def test_doctor_reports_every_file(antiphon, tmp_path):
    (tmp_path / "a.yaml").write_text("\ngreting: Hi")
    (tmp_path / "b.yaml").write_text("keys: [wbesite]")
    (tmp_path / "c.yaml").write_text("session: 3")
    ran = antiphon("doctor", "--engine", "sim", "--port", 0, "--agents", tmp_path)
    said = " ".join(ran.out.split())
    assert ran.code == 1 and said.endswith("2 faults.")
    assert "line 2: 'greting'" in said and "b lists the key 'wbesite'" in said


@pytest.fixture
async def agents(tmp_path, monkeypatch):
    for module in (watched_file, agent_folder):
        monkeypatch.setattr(module, "_POLL_S", 0.01)
    monkeypatch.setattr(agent_folder, "_SETTLE_GONE_S", 0.1)
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/clinic.yaml").write_text("greeting: One\nkeys: [default]\n")
    directory = AgentDirectory(str(tmp_path / "agents"))
    directory.start()
    yield directory
    await directory.aclose()


async def settles(agents, faults=0, **greetings):
    async def is_so():
        now = {name: agent.greeting for name, agent in agents.by_name.items()}
        return (now, agents.faults) == (greetings, faults)

    await until(is_so, DEADLINE_S)


async def test_files_come_change_and_go_and_the_last_good_version_holds(agents, tmp_path, caplog):
    clinic, shop = tmp_path / "agents/clinic.yaml", tmp_path / "agents/shop.yaml"
    clinic.write_text("keys: [default]\ngreeting: [Two\n")
    shop.write_text("greting: Open")
    await settles(agents, faults=2, clinic="One")
    errors = sorted(r.getMessage() for r in caplog.records if r.levelno == logging.ERROR)
    assert "clinic.yaml: line 2: " in errors[0] and errors[0].endswith("content still holds.")
    assert errors[1].endswith("line 1: 'greting' is not a field here. Did you mean 'greeting'?")
    clinic.write_text("keys: [default]\ngreeting: Two\n")
    shop.write_text("greeting: Open")
    await settles(agents, clinic="Two", shop="Open")
    shop.rename(shop.with_suffix(".yml")).write_text("greeting: Closed")
    clinic.unlink()
    await settles(agents, shop="Closed")


async def test_a_folder_that_cannot_be_read_keeps_its_agents(agents, tmp_path):
    (tmp_path / "agents").rename(tmp_path / "away")
    await settles(agents, faults=2, clinic="One")
    (tmp_path / "away").rename(tmp_path / "agents")
    await settles(agents, clinic="One")


async def test_a_file_that_has_lost_its_end_waits(agents, tmp_path, monkeypatch):
    monkeypatch.setattr(watched_file, "_SETTLE_CUT_SHORT_S", DEADLINE_S)
    (tmp_path / "agents/clinic.yaml").write_text("greeting: Two\n")
    for greeting in ("Open", "Shut"):  # Each takes as long as the other edit would.
        (tmp_path / "agents/shop.yaml").write_text(f"greeting: {greeting}")
        await settles(agents, clinic="One", shop=greeting)
    monkeypatch.setattr(watched_file, "_SETTLE_CUT_SHORT_S", 0)
    await settles(agents, clinic="Two", shop="Shut")
