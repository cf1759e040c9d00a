"""Shares a voice among the keys that have background work for it."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeAlias

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.priority import Priority

_CLAUSES_PER_KEY = 4
_LATER_PER_CLAUSE_S = 1.0

_Speak: TypeAlias = Callable[[Priority], AsyncGenerator[Pcm]]


class VoiceShares:
    """Holds a key's further clauses back while the voice already has a few of them.

    A speech server may serve in order of arrival, and may finish what its client has abandoned.
    What waits here instead is in nobody else's way, and costs nothing to abandon.
    """

    def __init__(self) -> None:
        self._slots = defaultdict[int, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_CLAUSES_PER_KEY)
        )
        self._clauses: Counter[int] = Counter()

    def speak(self, speak: _Speak, priority: Priority) -> AsyncGenerator[Pcm]:
        """The audio of one clause. A live one goes straight to the voice."""
        return self._in_turn(speak, priority) if priority.is_background else speak(priority)

    async def _in_turn(self, speak: _Speak, priority: Priority) -> AsyncGenerator[Pcm]:
        """A slot is held only until the first audio, so a slow reader keeps none."""
        key = priority.key_number
        async with self._slots[key]:
            # In a voice with a queue of ours, this lets a key that has asked for less go first.
            later_s = self._clauses[key] * _LATER_PER_CLAUSE_S
            speech = speak(priority._replace(due_s=time.monotonic() + later_s))
            self._clauses[key] += 1
            try:
                samples = await anext(speech, None)
            finally:
                self._clauses[key] -= 1
        async with aclosing(speech):
            while samples is not None:
                yield samples
                samples = await anext(speech, None)
