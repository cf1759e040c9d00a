"""Plays replies in real time, for a transport that owns playback and so knows what was heard."""

import asyncio
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from antiphon_engine.audio.pcm import Pcm

FRAME_MS = 20
# Less than the time that a transport has after its session ends, so that draining cuts no reply.
_MAX_AHEAD_S = 3
# After a longer stall the clock starts afresh. A burst would queue where no barge-in can reach it.
_MAX_BURST_S = 0.1


class Frame(NamedTuple):
    samples: Pcm
    reply_id: str | None
    """None for silence."""


@dataclass(slots=True)
class _Reply:
    unplayed: bytearray = field(default_factory=bytearray)
    played_samples: int = 0


class RealtimePlayer:
    """Replies play one after another. Call `forget` once one has ended and `holds` is false."""

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz = rate_hz
        self._frame_bytes = 2 * rate_hz * FRAME_MS // 1000
        self._replies: dict[str, _Reply] = {}
        self._queue: deque[str] = deque()
        self._now_s = asyncio.get_running_loop().time
        self._due_s = self._now_s()
        self._shrank = asyncio.Event()

    def add(self, reply_id: str, samples: Pcm) -> None:
        self._replies.setdefault(reply_id, _Reply()).unplayed += samples.tobytes()
        if len(samples) and reply_id not in self._queue:
            self._queue.append(reply_id)

    def holds(self, reply_id: str) -> bool:
        return reply_id in self._queue

    def played_ms(self, reply_id: str) -> int:
        return self._replies.get(reply_id, _Reply()).played_samples * 1000 // self._rate_hz

    async def next_frame(self) -> Frame:
        """Waits until the next frame is due. One that is short of audio is padded with silence."""
        if self._now_s() - self._due_s > _MAX_BURST_S:
            self._due_s = self._now_s()
        if (wait_s := self._due_s - self._now_s()) > 0:
            await asyncio.sleep(wait_s)
        self._due_s += FRAME_MS / 1000
        reply_id, data = None, bytearray()
        if self._queue:
            reply_id = self._queue[0]
            reply = self._replies[reply_id]
            data = reply.unplayed[: self._frame_bytes]
            del reply.unplayed[: self._frame_bytes]
            reply.played_samples += len(data) // 2
            if not reply.unplayed:
                self._queue.popleft()
            self._shrank.set()
        return Frame(np.frombuffer(data.ljust(self._frame_bytes, b"\0"), np.int16), reply_id)

    def forget(self, reply_id: str) -> int:
        """Drop what is left of a reply, and return how much of it was played, in ms."""
        if reply_id in self._queue:
            self._queue.remove(reply_id)
        self._shrank.set()
        played_ms = self.played_ms(reply_id)
        self._replies.pop(reply_id, None)
        return played_ms

    def clear(self, keep: Container[str] = ()) -> dict[str, int]:
        """`forget` every reply but those to keep."""
        dropped = [reply_id for reply_id in self._replies if reply_id not in keep]
        return {reply_id: self.forget(reply_id) for reply_id in dropped}

    async def wait_for_room(self) -> None:
        limit_bytes = 2 * self._rate_hz * _MAX_AHEAD_S
        while sum(len(reply.unplayed) for reply in self._replies.values()) > limit_bytes:
            self._shrank.clear()
            await self._shrank.wait()
