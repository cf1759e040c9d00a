"""Runs the `antiphon` command, in this process or as a child."""

import subprocess
import sys
from typing import NamedTuple

import pytest

from antiphon_server.setup import logs
from antiphon_server.tools.cli import main
from tests.support.server import server_process

ANTIPHON = [sys.executable, "-m", "antiphon_server"]
FAST_SIM = ("--engine", "sim", "--sim-options", '{"step_ms": 0}')


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def antiphon(capsys, monkeypatch):
    """`antiphon(*argv)` in this process, where a traceback would fail the test."""
    monkeypatch.delenv("ANTIPHON_API_KEY", raising=False)
    # It would take pytest's log handlers away from every later test.
    monkeypatch.setattr(logs, "configure_logging", lambda *_: None)

    def run(*argv):
        try:
            code = main([str(argument) for argument in argv])
        except SystemExit as stop:
            code = stop.code
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def sim_url():
    with server_process(*FAST_SIM) as server:
        yield server.url


def child(*argv, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 580} | options
    done = subprocess.run([*ANTIPHON, *map(str, argv)], **options)
    return Ran(done.returncode, (done.stdout or b"").decode(), done.stderr.decode())
