"""Threads for model calls, which block."""

import asyncio
import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import onnxruntime

from antiphon_engine.contract.errors import BackendError, StartupError
from antiphon_engine.contract.priority import LIVE, Priority

T = TypeVar("T")


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_per_call() -> int:
    """How many threads one call to a model may use.

    Until a reply's first audio the models work in turn, so each may have two cores. Beyond that
    there is room for two calls at once, as a team of threads that lacks a core is slow.
    """
    cores = usable_cores()
    return min(cores, 4, max(2, cores // 2))


class Abandoned(Exception):
    """Raised by work that sees that no one waits for it."""


class CancelToken(threading.Event):
    """An event that tells work on a thread to stop.

    Setting it also stops any run of onnxruntime that was given `run_options`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.run_options = onnxruntime.RunOptions()
        # A run that is stopped on purpose would be logged as an error.
        self.run_options.log_severity_level = 4

    def set(self) -> None:
        super().set()
        self.run_options.terminate = True


class _Call(NamedTuple):
    priority: Priority
    arrival: int
    work: Callable[[], Any]
    result: Future[Any]


class ModelThreads:
    """A pool that runs the most urgent call first. Each caller waits, which bounds its queue."""

    def __init__(self, name: str, count: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(count, thread_name_prefix=name)
        self._waiting: queue.PriorityQueue[_Call] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._tokens: dict[Future[Any], CancelToken] = {}

    async def run(self, work: Callable[[CancelToken], T], priority: Priority = LIVE) -> T:
        """Do `work` on a thread of the pool.

        Cancelling returns at once, and sets the token so that `work` can stop early.
        """
        result: Future[T] = Future()
        token = self._tokens[result] = CancelToken()
        # Work that is already due takes its turn in order of arrival.
        due = priority.after(0, time.monotonic())
        try:
            self._waiting.put(_Call(due, next(self._arrivals), partial(work, token), result))
            asyncio.get_running_loop().run_in_executor(self._pool, self._run_most_urgent)
            return await asyncio.wrap_future(result)
        except (BackendError, StartupError):
            raise
        except Exception as error:
            # A library's message may quote the text that it was given.
            message = f"The local {self._name} failed ({type(error).__name__})."
            raise BackendError("model_error", message) from error
        finally:
            self._tokens.pop(result).set()

    async def aclose(self) -> None:
        """Stop the threads.

        Waits for running calls: a native thread that outlives Python aborts the process.
        """
        for result, token in self._tokens.items():
            result.cancel()
            token.set()
        await asyncio.to_thread(self._pool.shutdown, cancel_futures=True)

    def _run_most_urgent(self) -> None:
        call = self._waiting.get_nowait()
        _run_into(call.result, call.work)


def _run_into(result: Future[T], work: Callable[[], T]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)


async def detached(work: Callable[[], T]) -> T:
    """Run a download on a thread that the process does not wait for when it is told to stop."""
    result: Future[T] = Future()
    threading.Thread(target=_run_into, args=(result, work), daemon=True).start()
    return await asyncio.wrap_future(result)


def background_threads(niceness: int) -> ThreadPoolExecutor:
    """Threads that give way to other work, as on Linux do any threads that they start.

    Give them only native calls: one that lost the CPU while holding the GIL would stall the event
    loop.
    """

    def lower() -> None:
        if sys.platform == "linux":
            os.nice(niceness)

    return ThreadPoolExecutor(usable_cores(), "background", lower)
