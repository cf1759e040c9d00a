"""The little that a relay must read of a WebSocket's bytes."""

from typing import Any

import orjson
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.protocol import OPEN, Protocol, Side

# Far more than a resume or a refusal takes.
_MAX_OPENING_BYTES = 1 << 18


class FirstMessageParser:
    """The first bytes that reach one side of a WebSocket, and the first event in them."""

    def __init__(self, side: Side) -> None:
        self.received: bytearray | None = bytearray()
        """Every byte so far, or None once there have been too many to keep."""
        self._parser: Protocol | None = Protocol(side, state=OPEN, max_size=_MAX_OPENING_BYTES)
        self._message = b""

    def feed(self, data: bytes) -> dict[str, Any]:
        """The first event if these bytes complete it, and otherwise an empty one."""
        if self.received is None or len(self.received) > _MAX_OPENING_BYTES:
            self.received, self._parser, self._message = None, None, b""
            return {}
        self.received += data
        if self._parser is None:
            return {}
        self._parser.receive_data(data)
        for frame in self._parser.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._message += frame.data
                if frame.fin:
                    self._parser = None
                    return _parse_event(self._message)
        return {}


def _parse_event(message: bytes) -> dict[str, Any]:
    try:
        event = orjson.loads(message)
    except orjson.JSONDecodeError:
        return {}
    return event if isinstance(event, dict) else {}


def is_try_again_later(from_server: FirstMessageParser) -> bool:
    """Whether the very first thing that a server did was to close with 1013."""
    first = bytes((from_server.received or b"")[:4])
    is_close = len(first) == 4 and first[0] & 0x0F == Opcode.CLOSE
    return is_close and int.from_bytes(first[2:]) == CloseCode.TRY_AGAIN_LATER


def take_whole_frames(from_server: bytearray) -> tuple[bytes, bool]:
    """Remove the complete frames at the start, and say whether one of them is a close frame.

    RFC 6455, section 5.2. A server's frames have no mask.
    """
    end, has_close = 0, False
    while end + 2 <= len(from_server):
        header_bytes, payload_bytes = 2, from_server[end + 1]
        if payload_bytes >= 126:
            header_bytes = 4 if payload_bytes == 126 else 10
            payload_bytes = int.from_bytes(from_server[end + 2 : end + header_bytes])
        if end + header_bytes + payload_bytes > len(from_server):
            break
        has_close |= from_server[end] & 0x0F == Opcode.CLOSE
        end += header_bytes + payload_bytes
    frames = bytes(from_server[:end])
    del from_server[:end]
    return frames, has_close
