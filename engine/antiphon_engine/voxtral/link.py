"""What the server and the host process say to each other, over one pipe in each direction.

Commands are binary, because they carry the audio. Reports are lines of JSON, one for each model
step however many streams it served. A worker says the same things to the server, over a socket.
"""

import asyncio
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypedDict

HEARTBEAT_S = 1.0
MAX_REPORT_BYTES = 1 << 24

_HEADER = struct.Struct("<BQI")


@dataclass(frozen=True, slots=True)
class VoxtralOptions:
    model: str
    max_model_len: int
    max_sessions: int | None
    vllm_args: Mapping[str, Any]


class Capacity(TypedDict):
    max_streams: int
    kv_streams: int
    """How many requests the KV cache holds if all of them reach `max_model_len` at once."""
    slots: int
    """How many requests may be open. A session has two while one turn flushes into the next."""


class Report(TypedDict, total=False):
    """An empty report is a heartbeat."""

    fault: str
    ready: Capacity
    progress: list[tuple[int, int, str]]
    """Stream, steps done in all, new text."""
    drafts: list[tuple[int, int, str]]
    """Stream, samples before the pause, whole text."""
    preempted: int
    """How many requests have just lost their KV, which vLLM will compute again."""
    strained: bool
    """Steps have become so slow that another stream would make every turn late."""
    opened: list[int]
    """To a worker: its streams that now have a slot."""


class Command(IntEnum):
    CONFIGURE = 0
    AUDIO = 1
    PAUSE = 2
    END = 3
    CLOSE = 4
    OPEN = 5
    """From a worker: asks for a slot."""


def encode_command(command: Command, stream_id: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(command, stream_id, len(payload)) + payload


class CommandWriter:
    """Commands from one pass of the event loop leave in one write."""

    def __init__(self) -> None:
        self.transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []

    def send(self, command: Command, stream_id: int, payload: bytes = b"") -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(encode_command(command, stream_id, payload))

    def _flush(self) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.write(b"".join(self._unsent))
        self._unsent.clear()


def take_commands(received: bytearray) -> Iterator[tuple[int, int, bytearray]]:
    """Remove and yield each whole command, leaving a partial one for the next read."""
    while len(received) >= _HEADER.size:
        command, stream_id, size = _HEADER.unpack_from(received)
        end = _HEADER.size + size
        if end > len(received):
            return
        payload = received[_HEADER.size : end]
        del received[:end]
        yield command, stream_id, payload
