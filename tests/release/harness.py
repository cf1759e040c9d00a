"""Reaches Antiphon only as its users do, so that these tests also run on the released commit."""

import base64
import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import soundfile
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.paths import FIXTURES

ANTIPHON = [sys.executable, "-m", "antiphon_server"]
FILES = Path(__file__).parent / "files"
SPEECH = FIXTURES / "capital.wav"
TRANSCRIPTION = "conversation.item.input_audio_transcription"
KEY = "released-key"
DEADLINE_S = 90

# Their values differ between runs, or are wording and estimates that may be improved.
_FREE_TEXT = re.compile(r"(.*_)?(id|token)|message|delta|text|transcript|arguments|value|error")
_EXACT_NUMBERS = re.compile(r"session\..*|.*(index|played_ms|committed_ms|rate_hz|epoch)")


def facts(label, value, path=""):
    """A line for each field of a JSON value. A null says only that the field is there."""
    if isinstance(value, dict) and value:
        prefix = f"{path}." if path else ""
        return {fact for key in value for fact in facts(label, value[key], prefix + key)}
    if isinstance(value, list) and value:
        return {fact for entry in value for fact in facts(label, entry, f"{path}[]")}
    if value in (None, [], {}):
        return {f"{label}: {path}"}
    if type(value) is str and _FREE_TEXT.fullmatch(path.rpartition(".")[2]):
        return {f"{label}: {path} = <text>"}
    if type(value) in (int, float) and not _EXACT_NUMBERS.fullmatch(path):
        return {f"{label}: {path} = <number>"}
    return {f"{label}: {path} = {json.dumps(value)}"}


def speech_pcm(rate_hz=24_000):
    return soxr.resample(*soundfile.read(SPEECH, dtype="int16"), rate_hz).tobytes()


class Caller:
    def __init__(self, socket):
        self.socket = socket
        self.events = []

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        self.events.append(json.loads(self.socket.recv(DEADLINE_S)))
        return self.events[-1]

    def until(self, kind):
        while (event := self.receive())["type"] != kind:
            assert event["type"] != "error", event
        return event

    def ask(self, kind, answer, **fields):
        self.send(kind, **fields)
        return self.until(answer)

    def update(self, **session):
        return self.ask("session.update", "session.updated", session=session)

    def say(self, data, **fields):
        self.send("input_audio_buffer.append", audio=base64.b64encode(data).decode(), **fields)

    def type(self, text, **fields):
        content = [{"type": "input_text", "text": text}]
        item = {"type": "message", "role": "user", "content": content, **fields}
        return self.ask("conversation.item.create", "conversation.item.done", item=item)["item"]

    def respond(self, **response):
        return self.ask("response.create", "response.done", response=response)["response"]

    def close_code(self):
        """Reads on until the server closes the socket."""
        with contextlib.suppress(ConnectionClosed):
            while True:
                self.receive()
        return self.socket.close_code

    def facts(self):
        return {fact for event in self.events for fact in facts(event["type"], event)}


@dataclasses.dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: list

    @contextlib.contextmanager
    def call(self, query="", key=KEY, **options):
        url = f"{self.url.replace('http', 'ws', 1)}/v1/realtime?{query}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options |= {"proxy": None, "max_queue": None, "open_timeout": DEADLINE_S}
        with connect(url, additional_headers=headers, **options) as socket:
            yield Caller(socket)

    def request(self, method, path, key=KEY, headers=(), **options):
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        # Loading certificates would take longer than the request.
        options |= {"trust_env": False, "verify": False, "timeout": DEADLINE_S}
        return httpx.request(method, self.url + path, headers=headers, **options)

    def upload(self, data, **fields):
        files = {"file": ("audio", data)}
        return self.request("POST", "/v1/audio/transcriptions", files=files, data=fields)


def variables(**settings):
    return {f"ANTIPHON_{name.upper()}": str(value) for name, value in settings.items()}


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def child(*argv, env=None):
    command, env = [*ANTIPHON, *map(str, argv)], os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE_S)


@contextlib.contextmanager
def serve(*argv, env=None):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([*ANTIPHON, "serve", *argv], env=os.environ | (env or {}), **options)
    log = []
    follower = threading.Thread(target=log.extend, args=[process.stdout], daemon=True)
    try:
        for line in process.stdout:
            log.append(line)
            if ready := re.search(r"Ready for .* open (http://[^\s\"]+)", line):
                break
        else:
            raise AssertionError("the server did not start:\n" + "".join(log))
        follower.start()
        yield Server(ready[1], process, log)
    finally:
        process.terminate()
        try:
            process.wait(DEADLINE_S)
        finally:
            process.kill()
