"""The README's snippets, as typed, in a fresh copy of the checkout with the default models."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import soundfile

from tests.support.paths import ROOT
from tests.support.server import ready_url

README = (ROOT / "README.md").read_text()
ADDRESS = "http://127.0.0.1:8000"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in filter(None, subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.fixture(scope="module")
def url(checkout):
    assert blocks("sh")[0].startswith("make run ")
    make = subprocess.Popen(
        ["make", "run", "ARGS=--port 0"],
        cwd=checkout,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )
    try:
        yield ready_url(make, [])
    finally:
        os.killpg(make.pid, signal.SIGTERM)
        make.wait(60)


def run(command, checkout):
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_sdk_holds_a_two_turn_spoken_conversation(checkout, url):
    (program,) = blocks("python")
    printed = run([sys.executable, "-c", program.replace(ADDRESS, url)], checkout)
    first, second = re.findall(r"(.+?) \(([\d.]+) s\)\n", printed, re.DOTALL)
    assert "Paris" in first[0] and "Berlin" in second[0]
    assert float(first[1]) > 0.5 and float(second[1]) > 0.5


def test_the_commands(checkout, url):
    printed = run(["bash", "-ec", blocks("sh")[1].replace(ADDRESS, url)], checkout)
    assert printed.startswith("What is the capital of France?\n")
    assert soundfile.info(checkout / "reply.wav").duration > 0.5
