"""The model takes its input one second at a time. This cuts a turn into such units."""

import asyncio
from collections import deque
from dataclasses import dataclass

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join

UNIT_SAMPLES = LISTEN_RATE_HZ
MAX_WAITING_UNITS = 10


@dataclass(frozen=True, slots=True)
class Unit:
    samples: Pcm
    images: tuple[str, ...] = ()


SILENCE = Unit(np.zeros(UNIT_SAMPLES, np.int16))


class TurnUnits:
    """One turn's units. What is left over at its end is padded once and goes with the turn."""

    def __init__(self) -> None:
        self.waiting: deque[Unit] = deque()
        self.begun = self.ended = self.cleared = False
        self.awaits_input = False
        self.wants_answer = True
        self._rest = NO_SAMPLES
        self._images: tuple[str, ...] = ()
        self._taken = asyncio.Event()

    @property
    def upcoming(self) -> Pcm:
        """As much of the next unit as has arrived."""
        return self.waiting[0].samples if self.waiting else self._rest

    def push(self, samples: Pcm) -> None:
        if self.ended:
            return
        self._rest = join([self._rest, samples])
        while len(self._rest) >= UNIT_SAMPLES:
            self.waiting.append(Unit(self._rest[:UNIT_SAMPLES], self._images))
            self._rest, self._images = self._rest[UNIT_SAMPLES:], ()

    def show(self, images: tuple[str, ...]) -> None:
        """Attach images to the unit that holds the next sample, in place of earlier ones."""
        self._images = images

    def commit(self) -> None:
        if len(self._rest) or self._images:
            self.push(SILENCE.samples[len(self._rest) :])
        self.ended = True

    def clear(self) -> None:
        self.waiting.clear()
        self._rest = NO_SAMPLES
        self.ended = self.cleared = True
        self._taken.set()

    def take(self) -> Unit:
        self.begun = True
        self._taken.set()
        return self.waiting.popleft()

    async def drain(self, down_to: int = MAX_WAITING_UNITS) -> None:
        while len(self.waiting) > down_to:
            self._taken.clear()
            await self._taken.wait()
