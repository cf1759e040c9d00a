"""The one framing between a model's process and its users, in both directions."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import TypeAlias, TypedDict

HEARTBEAT_S = 1.0

_HEADER = struct.Struct("<BII")

HostMessage: TypeAlias = tuple[int, int, bytes]
"""Its kind, its stream and its payload."""


class HostKind(IntEnum):
    """The kinds that every model has. It numbers its own from `FIRST_OF_MODEL`."""

    CONFIGURE = 0
    """From the server, once: the model's options, as JSON."""
    FAULT = 1
    """To the server: why the model cannot start."""
    READY = 2
    """To each link: what the model says of itself, as JSON."""
    STATUS = 3
    """To each link, at least once a heartbeat: a `Status`."""
    CLOSE = 4
    """Ends a stream, which its first message began."""
    FIRST_OF_MODEL = 16


class Status(TypedDict):
    strained: bool
    """Work finishes so late that there is no room for another stream."""
    counts: dict[str, int]
    """What the model has counted since the last status. Only the server is told."""


def encode(kind: int, stream_id: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, stream_id, len(payload)) + payload


def take_messages(received: bytearray) -> Iterator[HostMessage]:
    """Remove and yield each whole message, leaving a partial one for the next read."""
    while len(received) >= _HEADER.size:
        kind, stream_id, size = _HEADER.unpack_from(received)
        end = _HEADER.size + size
        if end > len(received):
            return
        payload = bytes(received[_HEADER.size : end])
        del received[:end]
        yield kind, stream_id, payload
