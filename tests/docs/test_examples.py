"""Runs the examples in the pages on the client, the command line and scenarios."""

import io
import re
import shlex
import sys

import pytest

from tests.support.paths import FIXTURES, ROOT


@pytest.fixture
def examples(sim_url, tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTIPHON_ENGINE", "sim")

    def find(page, language):
        text = (ROOT / "docs" / page).read_text().replace("http://127.0.0.1:8000", sim_url)
        blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        assert blocks
        return blocks

    return find


def test_python(examples, capsys):
    printed = []
    for program in examples("python.md", "python"):
        exec(program, {})
        printed.append(capsys.readouterr().out)
    transcript, reply = printed
    assert len(transcript.split()) >= 3 and reply.startswith("You said: ")


@pytest.mark.parametrize(
    "page", [pytest.param("cli.md", marks=pytest.mark.long), "files.md", "scenarios.md"]
)
def test_commands(examples, antiphon, monkeypatch, page):
    # A block that names a recorded call is run by test_call_scenarios.py, which makes one.
    blocks = [block for block in examples(page, "sh") if "sess_" not in block]
    for line in "".join(blocks).splitlines():
        command, _, piped = line.replace("--seconds 30", "--seconds 0.8").partition(" < ")
        if piped:
            monkeypatch.setattr(
                sys, "stdin", io.TextIOWrapper(io.BytesIO((ROOT / piped).read_bytes()))
            )
        ran = antiphon(*shlex.split(command)[1:])
        assert ran.code == 0, (line, ran)


def test_the_scenarios(examples, antiphon, sim_url, tmp_path):
    for source in examples("scenarios.md", "yaml"):
        (tmp_path / "example.yaml").write_text(source)
        ran = antiphon("replay", "example.yaml", "--url", sim_url, "--keep", tmp_path)
        assert ran.code == 0, ran.out
