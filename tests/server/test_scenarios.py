"""The shipped scenarios, through `antiphon replay`."""

import pytest

from tests.support.command import child
from tests.support.paths import FIXTURES

SCENARIOS = sorted((FIXTURES / "scenarios").glob("*.yaml"))


def check(ran):
    assert ran.code == 0, ran.out + ran.err
    assert SCENARIOS and ran.out.endswith(f"{len(SCENARIOS)} passed, 0 failed\n")


def test_on_the_simulator(antiphon, tmp_path):
    check(antiphon("replay", *SCENARIOS, "--engine", "sim", "--keep", tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_on_the_local_models(tmp_path):
    check(child("replay", *SCENARIOS, "--engine", "local", "--keep", tmp_path))
