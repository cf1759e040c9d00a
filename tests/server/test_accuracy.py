"""Whisper through the socket, on real speakers."""

import pytest

from antiphon_engine.audio.files import read_audio
from antiphon_server.tools.word_errors import word_error_rate
from tests.support.librispeech import (
    RATE_HZ,
    TRANSCRIBER,
    detected_turns,
    manual_turns,
    read_librispeech,
)
from tests.support.paths import librispeech
from tests.support.server import server_process


@pytest.fixture(scope="module")
def server():
    with server_process(*TRANSCRIBER) as server:
        yield server


@pytest.fixture
def published(tmp_path):
    """The clips, laid out as in LibriSpeech's archive."""
    for path, reference in librispeech():
        _, speaker, chapter, _ = path.stem.split("-")
        folder = tmp_path / "LibriSpeech/test-other" / speaker / chapter
        folder.mkdir(parents=True, exist_ok=True)
        (folder / path.name.removeprefix("ls-")).symlink_to(path)
        with (folder / f"{speaker}-{chapter}.trans.txt").open("a") as listing:
            print(path.stem.removeprefix("ls-"), reference.upper(), file=listing)
    return tmp_path / "LibriSpeech/test-other"


def test_the_same_forty_utterances_are_chosen_among_others(published):
    with (published / "367/130732/367-130732.trans.txt").open("a") as listing:
        print("367-130732-0001 ONE THAT IS NOT CHOSEN", file=listing)
    chosen = [(path.resolve(), text.lower()) for path, text in read_librispeech(published)]
    assert chosen == [(path.resolve(), text) for path, text in librispeech()]
    assert len(read_librispeech(published.parent, everything=True)) == 41
    with pytest.raises(SystemExit, match="lacks 1688-142285-0002"):
        read_librispeech(published / "367")
    with pytest.raises(SystemExit, match="holds no"):
        read_librispeech(published / "absent")


@pytest.mark.parametrize(("turns", "most"), [(manual_turns, 0.145), (detected_turns, 0.155)])
@pytest.mark.long
async def test_the_word_error_rate_has_not_regressed(server, published, turns, most):
    """The decoding was tuned on these clips, so this is no measure of accuracy.

    The limits are two points above the documented figures, since a CPU's rounding moves those.
    """
    paths, references = zip(*read_librispeech(published), strict=True)
    transcripts = await turns(server, [read_audio(p, rate_hz=RATE_HZ) for p in paths])
    assert word_error_rate(references, transcripts) <= most
