"""The stream that carries one turn to the engine."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm

# Ten seconds of audio.
HIGH_WATER_BYTES = 10 * 2 * LISTEN_RATE_HZ


@dataclass(frozen=True, slots=True)
class Pause:
    """The speaker has gone quiet. Either the turn ends with no more audio, or speech resumes.

    An engine that `gives_drafts` answers with one, unless more audio or the turn's end comes first.
    """

    silent_samples: int = 0
    """How much of the audio just before it is already silence."""


@dataclass(frozen=True, slots=True)
class PauseHint:
    """The first moment of a silence, so a `Pause` is likely to follow. It asks for no answer."""


@dataclass(frozen=True, slots=True)
class VideoFrames:
    """Bare base64 JPEG or PNG images that belong with the audio that follows them."""

    images: tuple[str, ...]


TurnInput: TypeAlias = Pcm | Pause | PauseHint | VideoFrames


class TurnAudio:
    """One turn's input, in order, for a single consumer. Each chunk is handed over once.

    The producer awaits `drain` between puts, which bounds the stream.
    """

    def __init__(self) -> None:
        self._items: deque[TurnInput] = deque()
        self._ended = False
        self._readable = asyncio.Event()
        self._has_room = asyncio.Event()
        self._queued_bytes = 0
        self.queued_samples = 0

    @property
    def full(self) -> bool:
        return self._queued_bytes > HIGH_WATER_BYTES

    def put(self, item: TurnInput) -> None:
        if self._ended:
            return
        self._items.append(item)
        self._count(item, 1)
        self._readable.set()

    def end(self) -> None:
        """Commit the turn: the consumer gets what is queued, and then the stream stops."""
        self._ended = True
        self._readable.set()

    def abandon(self) -> None:
        """Drop what is queued without ending the stream, which would read as a commit."""
        self._items.clear()
        self._queued_bytes = self.queued_samples = 0
        self._has_room.set()

    def discard(self) -> None:
        """Drop what is queued and whatever is put later, because the consumer is done."""
        self.abandon()
        self.end()

    async def drain(self) -> None:
        while self.full:
            self._has_room.clear()
            await self._has_room.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TurnInput:
        while not self._items:
            if self._ended:
                raise StopAsyncIteration
            self._readable.clear()
            await self._readable.wait()
        item = self._items.popleft()
        self._count(item, -1)
        self._has_room.set()
        return item

    def _count(self, item: TurnInput, sign: int) -> None:
        if isinstance(item, np.ndarray):
            self.queued_samples += sign * len(item)
            self._queued_bytes += sign * item.nbytes
        elif isinstance(item, VideoFrames):
            self._queued_bytes += sign * sum(map(len, item.images))
