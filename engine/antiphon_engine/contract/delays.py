"""Tells a lasting delay from a single pause."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

# Load comes in waves, and a caller admitted in a lull is still there for the next.
STRAIN_MEMORY_S = 10.0
_SECOND_LOOK_S = 1.0

_Message = TypeVar("_Message")


class SmoothedDelay:
    def __init__(self, limit_s: float, smoothing: float) -> None:
        self._limit_s = limit_s
        self._smoothing = smoothing
        self._delay_s = 0.0

    def is_over_limit_after(self, delay_s: float) -> bool:
        # The cap keeps one long pause, such as a garbage collection, from counting as a crowd.
        self._delay_s += self._smoothing * (min(delay_s, 2.5 * self._limit_s) - self._delay_s)
        return self._delay_s > self._limit_s


async def receive_with_timeout(
    timeout_s: float, receive: Callable[[], Awaitable[_Message]]
) -> _Message:
    """The next message from another process. Raises `TimeoutError`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await receive()
    # It may be this process that was paused.
    async with asyncio.timeout(_SECOND_LOOK_S):
        return await receive()
