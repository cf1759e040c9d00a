"""Where admission keeps its counts."""

from collections import Counter
from typing import Protocol


class LoadBoard(Protocol):
    """Numbered counters of the whole server, which may have several processes."""

    def add(self, counter: int, change: int) -> None:
        """Every process sees the change once this returns."""

    def count(self, counter: int) -> int: ...


class LocalLoadBoard:
    """The board of a server with one process."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, counter: int, change: int) -> None:
        self._counts[counter] += change

    def count(self, counter: int) -> int:
        return self._counts[counter]
