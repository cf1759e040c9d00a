"""Lets a caller's voice have the cores before the language model, where they are few."""

import contextlib
import threading
import time
from collections.abc import Iterator


class CpuPriorityGate:
    """Lets work that a caller is waiting for have the cores of work that can wait."""

    def __init__(self) -> None:
        self._urgent_calls = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._changed:
            self._urgent_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._urgent_calls -= 1
                self._changed.notify_all()

    def give(self, at_most_s: float) -> float:
        """Block while the gate is taken, and return how long that was."""
        with self._changed:
            if not self._urgent_calls:
                return 0
            began_s = time.monotonic()
            self._changed.wait_for(lambda: not self._urgent_calls, at_most_s)
            return time.monotonic() - began_s


SPEAKING = CpuPriorityGate()
"""The local voice takes it for live replies. A process has one set of cores, so it has one gate."""
