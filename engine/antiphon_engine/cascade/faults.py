"""Deadlines, and how an exception becomes the failure of one turn or one reply."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from antiphon_engine.contract.engine import Failed
from antiphon_engine.contract.errors import BackendError

logger = logging.getLogger(__name__)

_CHECKS_PER_DEADLINE = 5


@dataclass(frozen=True, slots=True)
class Deadlines:
    stall_s: float = 30.0
    """How long a part may owe output and give none."""
    restart_s: float = 300.0
    """How long a turn waits for a dead recogniser. A cold start of vLLM takes minutes."""
    announce_s: float = 2.0
    """When a reply starts without the model's first output. Some clients give up after 10 s."""


def sole_error(error: BaseException) -> BaseException:
    """The exception that brought a task group down."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def failure(
    error: BaseException, *, turn_id: str | None = None, reply_id: str | None = None
) -> Failed:
    error = sole_error(error)
    if isinstance(error, BackendError):
        cause = f"{error.message} {error.detail}".rstrip()
        logger.warning("%s failed with %s: %s", turn_id or reply_id, error.code, cause)
        return Failed(error.code, error.message, turn_id, reply_id)
    logger.error("%s failed unexpectedly", turn_id or reply_id, exc_info=error)
    message = f"The engine failed unexpectedly ({type(error).__name__}). See the server's log."
    return Failed("engine_error", message, turn_id, reply_id)


@asynccontextmanager
async def deadline(
    seconds: float | None, code: str, message: str
) -> AsyncIterator[asyncio.Timeout]:
    """Like `asyncio.timeout`, but ends in a `BackendError`."""
    try:
        async with asyncio.timeout(seconds) as timeout:
            yield timeout
    except TimeoutError:
        if not timeout.expired():
            raise
        raise BackendError(code, message) from None


@asynccontextmanager
async def stall_deadline(
    seconds: float, is_stuck: Callable[[], bool], code: str, message: str
) -> AsyncIterator[None]:
    """Fails the block once `is_stuck` has held at every check for `seconds`.

    Sampling keeps timers off the path of each chunk.
    """
    async with deadline(None, code, message) as timeout:
        sampler = asyncio.create_task(_expire_when_stuck(timeout, seconds, is_stuck))
        try:
            yield
        finally:
            sampler.cancel()


async def _expire_when_stuck(
    scope: asyncio.Timeout, seconds: float, is_stuck: Callable[[], bool]
) -> None:
    strikes = 0
    while strikes <= _CHECKS_PER_DEADLINE:
        await asyncio.sleep(seconds / _CHECKS_PER_DEADLINE)
        strikes = strikes + 1 if is_stuck() else 0
    scope.reschedule(asyncio.get_running_loop().time())
