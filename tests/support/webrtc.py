"""A WebRTC caller on aiortc, which sends and receives only on this machine.

async with calling(server) as caller:      # a `Caller` whose socket is the data channel
    caller.speak(speech(words(3), RATE_HZ))
"""

import asyncio
import contextlib
import json
import random
import re
from unittest import mock

import aioice.ice
import av
import numpy as np
import psutil
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from antiphon_server.transports.media.player import RealtimePlayer
from tests.support.polling import until
from tests.support.server import DEADLINE_S, Caller

CALLS = "/v1/realtime/calls"
RATE_HZ = 48_000


class Voice(MediaStreamTrack):
    """Silence in real time, but for what is added to its player."""

    kind = "audio"

    def __init__(self):
        super().__init__()
        self.player, self._samples = RealtimePlayer(RATE_HZ), 0

    async def recv(self):
        samples, _ = await self.player.next_frame()
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="mono")
        frame.sample_rate, frame.pts = RATE_HZ, self._samples
        self._samples += len(samples)
        return frame


class _ChannelSocket:
    def __init__(self, channel):
        self.channel, self._messages = channel, asyncio.Queue()
        channel.on("message", self._messages.put_nowait)
        self.recv = self._messages.get

    async def send(self, text):
        self.channel.send(text)


class RtcCaller(Caller):
    def __init__(self):
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.voice = Voice()
        self.sender = self.connection.addTrack(self.voice)
        super().__init__(_ChannelSocket(self.connection.createDataChannel("oai-events")))
        self.heard = []
        self.packets_dropped = 0
        self.hung_up = asyncio.Event()
        self.call_id = self.answer = None

    async def offer(self):
        with mock.patch.object(aioice.ice, "get_host_addresses", return_value=["127.0.0.1"]):
            await self.connection.setLocalDescription()
        return self.connection.localDescription.sdp

    async def accept(self, answer):
        self.answer = answer
        await self.connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))

    def speak(self, samples):
        self.voice.player.add("speech", samples.tobytes())

    def drop_audio(self, share, seed):
        """From now on, lose that share of the audio packets."""
        chance = random.Random(seed)
        ice = self.sender.transport.transport
        send = ice._send

        async def lossy(data):
            is_audio = data[0] >> 6 == 2 and not 192 <= data[1] <= 223
            if is_audio and chance.random() < share:
                self.packets_dropped += 1
            else:
                await send(data)

        ice._send = lossy

    @property
    def _ice(self):
        return self.sender.transport.transport._connection

    def never_hang_up(self):
        """Unlike a browser, aiortc gives up on a server whose answers take half a second."""
        self._ice._query_consent_task.cancel()

    def answer_checks_late(self, delay_s):
        """As on a slow line. Returns a queue with an entry for each answer that has been sent."""
        [protocol], answered = self._ice._protocols, asyncio.Queue()
        send, call_later = protocol.send_stun, asyncio.get_running_loop().call_later

        def answer(message, address):
            if not protocol.transport.is_closing():
                send(message, address)
                answered.put_nowait(message)

        protocol.send_stun = lambda *arguments: call_later(delay_s, answer, *arguments)
        return answered

    def vanish(self):
        """As when the network goes: nothing more is sent, and nothing says so."""
        [protocol] = self._ice._protocols
        protocol.send_stun, protocol.send_data = mock.Mock(), mock.AsyncMock()

    async def listen(self):
        with contextlib.suppress(MediaStreamError):
            while True:
                frame = await self.connection.getReceivers()[0].track.recv()
                self.heard.append(frame.to_ndarray()[0, ::2])
        self.hung_up.set()

    def sound_s(self):
        """How much of what has come is louder than silence."""
        return sum(len(f) for f in self.heard if np.abs(f.astype(int)).max() > 200) / RATE_HZ

    async def wait_for_sound(self, seconds):
        async def has_come():
            return self.sound_s() > seconds

        await until(has_come, DEADLINE_S)

    async def wait_for_hang_up(self):
        await asyncio.wait_for(self.hung_up.wait(), DEADLINE_S)


@contextlib.asynccontextmanager
async def unconnected():
    caller = RtcCaller()
    try:
        yield caller
    finally:
        await caller.connection.close()


def candidates(sdp):
    return {(ip, int(port)) for ip, port in re.findall(r"a=candidate.* (\S+) (\d+) typ", sdp)}


def free_udp_range(count):
    """Below the ports that the system hands out, and far from those of a test that runs beside."""
    taken = {connection.laddr.port for connection in psutil.net_connections("udp")}
    firsts = random.SystemRandom().sample(range(20_000, 30_000), 100)
    first = next(p for p in firsts if taken.isdisjoint(range(p, p + count)))
    return range(first, first + count)


def ports_flag(ports):
    return "--webrtc-ports", f"{ports[0]}-{ports[-1]}"


def post_offer(server, offer, *, session=None, headers=None, params=None):
    """As a form if there is a session, and otherwise bare."""
    if session is None:
        headers = {"Content-Type": "application/sdp", **(headers or {})}
        return server.request("POST", CALLS, content=offer, headers=headers, params=params)
    fields = {"sdp": (None, offer), "session": (None, json.dumps(session))}
    return server.request("POST", CALLS, files=fields, headers=headers, params=params)


@contextlib.asynccontextmanager
async def calling(server, **options):
    """A caller that has had `session.created`. The keywords go to `post_offer`."""
    async with unconnected() as caller:
        response = await post_offer(server, await caller.offer(), **options)
        assert response.status_code == 201, response.text
        caller.call_id = response.headers["Location"].removeprefix(f"{CALLS}/")
        await caller.accept(response.text)
        listening = asyncio.create_task(caller.listen())
        try:
            await caller.until("session.created")
            caller.never_hang_up()
            yield caller
        finally:
            listening.cancel()
