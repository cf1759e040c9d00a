"""What goes down a telephone line, given a session's events and the line's marks."""

import asyncio
from types import SimpleNamespace

import pytest

from antiphon_server.session.commands import Played
from antiphon_server.session.events import AudioDelta, OutputCleared
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.phone.line import Mark
from antiphon_server.transports.phone.playback import LinePlayback

SILENCE = b"\xff"


class Rig:
    """A mu-law line, on which a millisecond is 8 bytes."""

    frame_ms = 20

    def __init__(self):
        self.sent, self.reports = [], []
        self.playback = LinePlayback(AudioFormat(type="audio/pcmu"), self.reports.append)

    async def play(self, audio, mark):
        self.sent.append(audio)

    async def clear(self):
        self.sent.append("clear")

    async def give(self, *events):
        """Returns what is sent as a result."""
        for event in events:
            (self.playback.on_mark if isinstance(event, Mark) else self.playback.on_event)(event)
        await asyncio.sleep(0)
        sent, self.sent = self.sent, []
        return sent


def audio(reply_id, duration_ms):
    return AudioDelta(SimpleNamespace(response_id=reply_id), reply_id.encode() * 8 * duration_ms)


@pytest.fixture
async def rig():
    rig = Rig()
    running = asyncio.create_task(rig.playback.run(rig))
    yield rig
    running.cancel()


async def test_part_of_a_frame_waits_for_the_rest_of_its_word_until_the_line_runs_dry(rig):
    assert await rig.give(audio("a", 50)) == [b"a" * 320]
    assert await rig.give(audio("a", 15)) == [b"a" * 160]
    assert await rig.give(Mark(1)) == []
    assert await rig.give(Mark(2)) == [b"a" * 40 + SILENCE * 120]
    await rig.give(Mark(3))
    assert rig.reports == [Played("a", 40), Played("a", 60), Played("a", 65)]


async def test_clearing_one_reply_loses_nothing_of_the_next_and_its_marks_count_for_nothing(rig):
    assert await rig.give(audio("a", 200), audio("b", 100)) == [b"a" * 800, b"a" * 800, b"b" * 800]
    assert await rig.give(Mark(1), OutputCleared("a"), Mark(2), Mark(3)) == ["clear", b"b" * 800]
    assert rig.reports == [Played("a", 100)]
    await rig.give(Mark(4))
    assert rig.reports[1:] == [Played("b", 100)]


async def test_clearing_a_reply_that_has_not_reached_the_line_leaves_the_line_alone(rig):
    assert len(await rig.give(audio("a", 1500), audio("b", 100))) == 10
    assert await rig.give(OutputCleared("b")) == []
    assert await rig.give(Mark(10)) == [b"a" * 800] * 5
