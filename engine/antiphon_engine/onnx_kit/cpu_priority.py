"""Who gets the cores when they are few."""

import contextlib
import threading
import time
from collections.abc import Iterator


class CpuPriorityGate:
    """Lets work that a caller is waiting for have the cores of work that can wait."""

    def __init__(self) -> None:
        self._holders = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._changed:
            self._holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                self._changed.notify_all()

    def give(self, at_most_s: float) -> float:
        """Block while anyone has it, and return how long that was."""
        with self._changed:
            if not self._holders:
                return 0
            began_s = time.monotonic()
            self._changed.wait_for(lambda: not self._holders, at_most_s)
            return time.monotonic() - began_s


SPEAKING = CpuPriorityGate()
"""The local voice takes it. There is one, because a process has one set of cores."""
