"""What a telephone line says and can be told, whichever carrier's socket it is on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from antiphon_server.session.agent import TARGET_URI
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import AudioFormat

TARGET_RINGS_S = 30
"""How long a transfer rings. The dialplan has the same figure."""
_KEYS = frozenset("0123456789*#ABCD")


class SipStatus(IntEnum):
    NOT_FOUND = 404
    TEMPORARILY_UNAVAILABLE = 480
    BUSY_HERE = 486
    SERVICE_UNAVAILABLE = 503
    DECLINE = 603


class LineFailed(Refused):
    """The carrier has reported that it cannot carry the call."""


class MediaLink(Protocol):
    """A WebSocket. Both calls raise `LinkClosed`."""

    async def receive(self) -> str | bytes: ...
    async def send(self, data: str | bytes, /) -> None: ...


@dataclass(frozen=True, slots=True)
class Invitation:
    """What is known of a call before it is answered."""

    call_id: str | None
    """The id that the carrier was given. With none, it cannot ask for the call's outcome."""
    format: AudioFormat
    max_gap_s: float
    """After this long with no audio, the caller is taken to be silent and not delayed."""
    agent: str | None
    caller: str
    called: str
    variables: Mapping[str, str]
    sip_headers: tuple[tuple[str, str], ...]


class Mark(NamedTuple):
    """The line has played all that was sent before this mark."""

    number: int


class Key(NamedTuple):
    digit: str


Received: TypeAlias = bytes | Mark | Key | None
"""Bytes are the caller's audio, and None is a message of no use here."""


class Line(Protocol):
    """One carrier's wire format. Closing its socket hangs up.

    Each call raises `LinkClosed`, and those that read raise `Refused` for a faulty message.
    """

    frame_ms: int
    """Audio is sent in multiples of this."""

    async def read_invitation(self) -> Invitation: ...
    async def receive(self) -> Received: ...
    async def answer(self) -> None: ...
    async def play(self, audio: bytes, mark: Mark) -> None: ...
    async def clear(self) -> None:
        """Drop the audio that has not been played."""


@dataclass(frozen=True, slots=True)
class HungUp:
    name: ClassVar = "hung_up"


@dataclass(frozen=True, slots=True)
class Rejected:
    name: ClassVar = "rejected"
    sip_status: int


@dataclass(frozen=True, slots=True)
class Transferred:
    name: ClassVar = "transferred"
    uri: str

    def __post_init__(self) -> None:
        if not TARGET_URI.fullmatch(self.uri):
            message = "Invalid 'target_uri': expected one like tel:+15555550100 or sip:desk@pbx."
            raise Refused("invalid_value", message, "target_uri")


Outcome: TypeAlias = HungUp | Rejected | Transferred
"""What the carrier does with the caller once the socket has closed, which no socket can say."""


def key_named(digit: object) -> Key | None:
    """None for what is no key, such as a hook flash."""
    return Key(digit) if isinstance(digit, str) and digit in _KEYS else None


def mark_named(name: object) -> Mark | None:
    is_ours = isinstance(name, str) and re.fullmatch(r"[0-9]{1,12}", name)
    return Mark(int(str(name))) if is_ours else None
