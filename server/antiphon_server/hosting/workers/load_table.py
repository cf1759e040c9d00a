"""Figures that all of a server's processes can read at any moment, without asking each other."""

import math
import os
import struct
import time
from typing import NamedTuple

from antiphon_server.hosting.workers.control import HEARTBEAT_S
from antiphon_server.runtime.admission.load_board import LocalLoadBoard

_ROW = struct.Struct("qdi?3x")
_COUNT = struct.Struct("i")


class Load(NamedTuple):
    """How a worker is doing, by which the front chooses one for a caller."""

    weight_closed: int = 0
    """That of all the sockets that it has been handed and has closed."""
    posted_at_s: float = 0.0
    call_weight: int = 0
    short_of_cpu: bool = False

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self.posted_at_s > 2.5 * HEARTBEAT_S


class LoadTable:
    """The counts and heartbeats that a server's processes share.

    A file in memory. Workers have the first indexes, and the front has the last.

    It holds a `Load` for each process, and then, for each of admission's counters, each process's
    part of it. A living process alone writes its own.
    """

    def __init__(self, fd: int, workers: int) -> None:
        self.fd = fd
        self.workers = workers
        self._rows_bytes = (workers + 1) * _ROW.size
        self._counter_bytes = (workers + 1) * _COUNT.size

    @classmethod
    def create(cls, workers: int) -> "LoadTable":
        fd = os.memfd_create("antiphon-loads")
        os.ftruncate(fd, (workers + 1) * _ROW.size)
        return cls(fd, workers)

    def post(self, index: int, load: Load) -> None:
        os.pwrite(self.fd, _ROW.pack(*load), index * _ROW.size)

    def read(self) -> list[Load]:
        return [Load(*row) for row in _ROW.iter_unpack(os.pread(self.fd, self._rows_bytes, 0))]

    def post_count(self, index: int, counter: int, count: int) -> None:
        os.pwrite(self.fd, _COUNT.pack(count), self._offset_of(counter) + index * _COUNT.size)

    def total(self, counter: int) -> int:
        # The read stops short where the last processes have never posted.
        parts = os.pread(self.fd, self._counter_bytes, self._offset_of(counter))
        return sum(count for (count,) in _COUNT.iter_unpack(parts))

    def clear(self, index: int) -> None:
        """Forget a process that has died."""
        self.post(index, Load())
        counters = math.ceil((os.fstat(self.fd).st_size - self._rows_bytes) / self._counter_bytes)
        for counter in range(counters):
            self.post_count(index, counter, 0)

    def _offset_of(self, counter: int) -> int:
        return self._rows_bytes + counter * self._counter_bytes


class SharedLoadBoard:
    """The `LoadBoard` of one process of a server with workers."""

    def __init__(self, table: LoadTable, index: int) -> None:
        self._table = table
        self._index = index
        self._own = LocalLoadBoard()

    def add(self, counter: int, change: int) -> None:
        self._own.add(counter, change)
        self._table.post_count(self._index, counter, self._own.count(counter))

    def count(self, counter: int) -> int:
        return self._table.total(counter)
