"""Every use of a private part of aiortc or aioice. Check these when either is upgraded."""

import asyncio
import contextlib
import functools
import struct
from collections.abc import Callable

from aioice.candidate import Candidate, candidate_foundation, candidate_priority
from aioice.ice import Connection, StunProtocol
from aioice.stun import TransactionError, parse_message
from aiortc import RTCDtlsTransport, RTCRtpReceiver
from aiortc.rtp import RtpPacket

from antiphon_server.transports.webrtc.media_port import MediaPort

# RFC 7675: a caller is checked this often, and is gone once it has answered nothing for 30 s.
_CONSENT_INTERVAL_S = 5
_CONSENT_ATTEMPTS, _CONSENT_ATTEMPT_S = 4, 7.5


def use_ports(transport: RTCDtlsTransport, ports: list[MediaPort]) -> None:
    """Has ICE use these ports, and close them with the connection.

    Left to itself aioice takes a random port on every interface but loopback, and it has no
    settings for this.
    """
    connection = transport.transport._connection
    candidates = connection._local_candidates
    for port, addresses in ports:
        protocol = StunProtocol(connection)
        port.join(protocol, functools.partial(_is_signed_for, connection))
        for address in addresses:
            candidates.append(
                Candidate(
                    foundation=candidate_foundation("host", "udp", address),
                    component=1,
                    transport="udp",
                    priority=candidate_priority(1, "host") - len(candidates),
                    host=address,
                    port=port.number,
                    type="host",
                )
            )
        protocol.local_candidate = candidates[-len(addresses)]
        connection._protocols.append(protocol)
    connection._local_candidates_start = connection._local_candidates_end = True


def _is_signed_for(connection: Connection, check: bytes) -> bool:
    # Most checks on a shared port are for other calls, and this spares parsing them.
    if f"{connection.local_username}:".encode() not in check:
        return False
    try:
        return parse_message(check).check_message_integrity(connection.local_password.encode())
    except (ValueError, struct.error):
        return False


def wait_for_late_consent(transport: RTCDtlsTransport) -> None:
    """Replaces aioice's check that the caller is still there.

    That one ignores an answer which takes over 0.5 s. So on a slow line, or a busy server, it
    hangs up after half a minute on a caller whose audio is still coming.
    """
    connection = transport.transport._connection

    async def query_consent() -> None:
        while True:
            await asyncio.sleep(_CONSENT_INTERVAL_S)
            # aioice starts this even for a call that was closed just as it connected.
            if connection._closing or not await _consents(connection):
                break
        connection._query_consent_task = None  # Or closing would cancel this task.
        await connection.close()

    vars(connection)["query_consent"] = query_consent


async def _consents(connection: Connection) -> bool:
    for _ in range(_CONSENT_ATTEMPTS):
        [pair] = connection._nominated.values()
        with contextlib.suppress(TimeoutError, TransactionError):
            async with asyncio.timeout(_CONSENT_ATTEMPT_S):
                await connection._pair_request(pair, connection.build_request(pair, nominate=False))
                return True
    return False


class _PacketTap:
    def __init__(self, on_packet: Callable[[RtpPacket], None]) -> None:
        self._on_packet = on_packet

    def add(self, packet: RtpPacket, retransmitted: bool) -> tuple[bool, list[object]]:
        self._on_packet(packet)
        return False, []


def tap_packets(receiver: RTCRtpReceiver, on_packet: Callable[[RtpPacket], None]) -> None:
    """Replaces aiortc's jitter buffer, which delays all audio and loses two frames for one."""
    vars(receiver)["_RTCRtpReceiver__jitter_buffer"] = _PacketTap(on_packet)


def drop_data_once_lost(transport: RTCDtlsTransport) -> None:
    """Makes a data channel's sends to a lost caller do nothing.

    aiortc retransmits from tasks that nobody awaits, so their errors would be logged as bugs.
    """
    send = transport._send_data

    async def send_if_connected(data: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            await send(data)

    vars(transport)["_send_data"] = send_if_connected
