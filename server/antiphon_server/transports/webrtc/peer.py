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

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.session.errors import Refused
from antiphon_server.transports.webrtc import aiortc_internals
from antiphon_server.transports.webrtc.data_link import DataLink
from antiphon_server.transports.webrtc.media_port import MediaPort
from antiphon_server.transports.webrtc.microphone import Microphone
from antiphon_server.transports.webrtc.opus import Encoder, Packet

_OPUS = "audio/opus"
_MAX_SECTIONS = 8
_MAX_UNSENT_PACKETS = 16


class _OpusTrack(MediaStreamTrack):
    """A track of encoded packets. aiortc's own encoder makes stereo, at three times the size."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.packets: asyncio.Queue[Packet] = asyncio.Queue(_MAX_UNSENT_PACKETS)

    async def recv(self) -> Packet:
        return await self.packets.get()


class Peer:
    """One caller's WebRTC connection: an Opus track each way, and perhaps a data channel."""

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
        aiortc_internals.tap_packets(
            self._audio.receiver,
            lambda rtp: microphone.receive(
                rtp.ssrc, rtp.sequence_number, rtp.timestamp, rtp.payload
            ),
        )

    async def answer(self, offer: str, open_ports: Callable[[], list[MediaPort]]) -> str:
        """Opens the call's ports, and returns the SDP answer. Raises `Refused`."""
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
        aiortc_internals.wait_for_late_consent(transport)
        aiortc_internals.drop_data_once_lost(transport)
        aiortc_internals.use_ports(transport, open_ports())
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
    """The offer without its candidates, so that packets go only to where the caller's came from."""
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
    """Turns any error into a refusal, since aiortc has no one error for a malformed offer."""
    try:
        yield
    except Exception as error:
        raise _invalid(f"it cannot be read ({str(error)[:200]})") from None


def _invalid(reason: str) -> Refused:
    return Refused("invalid_offer", f"Invalid offer: {reason}.", "sdp")
