"""Figures that all of a server's processes can read at any moment, without asking each other."""

import os
import struct
import time
from typing import NamedTuple

from antiphon_server.hosting.workers.control import HEARTBEAT_S

_ROW = struct.Struct("qqd?")


class Load(NamedTuple):
    sessions: int = 0
    sockets_closed: int = 0
    posted_at_s: float = 0.0
    short_of_cpu: bool = False

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self.posted_at_s > 2.5 * HEARTBEAT_S


class LoadTable:
    """A row for each worker and then one for the front. A living process alone writes its row."""

    def __init__(self, fd: int, workers: int) -> None:
        self.fd = fd
        self._size_bytes = (workers + 1) * _ROW.size

    @classmethod
    def create(cls, workers: int) -> "LoadTable":
        fd = os.memfd_create("antiphon-loads")
        os.ftruncate(fd, (workers + 1) * _ROW.size)
        return cls(fd, workers)

    def post(self, index: int, load: Load) -> None:
        os.pwrite(self.fd, _ROW.pack(*load), index * _ROW.size)

    def read(self) -> list[Load]:
        return [Load(*row) for row in _ROW.iter_unpack(os.pread(self.fd, self._size_bytes, 0))]
