"""Where tests find their data and their peers."""

import csv
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"


def peer_env(name):
    """The environment that tests/peers/<name>/setup.sh builds."""
    env = ROOT / ".peers" / name
    if not env.is_dir():
        pytest.fail(f"{env} is missing: run `make test-peers`")
    return env


def shared(name):
    """A folder of public test data that is kept beside the checkout."""
    folder = ROOT.parent / "shared" / name
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("REQUIRE_PUBLIC_DATA") else pytest.skip
        give_up(f"the public data in ../shared/{name} is not here")
    return folder


def librispeech():
    """(path, published transcript) of each LibriSpeech test-other clip."""
    folder = shared("speech")
    with (folder / "manifest.tsv").open() as manifest:
        rows = csv.DictReader(manifest, delimiter="\t")
        return [(folder / row["file"], row["reference"]) for row in rows]
