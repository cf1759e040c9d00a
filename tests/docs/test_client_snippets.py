"""The snippets in docs/clients.md are lines of the programs that the peer tests run."""

import re

from tests.support.paths import ROOT

HELPERS = {"console.py", "pipecat_console.py"}


def unindented(text):
    return re.sub(r"(?m)^ +", "", text)


def test_each_example_has_its_snippet_and_its_peer_test():
    page = (ROOT / "docs/clients.md").read_text()
    peer_tests = "".join(path.read_text() for path in ROOT.glob("tests/peers/clients/test_*.py"))
    snippets = re.findall(r"\(\.\./examples/([\w.]+)\).*?```\w+\n(.*?)```", page, re.S)
    assert len(snippets) == len(re.findall("```(?:python|js)", page))
    programs = {path.name for path in (ROOT / "examples").glob("*.*") if path.is_file()} - HELPERS
    assert {name for name, _ in snippets} == programs
    for name, snippet in snippets:
        assert unindented(snippet) in unindented((ROOT / "examples" / name).read_text()), name
        assert f'"{name}"' in peer_tests
