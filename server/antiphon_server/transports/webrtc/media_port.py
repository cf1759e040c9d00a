"""The UDP sockets on which a call takes its packets, and the addresses that its answer names."""

import contextlib
import ipaddress
import socket
from typing import NamedTuple

from aioice.ice import get_host_addresses

from antiphon_server.setup.config import Config
from antiphon_server.transports.webrtc.port_pool import PortPool, SharedPort, bind_udp


class MediaPort(NamedTuple):
    port: SharedPort
    addresses: list[str]
    """Where a caller may reach it, the best first."""


def open_media_ports(config: Config, pool: PortPool, reached_at: str) -> list[MediaPort]:
    """Bind the UDP ports for a call.

    `reached_at` is our address on the connection that brought the offer. Raises `Refused`.
    """
    everywhere = config.host in ("0.0.0.0", "::")
    port = pool.take(config.host if everywhere else reached_at)
    named = config.webrtc_address or reached_at
    # Firefox sends nothing to a loopback address, so such a one is never named alone.
    is_loopback = ipaddress.ip_address(named).is_loopback
    if everywhere and (is_loopback or not config.webrtc_address):
        ipv4 = port.udp.family == socket.AF_INET
        own = get_host_addresses(use_ipv4=ipv4, use_ipv6=not ipv4)
        return [MediaPort(port, list(dict.fromkeys([named, *own])))]
    return [MediaPort(port, [named]), *(_ports_for_this_machine() if is_loopback else ())]


def _ports_for_this_machine() -> list[MediaPort]:
    """A port on each of the machine's own addresses, which is closed to every other machine."""
    ports = []
    for address in get_host_addresses(use_ipv4=True, use_ipv6=False):
        # An interface may be down, and the call does not depend on it.
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            udp = on_failure.enter_context(bind_udp(address, 0))
            # With port 0 as its peer, Linux gives a socket only that address's packets.
            udp.connect((address, 0))
            on_failure.pop_all()
            ports.append(MediaPort(SharedPort(udp), [address]))
    return ports
