"""What the gateway and a replica add to the ASGI messages that pass between them.

Each side counts what it has sent, and waits when the other has not yet taken a window's worth. That
carries back-pressure from end to end, and tells the gateway what to send again to another replica.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from starlette.types import Message

from antiphon_server.session.limits import MIB

TAKEN = "antiphon.taken"
"""Either way: the sender has dealt with `size` more of what it was sent."""
ELSEWHERE = "antiphon.elsewhere"
"""From `replica`: the caller belongs on the replica `holder`, or if that is None, on any other."""
LEAVE = "antiphon.leave"
"""In the scope: a `Leave`."""
ROUTE_HEADER = b"x-session-id"
"""The header that Ray shows to a router: `to:REPLICA`, or `not:REPLICA,...`."""

DROPPED: Message = {"type": "websocket.disconnect", "code": 1006}
WINDOW_BYTES = MIB
_REPORT_BYTES = WINDOW_BYTES // 4
# What a message costs to hold, beyond its payload.
_ENVELOPE_BYTES = 256


class Leave(NamedTuple):
    """When a replica may pass the caller on. Otherwise it answers as a lone server would."""

    if_full: bool
    to_holder: bool


def size_of(message: Message) -> int:
    return _ENVELOPE_BYTES + len(message.get("text") or message.get("bytes") or "")


class Window:
    """One side's account of both directions."""

    def __init__(self) -> None:
        self._in_flight_bytes = 0
        self._unreported_bytes = 0
        self._changed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self._in_flight_bytes < WINDOW_BYTES

    @property
    def report_is_due(self) -> bool:
        return self._unreported_bytes >= _REPORT_BYTES

    def sent(self, message: Message) -> None:
        self._in_flight_bytes += size_of(message)

    def on_report(self, report: Message) -> None:
        self._in_flight_bytes -= report["size"]
        self.notify()

    def took(self, message: Message) -> None:
        self._unreported_bytes += size_of(message)
        if self.report_is_due:
            self.notify()

    def forget_taken(self) -> None:
        """The other side is a new one, and is owed no report."""
        self._unreported_bytes = 0

    def report(self) -> Message:
        size, self._unreported_bytes = self._unreported_bytes, 0
        return {"type": TAKEN, "size": size}

    def notify(self) -> None:
        self._changed.set()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Whoever changes what a condition reads must `notify`."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()
