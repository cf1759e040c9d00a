"""One process's UDP ports. Calls share them when there are fewer ports than calls."""

import asyncio
import contextlib
import errno
import random
import socket
from collections.abc import Callable
from itertools import chain, filterfalse
from typing import Any

from antiphon_server.runtime.admission.errors import Unavailable

Address = tuple[str, int]

# The usual buffer overflows if the process stalls for 5 s. Linux caps this at `net.core.rmem_max`.
_BUFFER_BYTES = 1 << 20
_MAX_PACKET_BYTES = 1 << 16
_MAX_PACKETS_PER_PASS = 32
# A caller has an address for each of its networks and relays.
_MAX_ADDRESSES = 64
_STUN_BINDING_REQUEST = b"\x00\x01"


def share_of(ports: tuple[int, int] | None, slot: int = 0, slots: int = 1) -> range:
    """The ports of --webrtc-ports that one of `slots` processes takes. Port 0 is any free one."""
    return range(ports[0] + slot, ports[1] + 1, slots) if ports else range(1)


class PortPool:
    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self._ports: list[SharedPort] = []

    def take(self, address: str) -> "SharedPort":
        """A free port, or else the one with the fewest calls. Join it before awaiting anything.

        A port of its own gives a call a buffer of its own. Raises `Refused`.
        """
        self._ports = [port for port in self._ports if port.users]
        held, numbers = {port.number for port in self._ports}, self._numbers
        # From anywhere, so that the last call's stray packets seldom reach the next.
        start = random.randint(0, len(numbers))
        for number in filterfalse(held.__contains__, chain(numbers[start:], numbers[:start])):
            try:
                self._ports.append(SharedPort(bind_udp(address, number)))
                return self._ports[-1]
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        if not self._ports:
            message = "The server is full: all of its WebRTC ports are in use."
            raise Unavailable("server_full", message)
        return min(self._ports, key=lambda port: len(port.users))


class SharedPort:
    """A UDP socket, which closes when its last user has left.

    A caller's ICE checks are signed for one call, and its other packets follow them by address.
    """

    def __init__(self, udp: socket.socket) -> None:
        self.udp = udp
        self.number: int = udp.getsockname()[1]
        self.users: list[PortUser] = []
        # Several to an address, so that a forged source cannot take packets from another call.
        self._users_at: dict[Address, list[PortUser]] = {}

    def join(self, protocol: asyncio.DatagramProtocol, is_signed: Callable[[bytes], bool]) -> None:
        """`is_signed` says whether an ICE check comes from this protocol's caller."""
        if not self.users:
            asyncio.get_running_loop().add_reader(self.udp.fileno(), self._read)
        self.users.append(user := PortUser(self, protocol, is_signed))
        protocol.connection_made(user)

    def leave(self, user: "PortUser") -> None:
        self.users.remove(user)
        for address in user.addresses:
            self._users_at[address].remove(user)
            if not self._users_at[address]:
                del self._users_at[address]
        if not self.users:
            asyncio.get_running_loop().remove_reader(self.udp.fileno())
            self.udp.close()

    def _read(self) -> None:
        for _ in range(_MAX_PACKETS_PER_PASS):
            try:
                packet, source = self.udp.recvfrom(_MAX_PACKET_BYTES)
            except OSError:  # Nothing waits, or an earlier packet of ours was refused.
                return
            for user in self._users_for(packet, source[:2]):
                user.protocol.datagram_received(packet, source)

    def _users_for(self, packet: bytes, source: Address) -> list["PortUser"]:
        if not packet.startswith(_STUN_BINDING_REQUEST):
            return self._users_at.get(source, [])
        user = next((user for user in self.users if user.is_signed(packet)), None)
        if user and source not in user.addresses and len(user.addresses) < _MAX_ADDRESSES:
            user.addresses.add(source)
            self._users_at.setdefault(source, []).append(user)
        return [user] if user and source in user.addresses else []


class PortUser(asyncio.DatagramTransport):
    """What one call sees of a port."""

    def __init__(
        self,
        port: SharedPort,
        protocol: asyncio.DatagramProtocol,
        is_signed: Callable[[bytes], bool],
    ) -> None:
        super().__init__()
        self.protocol = protocol
        self.is_signed = is_signed
        self.addresses: set[Address] = set()
        self._port = port

    def sendto(self, data: Any, addr: Any = None) -> None:
        # A packet that cannot go now is lost, as it might be anywhere on its way.
        with contextlib.suppress(OSError):
            self._port.udp.sendto(data, addr)

    def is_closing(self) -> bool:
        return self not in self._port.users

    def close(self) -> None:
        if not self.is_closing():
            self._port.leave(self)
            self.protocol.connection_lost(None)


def bind_udp(address: str, number: int) -> socket.socket:
    udp = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        udp.setblocking(False)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            udp.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        udp.bind((address, number))
    except OSError:
        udp.close()
        raise
    return udp
