"""Plays a session's replies in real time, for a transport that carries audio as a stream.

The transport submits `AttachPlayer`, gives the player every event, and sends each frame. It
reports a frame's `Played` when the caller has it: at once, or when the far end returns a mark
that was sent behind the frame. The session does the rest: it cuts the history, and says which
words have been played and when a reply has started, finished or been cleared.
"""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.session import events
from antiphon_server.session.commands import Played

PACKET_MS = 20
# The voice works no further ahead than this, so a barge-in wastes little of its work.
_MAX_AHEAD_S = 3
# After a longer stall, pacing starts afresh. A burst would queue where no barge-in can reach it.
_MAX_BURST_S = 0.1


class Frame(NamedTuple):
    samples: Pcm
    played: Played | None
    """Where this frame ends in its reply. None for silence."""


@dataclass(slots=True)
class _Reply:
    unsent: bytearray = field(default_factory=bytearray)
    sent_samples: int = 0


class RealtimePlayer:
    """Replies play one after another. The session's output format must be PCM at `rate_hz`."""

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz = rate_hz
        self._frame_bytes = 2 * rate_hz * PACKET_MS // 1000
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
        """Waits until the next frame is due. One that is short of audio is padded with silence."""
        if self._now_s() - self._due_s > _MAX_BURST_S:
            self._due_s = self._now_s()
        if (wait_s := self._due_s - self._now_s()) > 0:
            await asyncio.sleep(wait_s)
        self._due_s += PACKET_MS / 1000
        played, data = None, bytearray()
        if self._queue:
            reply_id, reply = next(iter(self._queue.items()))
            data = reply.unsent[: self._frame_bytes]
            del reply.unsent[: self._frame_bytes]
            reply.sent_samples += len(data) // 2
            played = Played(reply_id, reply.sent_samples * 1000 // self._rate_hz)
            if not reply.unsent:
                del self._queue[reply_id]
            self._shrank.set()
        return Frame(np.frombuffer(data.ljust(self._frame_bytes, b"\0"), np.int16), played)

    async def wait_for_room(self) -> None:
        limit_bytes = 2 * self._rate_hz * _MAX_AHEAD_S
        while sum(len(reply.unsent) for reply in self._queue.values()) > limit_bytes:
            self._shrank.clear()
            await self._shrank.wait()
