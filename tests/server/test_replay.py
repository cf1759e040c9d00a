import json
import re
import textwrap
import time

import pytest
import soundfile

from antiphon_server.client import Session
from antiphon_server.tools.replay.scenario import load_scenario
from antiphon_server.tools.replay.wording import Wording
from tests.support.sim_speech import silence, speech, words

HEADER = "version: 1\nsession: {audio: {input: {turn_detection: null}}}\n"
FIRST_STEP_LINE = 5


@pytest.fixture
def write(tmp_path):
    soundfile.write(tmp_path / "three.wav", speech(words(3)), 16000)
    soundfile.write(tmp_path / "hush.wav", silence(1), 16000)

    def write(*steps, timeout="60s", source=None):
        lines = "".join(f"  - {step}\n" for step in steps)
        source = f"{HEADER}timeout: {timeout}\nsteps:\n{lines}" if source is None else source
        (tmp_path / "s.yaml").write_bytes(source if isinstance(source, bytes) else source.encode())
        return tmp_path / "s.yaml"

    return write


@pytest.fixture
def replay(antiphon, sim_url, tmp_path):
    return lambda *argv: antiphon("replay", *argv, "--url", sim_url, "--keep", tmp_path / "kept")


TURN = ("say: three.wav", "commit", "respond")


def test_the_report_gives_requested_and_emitted_apart(write, replay):
    ran = replay(
        write(
            *TURN[:2],
            "respond: {max_output_tokens: 100}",
            "expect_transcript: Amber, apple... ARROW!",
            "expect_reply: {output_tokens: 5}",
            "play: 650ms",
            "expect_heard: You said amber",
            "play: 9100ms",
            "expect_heard: You said amber apple arrow",
        )
    )
    assert ran.code == 0, ran.out
    lengths = "requested: at most 100 tokens; emitted: 5 tokens, 5 words, 1000 ms of audio"
    assert f"completed; {lengths}" in ran.out


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("expect_transcript: amber apple", "Expected 'amber apple', and got 'amber apple arrow'"),
        ("expect_transcript: {contains: [amber, app]}", "Expected text with 'app'"),
        ("expect_transcript: {lacks: apple arrow}", "Expected text without 'apple arrow'"),
        ("expect_transcript: {min_words: 4}", "at least 4 words"),
        ("expect_transcript: {min_words: 1, on_simulator: {max_words: 2}}", "at most 2 words"),
        ("expect_reply: {status: cancelled, on_simulator: {}}", "cancelled, and it is completed"),
        ("expect_reply: {output_tokens: 4}", "Expected 4 tokens, and got 5"),
        ("expect_listening", "Expected the model to listen, and it began a reply"),
        ("commit", "The server sent an error: .*input_audio_buffer_commit_empty"),
    ],
)
def test_an_unmet_expectation_names_its_line(write, replay, step, message):
    path = write(*TURN, step)
    ran = replay(path)
    assert ran.code == 1 and ran.out.endswith("0 passed, 1 failed\n")
    assert re.search(rf"{re.escape(str(path))}:{FIRST_STEP_LINE + 3}: .*{message}", ran.out)


def test_a_failed_run_keeps_its_events_and_audio(write, replay, tmp_path):
    ran = replay(write("disconnect", *TURN, "expect_reply: Something else"))
    [folder] = (tmp_path / "kept").iterdir()
    assert str(folder) in ran.out
    assert soundfile.info(folder / "input.wav").duration == pytest.approx(1.2)
    assert soundfile.info(folder / "reply-1.wav").duration == pytest.approx(1.0)
    log = (folder / "events.jsonl").read_text()
    entries = [(e["sender"], e["event"]["type"]) for e in map(json.loads, log.splitlines())]
    assert ("client", "input_audio_buffer.commit") in entries
    assert entries[-1] == ("server", "response.done")
    assert ("server", "session.resumed") in entries and "resume_token" not in log


def test_audio_that_is_doubled_on_the_way_fails_the_run(write, replay, monkeypatch):
    stream = Session.stream
    monkeypatch.setattr(Session, "stream", lambda s, audio, **_: stream(s, audio + audio[:4800]))
    ran = replay(write(*TURN, "expect_transcript"))
    assert "1200 ms was said, and the turn holds 1300 ms" in ran.out


@pytest.mark.parametrize(
    ("options", "steps", "diagnosis", "last_event"),
    [
        ({"duplex": True}, ("say: hush.wav", *TURN[1:]), "chose to listen", "response.listen"),
        ({"fault": "no_final"}, TURN, "Nothing came from the model: no transcript", "committed"),
        ({}, TURN[:2], "Nothing came from the model after the transcript", "completed"),
        ({}, TURN[:1], "no turn was committed", "append"),
        ({}, (*TURN[:2], "respond: {instructions: 'sim:stall'}"), "A reply began", "created"),
    ],
)
@pytest.mark.long
def test_a_timeout_says_what_came(antiphon, write, tmp_path, options, steps, diagnosis, last_event):
    path = write(*steps, "expect_reply", timeout="1.5s")
    sim = ("--engine", "sim", "--sim-options", json.dumps({"step_ms": 0} | options))
    ran = antiphon("replay", path, *sim, "--keep", tmp_path)
    assert ran.code == 1 and "Waited 1.5 s for" in ran.out and diagnosis in ran.out
    assert ("chose to listen" in ran.out) != ("chose" not in diagnosis)
    listed = re.findall(r" s [<>] (\S+)", ran.out)
    assert any(kind.endswith(last_event) for kind in listed)
    assert listed[0].endswith("commit" if "commit" in steps else "append")


@pytest.mark.parametrize(("written", "code"), [("12", 0), ('"12"', 1)])
def test_a_quoted_number_is_not_the_number(write, replay, written, code):
    tool = "respond: {tools: [{type: function, name: book}]}"
    called = f"expect_tool_call: {{name: book, arguments: {{name: {written}}}}}"
    assert replay(write("""type: 'book {"name": 12}'""", tool, called)).code == code
    limit = f"expect_event: {{type: response.done, response: {{max_output_tokens: {written}}}}}"
    steps = "type: Hello", "respond: {max_output_tokens: 12}", "expect_reply", limit
    assert replay(write(*steps, timeout="1s" if code else "60s")).code == code


def test_a_timeout_lists_only_the_last_turn(write, replay):
    second = ("say: three.wav", "commit", "expect_transcript", "expect_transcript", "expect_reply")
    ran = replay(write(*TURN, "expect_reply", *second, timeout="1.5s"))
    listed = re.findall(r" s [<>] (\S+)", ran.out)
    assert listed.count("input_audio_buffer.commit") == 1 and "response.done" not in listed


def test_real_time_takes_the_audios_time(write, replay):
    path = write("say: {file: three.wav, to: 0.4s}", *TURN[1:], "expect_reply", "play: all")
    started = time.monotonic()
    assert replay(path, "--realtime").code == 0
    assert time.monotonic() - started >= 0.4 + 0.6


def test_a_setting_that_the_server_refuses_names_its_line(write, replay):
    ran = replay(write(source="version: 1\nsteps: [commit]\nsession: {max_output_tokens: lots}\n"))
    assert ran.code == 1 and re.search(r"s\.yaml:3: .*max_output_tokens", ran.out)


BOMB = "".join(f"    {n}: &a{n} [{f'*a{n - 1},' * 9 if n else 'x'}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("", 0, "The file is empty"),
        ("steps: [commit]\n", 1, "begins with `version: 1`"),
        ("# Later\nversion: 2\nstages: []\n", 2, "needs a later Antiphon"),
        ("version: 1\n", 1, "needs `steps:`"),
        ("version: 1\nstep: [commit]\n", 2, "Did you mean 'steps'?"),
        ("version: 1\nsteps: [commit]\nsteps: [commit]\n", 3, "given twice"),
        ("version: 1\nsteps: [commit]\nsession:\n  instruction: Hi\n", 4, "'instructions'?"),
        ("version: 1\nsteps: [commit]\nsession: &s\n  audio: *s\n", 3, "too deeply nested"),
        (f"version: 1\nsteps: [commit]\nsession:\n  tracing:\n{BOMB}", 11, "too large"),
        ("version: 1\nsteps:\n\t- commit\n", 3, "not tabs"),
        ("version: 1\r\nsteps:\r\n  - commit\r\n  - comit\r\n", 4, "Did you mean 'commit'?"),
        (b"version: 1\nsteps:\n  - type: caf\xe9\n", 3, "Save the file as UTF-8"),
        ("version: 1\nsteps:\n  - type: \x07\n", 3, "control character"),
        ("- " * 2000, 0, "nested too deeply"),
        ("#" * (1 << 20) + "\n", 0, "at most 1 MiB"),
        (["pause: 800"], 5, "such as 800ms or 1.5s"),
        (["pause: 99999s"], 5, "at most 3600s"),
        (["commit", "say: absent.wav"], 6, "No such file"),
        (["say: s.yaml"], 5, "is not audio"),
        (["say: {file: three.wav, from: 2s}"], 5, "lasts 1.20s"),
        (["commit: no"], 5, "takes no value"),
        (["say: three.wav\n    commit:"], 5, "its own dash"),
        (["play: all"], 5, "needs a reply"),
        (["expect_reply:\n      status: done"], 6, "'cancelled' or 'failed'"),
        (["expect_reply: {min_words: -1}"], 5, "whole number"),
        (["expect_reply: {contains: '?'}"], 5, "no words"),
        (["expect_reply: You said: hello"], 5, "quote any text"),
        (['type: "unclosed', "commit"], 5, "not valid YAML"),
        (["send: {item_id: a}"], 5, "needs its `type`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_the_file_names_its_line(write, replay, source, line, message):
    path = write(*source) if isinstance(source, list) else write(source=source)
    ran = replay(path)
    assert (ran.code, ran.out) == (2, "")
    assert ran.err.startswith(f"{path}:{line}: " if line else f"{path}: ") and message in ran.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_however_the_file_was_saved(write, encoding, line_end):
    source = textwrap.dedent("""\
        version: 1
        session:
          instructions: |
            Café
            au lait
        steps:
          - say: .\\three.wav
          - expect_transcript: déjà vu
        """)
    scenario = load_scenario(write(source=source.replace("\n", line_end).encode(encoding)))
    assert scenario.settings == {"instructions": "Café\nau lait\n"}
    assert [step.line for step in scenario.steps] == [7, 8]
    assert scenario.steps[1].on_model.keywords["wording"].text == "déjà vu"


@pytest.mark.parametrize("text", ["no", "On", "007", "1.10", "12:30", "2024-01-02", "true", "1e3"])
def test_text_stays_as_it_was_typed(write, text):
    steps = (f"type: {text}", f"respond: {{instructions: {text}}}", f"expect_reply: {text}")
    typed, asked, expected = (step.on_model.keywords for step in load_scenario(write(*steps)).steps)
    assert typed["event"]["item"]["content"][0]["text"] == text
    assert asked["event"]["response"]["instructions"] == text
    assert expected["wording"].text == text


def test_other_values_are_typed_as_in_json(write):
    step = r'send: {type: x, values: [no, "1", 1, 0.5, 010, False, null, "\ud83d\ude00"]}'
    values = load_scenario(write(step)).steps[0].on_model.keywords["event"]["values"]
    assert values == ["no", "1", 1, 0.5, "010", False, None, "\N{GRINNING FACE}"]


def test_words_are_compared_in_any_script():
    assert not Wording("its a cafe\u0301").unmet_by("It\u2019s a CAF\u00c9.")
    assert not Wording(contains=("巴黎",)).unmet_by("首都是巴黎。")
    assert Wording(contains=("काम",)).unmet_by("कम")
