"""Stand-ins for the far end of a telephone line, and a receiver for the webhook.

async with AsteriskCall.dial(server, agent="clinic") as call:    # or TwilioCall
    await call.answered()
    await call.say("cherry cloud")          # the simulator's words
    await call.hear(seconds=1)
    outcome = await call.outcome()          # ("hangup",), ("reject", "486") or ("transfer", uri)
    async with call.unanswered() as back:   # after a transfer; or `await call.target_answers()`

They are written from `chan_websocket.c` and Twilio's reference, and keep their traps. They have no
clock: audio is played, and its marks are returned, only as a test asks, or `in_real_time`.
"""

import asyncio
import base64
import contextlib
import json
from collections import deque
from urllib.parse import urlencode
from xml.etree import ElementTree

import openai
from aiohttp import web
from twilio.request_validator import RequestValidator
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from antiphon_engine.audio import pcm
from tests.support.server import DEADLINE_S
from tests.support.sim_speech import silence, speech

CALLER, CALLED = "+15555550123", "+15555550100"
TWILIO_URL, TWILIO_TOKEN = "https://voice.example.com", "12345678901234567890123456789012"
TWILIO_FLAGS = ("--twilio-url", TWILIO_URL, "--twilio-auth-token", TWILIO_TOKEN)
WEBHOOK_SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Busy(Exception):
    """The server had no room, and so no socket was opened."""


class _Call:
    rate_hz: int
    encoding: str

    def __init__(self, server, call_id, socket):
        self.server, self.id, self.socket = server, call_id, socket
        self.played = bytearray()
        self.queue = deque()
        """Audio that has not been played, and the names of marks."""
        self.microphone = pcm.NO_SAMPLES
        self.clears = 0
        self.is_answered = self.is_closed = False
        self._changed = asyncio.Event()

    @property
    def played_s(self):
        return len(self.played) / pcm.bytes_per_sample(self.encoding) / self.rate_hz

    @property
    def queued_s(self):
        size = sum(len(entry) for entry in self.queue if isinstance(entry, bytes))
        return size / pcm.bytes_per_sample(self.encoding) / self.rate_hz

    async def until(self, condition):
        async with asyncio.timeout(DEADLINE_S):
            while not condition():
                assert not self.is_closed, f"the call ended: {self.socket.close_reason}"
                self._changed.clear()
                await self._changed.wait()

    async def answered(self):
        await self.until(lambda: self.is_answered)
        await self.send_audio(silence(0.02, self.rate_hz))

    async def send_audio(self, samples):
        step = self.rate_hz // 50
        for start in range(0, len(samples), step):
            await self._send_frame(pcm.encode(samples[start : start + step], self.encoding))

    async def say(self, words):
        await self.send_audio(speech(words, self.rate_hz))
        await self.stay_silent(1)

    async def stay_silent(self, seconds):
        await self.send_audio(silence(seconds, self.rate_hz))

    async def play_next(self):
        await self.until(lambda: self.queue)
        if isinstance(entry := self.queue.popleft(), bytes):
            self.played += entry
        else:
            await self._return_mark(entry)

    async def hear(self, seconds):
        """Play this much more, and return the mark behind it."""
        until_s = self.played_s + seconds - 0.001
        while self.played_s < until_s:
            await self.play_next()
        await self.play_next()

    async def hear_until(self, awaitable):
        """Play all that comes, until this is done."""

        async def play():
            with contextlib.suppress(ConnectionClosed, AssertionError):
                while True:
                    await self.play_next()

        playing = asyncio.create_task(play())
        try:
            return await awaitable
        finally:
            playing.cancel()

    @contextlib.asynccontextmanager
    async def in_real_time(self):
        """Play what comes, and send what is put in `microphone` or else silence, as a line does."""

        async def run():
            now_s, step = asyncio.get_running_loop().time, self.rate_hz // 50
            due_s, quiet = now_s(), silence(0.02, self.rate_hz)
            busy_until_s = due_s
            while True:
                frame, self.microphone = self.microphone[:step], self.microphone[step:]
                await self.send_audio(frame if len(frame) == step else quiet)
                while self.queue and busy_until_s <= due_s + 0.001:
                    before_s = self.played_s
                    await self.play_next()
                    busy_until_s = due_s + self.played_s - before_s
                await asyncio.sleep((due_s := due_s + 0.02) - now_s())

        await self.answered()
        running = asyncio.create_task(run())
        try:
            yield self
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError, ConnectionClosed):
                await running

    async def outcome(self):
        await self.until(lambda: self.is_closed)
        return await self._ask_outcome()

    @contextlib.asynccontextmanager
    async def _reading(self):
        async def read():
            try:
                with contextlib.suppress(ConnectionClosed):
                    async for message in self.socket:
                        await self._on_message(message)
                        self._changed.set()
            finally:
                self.is_closed = True
                self._changed.set()

        reading = asyncio.create_task(read())
        try:
            yield self
        finally:
            await self.socket.close()
            await reading


def open_socket(server, path, **options):
    url = server.url.replace("http", "ws", 1) + path
    return connect(url, proxy=None, ping_interval=None, open_timeout=DEADLINE_S, **options)


def basic(key):
    return {"Authorization": "Basic " + base64.b64encode(f"asterisk:{key}".encode()).decode()}


class AsteriskCall(_Call):
    rate_hz, encoding = 24_000, "audio/pcm"
    _FRAME_BYTES = 960

    @classmethod
    @contextlib.asynccontextmanager
    async def dial(cls, server, *, agent=None, key="", caller=CALLER, variables=None, headers=()):
        offer = await server.request("POST", "/v1/phone/asterisk/calls", headers=basic(key))
        if offer.status_code in (429, 503):
            raise Busy
        given = {"CALL_ID": offer.raise_for_status().text, "CALLER": caller, "CALLED": CALLED}
        given |= {"AGENT": agent or ""} | {f"VAR_{k}": v for k, v in (variables or {}).items()}
        given |= {f"HEADER_{n}": header for n, header in enumerate(headers, 1)}
        async with cls.connect(server, key, **given) as call:
            yield call

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, server, key="", **given):
        """Only the socket, with these ANTIPHON_ variables of the dialplan."""
        call_id = given.get("CALL_ID")
        path = "/v1/phone/asterisk" + (f"?call_id={call_id}" if call_id else "")
        options = {"additional_headers": basic(key), "subprotocols": ["media"]}
        async with open_socket(server, path, compression=None, **options) as socket:
            assert socket.subprotocol == "media"
            call = cls(server, call_id, socket)
            call.key, call._given = key, given
            variables = {f"ANTIPHON_{name}": value for name, value in given.items()}
            await call._send("MEDIA_START", format="slin24", channel_variables=variables)
            async with call._reading():
                yield call

    async def press(self, digits):
        for digit in digits:
            await self._send("DTMF_END", digit=digit)

    async def _send(self, kind, **fields):
        await self.socket.send(json.dumps({"event": kind, "channel_id": "1.1", **fields}))

    async def _send_frame(self, frame):
        await self.socket.send(frame)

    async def _return_mark(self, name):
        await self._send("MEDIA_MARK_PROCESSED", correlation_id=name)

    async def _on_message(self, message):
        if isinstance(message, bytes):
            assert len(message) % self._FRAME_BYTES == 0, "Asterisk would drop the rest"
            self.queue.append(message)
            return
        assert len(message) <= 128
        match json.loads(message):
            case {"command": "ANSWER"}:
                self.is_answered = True
            case {"command": "MARK_MEDIA", "correlation_id": str(name)}:
                self.queue.append(name)
            case {"command": "FLUSH_MEDIA"}:
                self.queue.clear()
                self.clears += 1
            case other:
                raise AssertionError(other)

    async def _ask_outcome(self):
        return tuple((await self._post("outcome")).split())

    async def target_answers(self):
        await self._post("dialled", "ANSWER")

    @contextlib.asynccontextmanager
    async def unanswered(self):
        """Gives the call on its new socket, or None if it is hung up."""
        if await self._post("dialled", "NOANSWER") == "hangup":
            yield None
            return
        async with self.connect(self.server, self.key, **self._given) as call:
            yield call

    async def _post(self, step, body=""):
        path = f"/v1/phone/asterisk/calls/{self.id}/{step}"
        answer = await self.server.request("POST", path, headers=basic(self.key), content=body)
        return answer.raise_for_status().text


def twilio_signature(url, form=None, token=TWILIO_TOKEN):
    return {"X-Twilio-Signature": RequestValidator(token).compute_signature(url, form or {})}


async def post_as_twilio(server, url, form):
    """`url` is the public one, which a proxy would turn into the server's."""
    path, headers = url.removeprefix(TWILIO_URL), twilio_signature(url, form)
    answer = (await server.request("POST", path, data=form, headers=headers)).raise_for_status()
    assert answer.headers["content-type"].startswith("text/xml")
    return ElementTree.fromstring(answer.text)


class TwilioCall(_Call):
    rate_hz, encoding = 8000, "audio/pcmu"
    _STREAM_SID, _CALL_SID = "MZ" + "1" * 32, "CA" + "2" * 32

    @classmethod
    @contextlib.asynccontextmanager
    async def dial(cls, server, *, agent=None, caller=CALLER, variables=None):
        query = urlencode(({"agent": agent} if agent else {}) | (variables or {}))
        url = f"{TWILIO_URL}/v1/phone/twilio/calls" + (f"?{query}" if query else "")
        form = {"CallSid": cls._CALL_SID, "From": caller, "To": CALLED, "CallerCity": ""}
        [verb] = await post_as_twilio(server, url, form)
        if verb.tag == "Reject" and verb.get("reason") == "busy":
            raise Busy
        async with cls._follow(server, verb) as call:
            yield call

    @classmethod
    @contextlib.asynccontextmanager
    async def _follow(cls, server, verb):
        [stream] = verb
        assert (verb.tag, stream.tag) == ("Connect", "Stream")
        parameters = {each.get("name"): each.get("value") for each in stream}
        async with cls.connect(server, stream.get("url"), **parameters) as call:
            call.id, call._action = stream.get("url").rpartition("/")[2], verb.get("action")
            yield call

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, server, url, **parameters):
        """Only the socket, as for TwiML that somebody else wrote."""
        assert url.startswith("wss://") and "?" not in url
        path = url.removeprefix(TWILIO_URL.replace("https", "wss"))
        options = {"additional_headers": twilio_signature(url), "compression": None}
        async with open_socket(server, path, **options) as socket:
            call = cls(server, None, socket)
            call.is_answered, call._sequence = True, 0
            connected = {"event": "connected", "protocol": "Call", "version": "1.0.0"}
            await socket.send(json.dumps(connected))
            start = {
                "streamSid": cls._STREAM_SID,
                "accountSid": "AC" + "3" * 32,
                "callSid": cls._CALL_SID,
                "tracks": ["inbound"],
                "customParameters": parameters,
                "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
            }
            await call._send("start", start)
            async with call._reading():
                yield call

    async def press(self, digits):
        for digit in digits:
            await self._send("dtmf", {"track": "inbound_track", "digit": digit})

    async def stop(self):
        await self._send("stop", {"callSid": self._CALL_SID})

    async def _send(self, kind, body):
        self._sequence += 1
        event = {"event": kind, "sequenceNumber": str(self._sequence), kind: body}
        await self.socket.send(json.dumps(event | {"streamSid": self._STREAM_SID}))

    async def _send_frame(self, frame):
        place = {"chunk": str(self._sequence), "timestamp": str(self._sequence * 20)}
        payload = base64.b64encode(frame).decode()
        await self._send("media", {"track": "inbound", "payload": payload, **place})

    async def _return_mark(self, name):
        await self._send("mark", {"name": name})

    async def _on_message(self, message):
        event = json.loads(message)
        assert event["streamSid"] == self._STREAM_SID
        match event:
            case {"event": "media", "media": {"payload": payload}}:
                self.queue.append(base64.b64decode(payload))
            case {"event": "mark", "mark": {"name": str(name)}}:
                self.queue.append(name)
            case {"event": "clear"}:
                cleared, self.queue = self.queue, deque()
                for name in (entry for entry in cleared if isinstance(entry, str)):
                    await self._return_mark(name)
                self.clears += 1
            case other:
                raise AssertionError(other)

    async def _ask_outcome(self):
        [verb] = await post_as_twilio(self.server, self._action, {"CallSid": self._CALL_SID})
        if verb.tag == "Hangup":
            return ("hangup",)
        [noun] = self._dial = verb
        assert verb.tag == "Dial"
        return ("transfer", {"Number": "tel:", "Sip": ""}[noun.tag] + noun.text)

    async def target_answers(self):
        [noun] = self._dial
        assert noun.get("statusCallbackEvent") == "answered"
        await post_as_twilio(self.server, noun.get("statusCallback"), {"CallStatus": "in-progress"})

    @contextlib.asynccontextmanager
    async def unanswered(self):
        form = {"CallStatus": "in-progress", "DialCallStatus": "no-answer"}
        [verb] = await post_as_twilio(self.server, self._dial.get("action"), form)
        if verb.tag == "Hangup":
            yield None
            return
        async with self._follow(self.server, verb) as call:
            yield call


class Webhooks:
    """Takes what the `openai` SDK verifies, after answering with each status of `failures`."""

    def __init__(self):
        self.flags = ()
        self.failures = []
        self.ids = []
        self._events = asyncio.Queue()
        self._client = openai.OpenAI(api_key="unused", webhook_secret=WEBHOOK_SECRET)

    async def next(self):
        return await asyncio.wait_for(self._events.get(), DEADLINE_S)

    async def handle(self, request):
        body = await request.read()
        event = self._client.webhooks.unwrap(body, request.headers)
        type(event).model_validate_json(body, strict=True)
        self.ids.append(request.headers["webhook-id"])
        if self.failures:
            return web.Response(status=self.failures.pop(0))
        self._events.put_nowait(event)
        return web.Response()


@contextlib.asynccontextmanager
async def webhook_receiver():
    """Give the server its `flags`."""
    webhooks, app = Webhooks(), web.Application()
    app.router.add_post("/hook/", webhooks.handle)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/hook/"
        webhooks.flags = ("--webhook-url", url, "--webhook-secret", WEBHOOK_SECRET)
        yield webhooks
    finally:
        await runner.cleanup()
