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
_CLOSE_CODES = {
    "shutdown": CLOSE_RESTARTING,
    "failure": CLOSE_SERVER_ERROR,
    "revoked": CLOSE_POLICY,
}

MORE_WAITING = "antiphon.more_waiting"
"""The key in an ASGI message by which a host says that the next one has arrived too."""


class LinkClosed(Exception):
    def __init__(self, *, on_purpose: bool) -> None:
        super().__init__()
        self.on_purpose = on_purpose
        """The client hung up, as against losing its connection."""


class Link(Protocol):
    """Both calls raise `LinkClosed`."""

    @property
    def has_waiting(self) -> bool:
        """The next `receive` will not have to wait."""

    async def receive(self) -> str | bytes: ...
    async def send(self, text: str) -> None: ...


@dataclass(frozen=True, slots=True)
class CloseFrame:
    """How to close a connection that its session is done with."""

    code: int = CLOSE_NORMAL
    reason: str = ""

    @classmethod
    def after(cls, ending: SessionEnded) -> Self:
        return cls(_CLOSE_CODES.get(ending.cause, CLOSE_NORMAL), ending.reason)


async def was_hung_up(link: Link) -> bool:
    """For a link that has failed a send: skip its unread messages to learn how it closed."""
    try:
        async with asyncio.timeout(1):
            while True:
                await link.receive()
    except LinkClosed as closed:
        return closed.on_purpose
    except TimeoutError:
        return False
