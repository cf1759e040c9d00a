"""Holds what the release offers. Additions pass, and removals and changes fail.

`expected/` lists what each test saw on the released commit. To record it again, run these tests
with RECORD_RELEASE=1 and that commit's `server` and `engine` folders on PYTHONPATH.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.harness import KEY, flags, serve, variables

EXPECTED = Path(__file__).parent / "expected"
SETTINGS = {
    "engine": "sim",
    "sim_options": '{"step_ms": 0}',
    "port": 0,
    "max_sessions": 17,
    "max_model_len": 1024,
    "llm_max_model_len": 3000,
    "allow_origin": "https://app.example",
}


@pytest.fixture(scope="package")
def server():
    """One process with a key, set up by flags."""
    with serve(*flags(**SETTINGS, api_key=KEY)) as running:
        yield running


@pytest.fixture(scope="package")
def workers():
    """Two workers with no key, set up by variables."""
    env = variables(**SETTINGS, workers=2, allow_host="a.example,b.example", log_format="json")
    with serve(env=env) as running:
        yield running


@pytest.fixture(params=["server", "workers"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def released():
    """`released(name, facts)` fails unless the facts hold every line of `expected/name.txt`."""

    def check(name, facts):
        path = EXPECTED / f"{name}.txt"
        if os.environ.get("RECORD_RELEASE"):
            path.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
        expected = set(path.read_text().splitlines())
        lost = expected - facts - {fact.partition(" = ")[0] for fact in facts}
        assert expected
        assert not lost, f"Released, and now gone or changed ({path}):\n" + "\n".join(sorted(lost))

    return check


@pytest.fixture
def antiphon(capsys, monkeypatch):
    """`python -m antiphon_server`, in this process to spare each run its imports."""

    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["antiphon", *map(str, argv)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("antiphon_server", run_name="__main__")
        return subprocess.CompletedProcess(argv, stop.value.code, *capsys.readouterr())

    return run
