"""The UDP sockets on which a call takes its packets, and the addresses that its answer names."""

import contextlib
import errno
import ipaddress
import random
import socket
from typing import NamedTuple

from aioice.ice import get_host_addresses

from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.setup.config import Config

# The usual buffer overflows if the process stalls for 5 s. Linux caps this at `net.core.rmem_max`.
_RECEIVE_BUFFER_BYTES = 1 << 20


class MediaPort(NamedTuple):
    udp: socket.socket
    addresses: list[str]
    """Where a caller may reach it, the best first."""


def open_media_ports(config: Config, reached_at: str) -> list[MediaPort]:
    """`reached_at` is our address on the connection that brought the offer. Raises `Refused`."""
    everywhere = config.host in ("0.0.0.0", "::")
    udp = _bind_in_range(config.host if everywhere else reached_at, config.webrtc_ports or (0, 0))
    named = config.webrtc_address or reached_at
    # Firefox sends nothing to a loopback address, so such a one is never named alone.
    is_loopback = ipaddress.ip_address(named).is_loopback
    if everywhere and (is_loopback or not config.webrtc_address):
        ipv4 = udp.family == socket.AF_INET
        own = get_host_addresses(use_ipv4=ipv4, use_ipv6=not ipv4)
        return [MediaPort(udp, list(dict.fromkeys([named, *own])))]
    return [MediaPort(udp, [named]), *(_ports_for_this_machine() if is_loopback else ())]


def _ports_for_this_machine() -> list[MediaPort]:
    """A port on each of the machine's own addresses, which is closed to every other machine."""
    ports = []
    for address in get_host_addresses(use_ipv4=True, use_ipv6=False):
        # An interface may be down, and the call does not depend on it.
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            udp = on_failure.enter_context(_bind(address, 0))
            # With port 0 as its peer, Linux gives a socket only that address's packets.
            udp.connect((address, 0))
            on_failure.pop_all()
            ports.append(MediaPort(udp, [address]))
    return ports


def _bind_in_range(address: str, ports: tuple[int, int]) -> socket.socket:
    first, last = ports
    start = random.randint(first, last)
    for port in (*range(start, last + 1), *range(first, start)):
        try:
            return _bind(address, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise Unavailable("server_full", "The server is full: all of its WebRTC ports are in use.")


def _bind(address: str, port: int) -> socket.socket:
    """Not left to the event loop, because uvloop hides why a bind failed."""
    udp = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        udp.bind((address, port))
    except OSError:
        udp.close()
        raise
    return udp
