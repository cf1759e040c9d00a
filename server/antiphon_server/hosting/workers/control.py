"""What the front process and a worker say to each other. A packet can carry an open socket."""

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass
from enum import IntEnum

from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.agents.folder import Agents
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import Keys
from antiphon_server.setup.sizing import PHONE_CALL_WEIGHT, WEBRTC_CALL_WEIGHT

HEARTBEAT_S = 1.0
# Holds a handshake with the longest client secret, or all keys, and fits Linux's socket buffer.
_MAX_PAYLOAD_BYTES = 1 << 17


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    """What a worker needs in order to start.

    A worker reads this from its stdin, which keeps the keys off its command line.
    """

    config: Config
    replica: str | None
    index: int
    hosts: ModelHosts
    keys: Keys
    agents: Agents


@dataclass(frozen=True, slots=True)
class Handover:
    """What comes with a socket that the front gives to a worker."""

    handshake: bytes = b""
    """What has been read from a caller's WebSocket."""
    reached_at: tuple[str, int] | None = None
    """Set if the socket brings an HTTP request by way of the front: where its caller connected."""
    worker: int | None = None
    """The only one that can serve it."""
    is_webrtc_offer: bool = False

    @property
    def begins_phone_call(self) -> bool:
        return bool(self.reached_at) and self.worker is None and not self.is_webrtc_offer

    @property
    def weight(self) -> int:
        """A request counts as the call that it begins, so that a burst of them is spread too."""
        if self.is_webrtc_offer:
            return WEBRTC_CALL_WEIGHT
        return PHONE_CALL_WEIGHT if self.begins_phone_call else 1


class PacketKind(IntEnum):
    CALLER = 1
    """On a worker's queue of callers: a socket, and its `Handover`."""
    DRAIN = 2
    METRICS = 3
    ANSWER = 4
    """To `DRAIN` or `METRICS`, on the socket that came with it."""
    HEARTBEAT = 5
    """From a worker that is ready."""
    FAULT = 6
    """From a worker: why it cannot start."""
    KEYS = 7
    """To a worker: all keys. Only the front reads their file, so a broken one stops no restart."""
    AGENTS = 8
    """To a worker: all agents, for the same reason. They go by `send_large`."""


@dataclass(frozen=True, slots=True)
class Packet:
    kind: PacketKind
    payload: bytes
    attached: socket.socket | None


class ControlSocket:
    """A packet socket between the front and a worker.

    Nothing queues here: the kernel's buffer is the bound.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.setblocking(False)

    @classmethod
    def pair(cls) -> tuple["ControlSocket", socket.socket]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(ours), theirs

    def send(self, kind: PacketKind, payload: bytes = b"", fd: int | None = None) -> bool:
        """Send one packet. False if it cannot go now. The receiver gets a copy of `fd`."""
        if len(payload) > _MAX_PAYLOAD_BYTES:
            return False
        try:
            socket.send_fds(self._socket, [bytes([kind]), payload], [] if fd is None else [fd])
        except OSError:
            return False
        return True

    def send_large(self, kind: PacketKind, payload: bytes) -> bool:
        """Like `send`, for what no packet could hold. It goes as a file in memory."""
        try:
            with open(os.memfd_create(kind.name), "wb") as file:
                file.write(payload)
                file.flush()
                return self.send(kind, fd=file.fileno())
        except OSError:
            return False

    async def receive(self) -> Packet | None:
        """The next packet. None once the other end has closed."""
        while True:
            try:
                return self._receive_now()
            except BlockingIOError:
                await self._wait_readable()
            except ConnectionError:
                return None

    def receive_waiting(self) -> list[Packet]:
        """Where two processes read the same end, each packet goes to just one of them."""
        packets: list[Packet] = []
        with contextlib.suppress(OSError):
            packets.extend(iter(self._receive_now, None))
        return packets

    async def ask(self, kind: PacketKind) -> bytes | None:
        """The answer, or None if the other end has gone. The caller sets the deadline."""
        answers, theirs = ControlSocket.pair()
        with contextlib.closing(answers):
            with theirs:
                while not self.send(kind, fd=theirs.fileno()):
                    if self._socket.fileno() < 0:
                        return None
                    await asyncio.sleep(HEARTBEAT_S / 10)
            answer = await answers.receive()
        return answer.payload if answer else None

    def finish(self) -> None:
        """Send no more. The other end receives None, and this one can still be read."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _receive_now(self) -> Packet | None:
        data, fds, _, _ = socket.recv_fds(self._socket, 1 + _MAX_PAYLOAD_BYTES, 1)
        if fds and data[0] == PacketKind.AGENTS:
            with open(fds[0], "rb") as file:
                file.seek(0)
                return Packet(PacketKind.AGENTS, file.read(), None)
        attached = socket.socket(fileno=fds[0]) if fds else None
        return Packet(PacketKind(data[0]), data[1:], attached) if data else None

    async def _wait_readable(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
