"""A caller on the Live protocol, who checks every event against the `openai` SDK's types."""

import asyncio
import base64
import contextlib
import json

import numpy as np
from openai.types.live import ServerEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.asyncio.client import connect

from antiphon_engine.audio import pcm
from antiphon_server.transports.live.transport import LiveTransport
from antiphon_server.transports.realtime.session_object import initial_settings
from tests.support.server import DEADLINE_S
from tests.support.sim_speech import silence, speech
from tests.support.virtual_time import MemoryLink

_SERVER_EVENT = TypeAdapter(ServerEvent)
_BACKEND_EVENT = TypeAdapter(ResponseStreamEvent)


def check_live_event(event):
    _SERVER_EVENT.validate_python(event, strict=True)
    if event["type"] == "response.event":
        _BACKEND_EVENT.validate_python(event["event"], strict=True)


def transcript(events, side):
    return "".join(e["delta"] for e in events if e["type"] == f"session.{side}_transcript.delta")


class LiveCaller:
    def __init__(self, send, recv, encoding="audio/pcm", rate_hz=24_000):
        self.events = []
        self._send, self._recv = send, recv
        self._encoding, self._rate_hz = encoding, rate_hz

    async def send(self, kind, **fields):
        await self._send(json.dumps({"type": kind, **fields}))

    async def say(self, text, then_silence_s=5):
        samples = pcm.join([speech(text, self._rate_hz), silence(then_silence_s, self._rate_hz)])
        audio = base64.b64encode(pcm.encode(samples, self._encoding)).decode()
        await self.send("session.input_audio.append", audio=audio)

    async def next(self):
        self.events.append(event := json.loads(await self._recv()))
        check_live_event(event)
        return event

    async def until(self, kind):
        async with asyncio.timeout(DEADLINE_S):
            while (event := await self.next())["type"] != kind:
                assert event["type"] != "error", event
        return event

    async def hear(self, text):
        while text not in self.text("output"):
            await self.until("session.output_transcript.delta")

    async def listen(self, seconds):
        for _ in range(round(seconds * 50)):
            await self.until("session.output_audio.delta")

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def text(self, side):
        return transcript(self.events, side)

    def loud_frames(self):
        """The start, in ms, of each frame that is not silence."""
        frames = (base64.b64decode(e["delta"]) for e in self.all("session.output_audio.delta"))
        peaks = [np.abs(pcm.decode(frame, self._encoding)).max() for frame in frames]
        return [20 * index for index, peak in enumerate(peaks) if peak > 100]


async def start_live(service, room=0, **session):
    """A caller in memory who has had `session.started`. `closed` gives the close frame."""
    link = MemoryLink(room)
    audio_format = session.get("audio", {}).get("format", {"type": "audio/pcm", "rate": 24_000})
    caller = LiveCaller(link.up.put, link.down.get, audio_format["type"], audio_format["rate"])
    start = {"type": "session.start", "session": {"model": "gpt-live-1", **session}}
    transport = LiveTransport(service, link, start, initial_settings(service), "default")
    caller.link, caller.closed = link, transport.released
    await caller.until("session.started")
    return caller


@contextlib.asynccontextmanager
async def dial(server, key="", path="/v1/live/sessions", session=None, **options):
    url = server.url.replace("http", "ws", 1) + path
    headers = {"Authorization": f"Bearer {key}"}
    async with connect(
        url, additional_headers=headers, proxy=None, max_queue=None, **options
    ) as socket:
        caller = LiveCaller(socket.send, socket.recv)
        await caller.send("session.start", session={"model": "gpt-live-1", **(session or {})})
        yield caller
