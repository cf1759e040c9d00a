"""Plays a session's replies in real time, for a transport that carries audio as a stream.

The transport submits `AttachPlayer`, and gives the player every event. It either sends each
`next_frame` and reports its `Played` at once, or `take`s audio for a far end that keeps the time,
and reports when that returns a mark. The session does the rest: it cuts the history, and says which
words have been played and when a reply has started, finished or been cleared.
"""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Encoding, Pcm
from antiphon_server.session import events
from antiphon_server.session.commands import Played

PACKET_MS = 20
LAST_SOUND_S = 0.3
"""A caller's own buffer holds the end of a reply for so long after it counts as played."""
# The voice works no further ahead than this, so a barge-in wastes little of its work.
_MAX_AHEAD_S = 3
# After a longer stall, pacing starts afresh. A burst would queue where no barge-in can reach it.
_MAX_BURST_S = 0.1


class Frame(NamedTuple):
    samples: Pcm
    played: Played | None
    """Where this frame ends in its reply. None for silence."""


class Chunk(NamedTuple):
    data: bytes
    """In the session's output format."""
    played: Played


@dataclass(slots=True)
class _Reply:
    unsent: bytearray = field(default_factory=bytearray)
    sent_samples: int = 0


class RealtimePlayer:
    """Replies play one after another. The arguments are those of the session's output format."""

    def __init__(self, rate_hz: int, encoding: Encoding = "audio/pcm") -> None:
        self._encoding = encoding
        self._rate_hz = rate_hz
        self._sample_bytes = pcm.bytes_per_sample(encoding)
        self._silent_byte = pcm.encode(np.zeros(1, np.int16), encoding)[:1]
        self._replies: dict[str, _Reply] = {}
        self._queue: dict[str, _Reply] = {}
        """The replies with audio to send, in their order."""
        self._now_s = asyncio.get_running_loop().time
        self._due_s = self._now_s()
        self._shrank = asyncio.Event()

    def add(self, reply_id: str, audio: bytes) -> None:
        reply = self._queue[reply_id] = self._replies.setdefault(reply_id, _Reply())
        reply.unsent += audio

    def on_event(self, event: events.SessionEvent) -> None:
        match event:
            case events.AudioDelta(output, audio):
                self.add(output.response_id, audio)
            case events.OutputCleared(reply_id) | events.PlaybackFinished(reply_id):
                self._replies.pop(reply_id, None)
                self._queue.pop(reply_id, None)
                self._shrank.set()

    async def next_frame(self) -> Frame:
        """The next frame to play.

        Waits until the next frame is due. One that is short of audio is padded with silence.
        """
        if self._now_s() - self._due_s > _MAX_BURST_S:
            self._due_s = self._now_s()
        if (wait_s := self._due_s - self._now_s()) > 0:
            await asyncio.sleep(wait_s)
        self._due_s += PACKET_MS / 1000
        data, played = self.take(PACKET_MS, PACKET_MS) or (b"", None)
        data = data.ljust(self._bytes_in(PACKET_MS), self._silent_byte)
        return Frame(pcm.decode(data, self._encoding), played)

    def take(self, max_ms: int, frame_ms: int, *, can_wait: bool = False) -> Chunk | None:
        """The next whole frames of one reply, at once. Less than a frame is padded with silence.

        With `can_wait` it is kept back instead, since the rest of its word may be on its way.
        """
        if not self._queue:
            return None
        reply_id, reply = next(iter(self._queue.items()))
        frame_bytes = self._bytes_in(frame_ms)
        size = min(len(reply.unsent), self._bytes_in(max_ms)) // frame_bytes * frame_bytes
        if not size and can_wait and len(self._queue) == 1:
            return None
        data = bytes(reply.unsent[: size or frame_bytes])
        del reply.unsent[: len(data)]
        reply.sent_samples += len(data) // self._sample_bytes
        if not reply.unsent:
            del self._queue[reply_id]
        self._shrank.set()
        played = Played(reply_id, reply.sent_samples * 1000 // self._rate_hz)
        return Chunk(data.ljust(frame_bytes, self._silent_byte), played)

    async def wait_for_room(self) -> None:
        limit_bytes = self._bytes_in(_MAX_AHEAD_S * 1000)
        while sum(len(reply.unsent) for reply in self._queue.values()) > limit_bytes:
            self._shrank.clear()
            await self._shrank.wait()

    def _bytes_in(self, duration_ms: int) -> int:
        return self._rate_hz * duration_ms // 1000 * self._sample_bytes
