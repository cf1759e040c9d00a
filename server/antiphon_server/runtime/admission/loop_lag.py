"""Notices when the event loop has no time left for another session."""

import asyncio

from antiphon_engine.contract.delays import STRAIN_MEMORY_S, SmoothedDelay

_TICK_S = 0.05
_SMOOTHING = 0.25
# An event passes through the loop several times on its way to a transcript.
_STRAINED_S = 0.02


class LoopLag:
    """Follows how late a timer fires, which is how long any event waits for its turn."""

    def __init__(self) -> None:
        self._lateness = SmoothedDelay(_STRAINED_S, _SMOOTHING)
        self._high_until_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_high(self) -> bool:
        return asyncio.get_running_loop().time() < self._high_until_s

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_TICK_S, self._tick, loop.time() + _TICK_S)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self, due_s: float) -> None:
        now_s = asyncio.get_running_loop().time()
        if self._lateness.is_over_limit_after(max(now_s - due_s, 0)):
            self._high_until_s = now_s + STRAIN_MEMORY_S
        self.start()
