import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.long
def test_a_brief_soak_loses_no_turn_and_leaks_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--sessions", "16", "--hours", "0.35"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["turns"] >= 100
    assert report["rollovers"] and report["cancelled_replies"]
