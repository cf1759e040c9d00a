"""The connection to one caller, on aiortc."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCPeerConnection,
    RTCRtpSender,
    RTCSessionDescription,
)
from aiortc.rtp import RtpPacket

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.session.errors import Refused
from antiphon_server.setup.config import Config
from antiphon_server.transports.webrtc.data_link import DataLink
from antiphon_server.transports.webrtc.media_port import open_media_port
from antiphon_server.transports.webrtc.microphone import Microphone
from antiphon_server.transports.webrtc.opus import Encoder, Packet

_OPUS = "audio/opus"
_MAX_SECTIONS = 8
_MAX_UNSENT_PACKETS = 16


class _OpusTrack(MediaStreamTrack):
    """Given frames, aiortc would encode them as stereo, at three times the size, in a thread."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.packets: asyncio.Queue[Packet] = asyncio.Queue(_MAX_UNSENT_PACKETS)

    async def recv(self) -> Packet:
        return await self.packets.get()


class _PacketTap:
    """Replaces aiortc's jitter buffer, which delays all audio and loses two frames for one."""

    def __init__(self, microphone: Microphone) -> None:
        self._microphone = microphone

    def add(self, packet: RtpPacket, retransmitted: bool) -> tuple[bool, list[object]]:
        self._microphone.receive(
            packet.ssrc, packet.sequence_number, packet.timestamp, packet.payload
        )
        return False, []


class Peer:
    def __init__(self, microphone: Microphone, rate_hz: int, on_lost: Callable[[], None]) -> None:
        self.connected = asyncio.Event()
        self.data_link: DataLink | None = None
        """None if the offer has no data channel."""
        self._on_lost = on_lost
        self._encoder = Encoder(rate_hz)
        self._track = _OpusTrack()
        # With no list, aiortc would ask Google's STUN server.
        self._connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._connection.on("connectionstatechange", self._on_state_change)
        self._audio = self._connection.addTransceiver(self._track)
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        self._audio.setCodecPreferences([codec for codec in codecs if codec.mimeType == _OPUS])
        vars(self._audio.receiver)["_RTCRtpReceiver__jitter_buffer"] = _PacketTap(microphone)

    async def answer(self, offer: str, config: Config, reached_at: str) -> str:
        """Raises `Refused`."""
        connection = self._connection
        description = RTCSessionDescription(_trimmed(offer), "offer")
        with _blaming_the_offer():
            await connection.setRemoteDescription(description)
        if self._audio.mid is None or self._audio.stopped:
            raise _invalid("it needs an audio section with the Opus codec")
        transport = self._audio.sender.transport
        others = [t for t in connection.getTransceivers() if t is not self._audio and not t.stopped]
        for other in others:
            other.direction = "inactive"
        users = filter(None, (connection.sctp, *(other.sender for other in others)))
        if any(user.transport is not transport for user in users):
            raise _invalid("its sections must share one port, in a BUNDLE group")
        if connection.sctp:
            self.data_link = DataLink()
            connection.on("datachannel", self.data_link.adopt)
        await open_media_port(transport.transport._connection, config, reached_at)
        with _blaming_the_offer():
            await connection.setLocalDescription()
        return connection.localDescription.sdp

    def send(self, samples: Pcm) -> None:
        # The queue is full where the caller only sends.
        if not self._track.packets.full():
            for packet in self._encoder.encode(samples):
                self._track.packets.put_nowait(packet)

    async def aclose(self) -> None:
        self._connection.remove_all_listeners()
        await self._connection.close()

    def _on_state_change(self) -> None:
        if self._connection.connectionState == "connected":
            self.connected.set()
        elif self._connection.connectionState in ("failed", "closed"):
            self._on_lost()


def _trimmed(offer: str) -> str:
    """Without its candidates, so that packets go only to where the caller's own came from."""
    lines = [line.strip() for line in offer.splitlines() if line.strip()]
    if lines[:1] != ["v=0"]:
        raise _invalid("it is not SDP, which begins with 'v=0'")
    if sum(line.startswith("m=") for line in lines) > _MAX_SECTIONS:
        raise _invalid(f"it may have at most {_MAX_SECTIONS} sections")
    for needed in ("a=fingerprint", "a=setup"):
        if not any(line.startswith(needed) for line in lines):
            raise _invalid(f"it needs an '{needed}' line, for DTLS")
    dropped = ("a=candidate", "a=end-of-candidates")
    return "".join(f"{line}\r\n" for line in lines if not line.startswith(dropped))


@contextlib.contextmanager
def _blaming_the_offer() -> Iterator[None]:
    """aiortc meets a missing line with whatever error comes of using it."""
    try:
        yield
    except Exception as error:
        raise _invalid(f"it cannot be read ({str(error)[:200]})") from None


def _invalid(reason: str) -> Refused:
    return Refused("invalid_offer", f"Invalid offer: {reason}.", "sdp")
