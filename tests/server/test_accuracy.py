"""Whisper through the socket, on real speakers."""

import pytest

from antiphon_engine.audio.files import read_audio
from benchmarks import accuracy
from tests.support.paths import librispeech
from tests.support.server import server_process


@pytest.fixture(scope="module")
def server():
    with server_process(*accuracy.TRANSCRIBER) as server:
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
    chosen = [(path.resolve(), text.lower()) for path, text in accuracy.read_librispeech(published)]
    assert chosen == [(path.resolve(), text) for path, text in librispeech()]
    assert len(accuracy.read_librispeech(published.parent, everything=True)) == 41
    with pytest.raises(SystemExit, match="lacks 1688-142285-0002"):
        accuracy.read_librispeech(published / "367")
    with pytest.raises(SystemExit, match="holds no"):
        accuracy.read_librispeech(published / "absent")


@pytest.mark.parametrize(
    ("turns", "most"), [(accuracy.manual_turns, 0.145), (accuracy.detected_turns, 0.155)]
)
@pytest.mark.long
async def test_the_word_error_rate_has_not_regressed(server, published, turns, most):
    """The decoding was tuned on these clips, so this is no measure of accuracy.

    The limits are two points above the documented figures, since a CPU's rounding moves those.
    """
    paths, references = zip(*accuracy.read_librispeech(published), strict=True)
    transcripts = await turns(server, [read_audio(p, rate_hz=accuracy.RATE_HZ) for p in paths])
    assert accuracy.word_error_rate(references, transcripts) <= most
