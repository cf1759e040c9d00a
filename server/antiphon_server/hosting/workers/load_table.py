"""Figures that all of a server's processes can read at any moment, without asking each other."""

import math
import os
import struct
import time
from typing import NamedTuple

from antiphon_server.hosting.workers.control import HEARTBEAT_S

_ROW = struct.Struct("qqd?7x")
_COUNT = struct.Struct("i")


class Load(NamedTuple):
    sessions: int = 0
    sockets_closed: int = 0
    posted_at_s: float = 0.0
    short_of_cpu: bool = False

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self.posted_at_s > 2.5 * HEARTBEAT_S


class LoadTable:
    """A row for each worker and then one for the front. A living process alone writes its own.

    After the rows come, for each key in the order of their numbers, each process's sessions.
    """

    def __init__(self, fd: int, workers: int) -> None:
        self.fd = fd
        self._size_bytes = (workers + 1) * _ROW.size
        self._key_bytes = (workers + 1) * _COUNT.size

    @classmethod
    def create(cls, workers: int) -> "LoadTable":
        fd = os.memfd_create("antiphon-loads")
        os.ftruncate(fd, (workers + 1) * _ROW.size)
        return cls(fd, workers)

    def post(self, index: int, load: Load) -> None:
        os.pwrite(self.fd, _ROW.pack(*load), index * _ROW.size)

    def read(self) -> list[Load]:
        return [Load(*row) for row in _ROW.iter_unpack(os.pread(self.fd, self._size_bytes, 0))]

    def post_for_key(self, index: int, key_number: int, sessions: int) -> None:
        offset = self._size_bytes + key_number * self._key_bytes + index * _COUNT.size
        os.pwrite(self.fd, _COUNT.pack(sessions), offset)

    def read_for_key(self, key_number: int) -> list[int]:
        """Stops short where the last processes have never posted."""
        counts = os.pread(self.fd, self._key_bytes, self._size_bytes + key_number * self._key_bytes)
        return [sessions for (sessions,) in _COUNT.iter_unpack(counts)]

    def clear(self, index: int) -> None:
        """For a process that has died."""
        self.post(index, Load())
        keys = math.ceil((os.fstat(self.fd).st_size - self._size_bytes) / self._key_bytes)
        for key_number in range(keys):
            self.post_for_key(index, key_number, 0)
