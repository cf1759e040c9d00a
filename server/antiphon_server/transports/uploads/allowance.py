"""Bounds what all the uploads under way hold between them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from antiphon_server.runtime.service import Unavailable
from antiphon_server.session.limits import MIB

# Files and their decoded audio: room for two of the largest, or thousands of short ones.
MAX_HELD_BYTES = 1024 * MIB

Charge: TypeAlias = Callable[[int], None]
"""Counts more bytes against the allowance. Raises `Unavailable`."""


class Allowance:
    def __init__(self) -> None:
        self.held_bytes = 0

    @contextlib.contextmanager
    def share(self) -> Iterator[Charge]:
        own_bytes = 0

        def charge(size_bytes: int) -> None:
            nonlocal own_bytes
            if self.held_bytes + size_bytes > MAX_HELD_BYTES:
                limit_mib = MAX_HELD_BYTES / MIB
                message = f"The uploads under way hold at most {limit_mib:g} MiB. Try again."
                raise Unavailable("too_many_uploads", message)
            self.held_bytes += size_bytes
            own_bytes += size_bytes

        try:
            yield charge
        finally:
            self.held_bytes -= own_bytes
