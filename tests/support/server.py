"""Real servers on loopback, and a raw socket to talk to them.

async with serving("--max-sessions", "2") as server:      # in this process, on the simulator
    async with server.connect(turn_detection=None) as caller:
        await caller.say(fixture("capital.wav"))
        await caller.send("input_audio_buffer.commit")
        done = await caller.until(COMPLETED)

with server_process("--engine", "local") as server: ...   # `antiphon serve` as a child
"""

import asyncio
import base64
import contextlib
import dataclasses
import json
import os
import queue
import re
import subprocess
import sys
import threading
from urllib.parse import urlencode

import httpx
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import connect

from antiphon_engine.audio.files import read_audio
from antiphon_server.hosting.server import SingleProcess, hosted, listen, url_of
from antiphon_server.runtime.service import Service
from antiphon_server.setup.flags import parse_config
from tests.support.openai_types import check_server_event
from tests.support.paths import FIXTURES

COMPLETED = "conversation.item.input_audio_transcription.completed"
FAILED = "conversation.item.input_audio_transcription.failed"
DELTA = "conversation.item.input_audio_transcription.delta"
INSTANT = ("--sim-options", '{"step_ms": 0}')
DEADLINE_S = 90
UNSET = object()


def fixture(name, rate_hz=24000):
    return read_audio(FIXTURES / name, rate_hz=rate_hz)


class Caller:
    """Keeps every event in `events`, and checks each standard one against OpenAI's types."""

    def __init__(self, socket, check=True):
        self.socket = socket
        self.events = []
        self._check = check

    async def send(self, kind, **fields):
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def receive(self, deadline_s=DEADLINE_S):
        try:
            async with asyncio.timeout(deadline_s):
                event = json.loads(await self.socket.recv())
        except TimeoutError:
            last = [event["type"] for event in self.events[-8:]]
            raise AssertionError(f"nothing came in {deadline_s} s after {last}") from None
        if self._check:
            check_server_event(event)
        self.events.append(event)
        return event

    async def until(self, *kinds, deadline_s=DEADLINE_S):
        """The next event of one of these types. An `error` that was not asked for fails."""
        while True:
            event = await self.receive(deadline_s)
            if event["type"] in kinds:
                return event
            assert event["type"] != "error", event

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    async def update(self, **session):
        await self.send("session.update", session=session)
        return (await self.until("session.updated"))["session"]

    async def sync(self):
        """Return once the server has taken everything sent so far."""
        await self.send("session.heartbeat")
        await self.until("session.heartbeat_ack")

    async def say(self, audio, chunk_bytes=3840):
        """Append samples or bytes, as fast as they go."""
        data = audio if isinstance(audio, bytes) else audio.tobytes()
        for start in range(0, len(data), chunk_bytes):
            chunk = base64.b64encode(data[start : start + chunk_bytes]).decode()
            await self.send("input_audio_buffer.append", audio=chunk)

    async def transcribe(self, audio):
        await self.say(audio)
        await self.send("input_audio_buffer.commit")
        event = await self.until(COMPLETED, FAILED)
        assert event["type"] == COMPLETED, event
        return event["transcript"]

    async def type(self, text):
        item = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": text}],
        }
        await self.send("conversation.item.create", item=item)
        return (await self.until("conversation.item.done"))["item"]

    async def respond(self, **response):
        await self.send("response.create", response=response)
        return (await self.until("response.done"))["response"]

    def reply_audio(self, response_id):
        deltas = self.all("response.output_audio.delta")
        return b"".join(
            base64.b64decode(e["delta"]) for e in deltas if e["response_id"] == response_id
        )


@dataclasses.dataclass
class Server:
    url: str
    service: Service | None = None
    process: subprocess.Popen | None = None
    log: list = dataclasses.field(default_factory=list)

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def socket_url(self, **query):
        url = self.url.replace("http", "ws", 1) + "/v1/realtime"
        return f"{url}?{urlencode(query)}" if query else url

    def open_socket(self, *, headers=None, subprotocols=None, **query):
        return connect(
            self.socket_url(**query),
            additional_headers=headers,
            subprotocols=subprotocols,
            proxy=None,
            max_size=None,
            ping_interval=None,
            open_timeout=DEADLINE_S,
            close_timeout=1,
        )

    @contextlib.asynccontextmanager
    async def connect(self, *, turn_detection=UNSET, rate_hz=None, check=True, **options):
        """A caller that has had `session.created`. Other keywords go to `open_socket`."""
        async with self.open_socket(**options) as socket:
            caller = Caller(socket, check)
            await caller.until("session.created")
            audio_input = {} if turn_detection is UNSET else {"turn_detection": turn_detection}
            if rate_hz:
                audio_input["format"] = {"type": "audio/pcm", "rate": rate_hz}
            if audio_input:
                await caller.update(audio={"input": audio_input})
            yield caller

    async def request(self, method, path, **options):
        async with httpx.AsyncClient(trust_env=False, timeout=DEADLINE_S, verify=False) as http:
            return await http.request(method, self.url + path, **options)

    async def metric(self, name, **labels):
        text = (await self.request("GET", "/metrics")).text
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextlib.asynccontextmanager
async def serving(*flags, engine=None, **timeouts):
    """A server in this event loop. `engine` replaces the flags' one; the rest are `Timeouts`."""
    config = parse_config(["--engine", "sim", "--port", "0", *flags])
    config = dataclasses.replace(config, timeouts=dataclasses.replace(config.timeouts, **timeouts))
    service = Service(config, engine)
    with listen(config) as listener:
        async with hosted(SingleProcess(service), listener):
            await service.start()
            yield Server(url_of(listener), service)


def ready_url(process, log, deadline_s=580):
    """The address that a starting server prints. Its output goes on collecting in `log`."""
    ready = queue.SimpleQueue()

    def follow():
        with process.stdout:
            for line in process.stdout:
                log.append(line)
                if found := re.search(r"Ready for .* open (http://[^\s\"]+)", line):
                    ready.put(found[1])
        ready.put(None)

    threading.Thread(target=follow, daemon=True).start()
    url = ready.get(timeout=deadline_s)
    assert url, "the server did not start:\n" + "".join(log[-60:])
    return url


@contextlib.contextmanager
def server_process(*flags, python=sys.executable, env=None, deadline_s=580):
    """`antiphon serve` as a child process, once it is ready. Its output collects in `log`."""
    process = subprocess.Popen(
        [python, "-m", "antiphon_server", "serve", "--port", "0", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    )
    log = []
    try:
        yield Server(ready_url(process, log, deadline_s), process=process, log=log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
