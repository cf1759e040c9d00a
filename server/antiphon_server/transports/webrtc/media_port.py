"""The one UDP port of a call.

Left to itself aioice takes a random port on every interface but loopback, and it has no settings
for this. So the port is opened here, and put into its private fields.
"""

import asyncio
import errno
import ipaddress
import random

from aioice.candidate import Candidate, candidate_foundation, candidate_priority
from aioice.ice import Connection, StunProtocol, get_host_addresses

from antiphon_server.runtime.service import Unavailable
from antiphon_server.setup.config import Config


async def open_media_port(connection: Connection, config: Config, reached_at: str) -> None:
    """`reached_at` is our address on the connection that brought the offer."""
    everywhere = config.host in ("0.0.0.0", "::")
    protocol = await _bind(connection, config.host if everywhere else reached_at, config)
    addresses = [reached_at]
    if config.webrtc_address:
        addresses = [config.webrtc_address]
    elif everywhere:
        # The offer may have come through a proxy on this machine.
        ipv4 = ipaddress.ip_address(config.host).version == 4
        addresses += get_host_addresses(use_ipv4=ipv4, use_ipv6=not ipv4)
    port = protocol.transport.get_extra_info("sockname")[1]
    connection._local_candidates = [
        Candidate(
            foundation=candidate_foundation("host", "udp", address),
            component=1,
            transport="udp",
            priority=candidate_priority(1, "host") - rank,
            host=address,
            port=port,
            type="host",
        )
        for rank, address in enumerate(dict.fromkeys(addresses))
    ]
    protocol.local_candidate = connection._local_candidates[0]
    connection._protocols.append(protocol)
    connection._local_candidates_start = connection._local_candidates_end = True


async def _bind(connection: Connection, address: str, config: Config) -> StunProtocol:
    first, last = config.webrtc_ports or (0, 0)
    count = last - first + 1
    start = random.randrange(count)
    for step in range(count):
        try:
            _, protocol = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: StunProtocol(connection), (address, first + (start + step) % count)
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return protocol
    raise Unavailable("server_full", "The server is full: all of its WebRTC ports are in use.")
