"""What a transport needs of a WebSocket."""

import asyncio
from dataclasses import dataclass
from typing import Protocol, Self

from antiphon_server.session.events import SessionEnded

CLOSE_NORMAL = 1000
CLOSE_GOING_AWAY = 1001
CLOSE_POLICY = 1008
CLOSE_SERVER_ERROR = 1011
CLOSE_RESTARTING = 1012
CLOSE_TRY_LATER = 1013
CLOSE_REPLACED = 4000
HANG_UP_CODES = (CLOSE_NORMAL, CLOSE_GOING_AWAY)
_CLOSE_CODES = {
    "shutdown": CLOSE_RESTARTING,
    "failure": CLOSE_SERVER_ERROR,
    "revoked": CLOSE_POLICY,
}

MORE_WAITING = "antiphon.more_waiting"
"""The key in an ASGI message by which a host says that the next one has arrived too."""
CLOSED = "antiphon.closed"
"""The key in an ASGI scope's state under which a host gives `Link.closed`."""


class LinkClosed(Exception):
    def __init__(self, *, on_purpose: bool) -> None:
        super().__init__()
        self.on_purpose = on_purpose
        """The client hung up, as against losing its connection."""


class Link(Protocol):
    """A connection that carries messages both ways. Both calls raise `LinkClosed`."""

    @property
    def has_waiting(self) -> bool:
        """The next `receive` will not have to wait."""

    @property
    def closed(self) -> asyncio.Future[bool]:
        """Whether the client hung up on purpose. It is known ahead of any messages that wait."""

    async def receive(self) -> str | bytes: ...
    async def send(self, text: str, /) -> None: ...


@dataclass(frozen=True, slots=True)
class CloseFrame:
    """How to close a connection that its session is done with."""

    code: int = CLOSE_NORMAL
    reason: str = ""

    @classmethod
    def after(cls, ending: SessionEnded) -> Self:
        return cls(_CLOSE_CODES.get(ending.cause, CLOSE_NORMAL), ending.reason)
