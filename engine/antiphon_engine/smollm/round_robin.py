"""Shares the CPU among threads that cannot be stopped and started again."""

import threading
from collections import deque


class RoundRobin:
    """A semaphore that serves in order of arrival. Python's own lets a releasing thread back in."""

    def __init__(self, places: int) -> None:
        self._free_places = places
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        admitted = threading.Event()
        with self._lock:
            if self._free_places:
                self._free_places -= 1
                return
            self._waiting.append(admitted)
        admitted.wait()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().set()
            else:
                self._free_places += 1

    def give_way(self) -> None:
        """Hand this place to whoever has waited longest, and wait for another."""
        self.__exit__()
        self.__enter__()
