"""A scriptable OpenAI-compatible chat and speech server, for `--llm-url` and `--tts-url` tests.

    with Backend() as backend:
        backend.replies += [Reply("Paris."), Reply(calls=[Call("weather", '{"city": "Paris"}')])]
        ...  # point the product at backend.url
        assert backend.chat_requests[0]["messages"][-1]["role"] == "user"
        backend.wait_until(lambda: backend.open_connections == 0)

Each request takes the next of `replies` or `speeches`, or else `default_reply` or `default_speech`.
A token is a word with the space before it. Like vLLM, the server obeys `max_tokens`, refuses a
prompt that fills `max_model_len`, and stops a reply there. The product's trial requests get
`trial_reply`, and are recorded apart.
"""

import asyncio
import itertools
import json
import re
import select
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from antiphon_engine.remote.chat import TRIAL_PROMPT

MODEL = "scripted"
SPEECH_RATE_HZ = 24_000


@dataclass
class Call:
    name: str
    arguments: str = "{}"
    call_id: str | None = None


@dataclass
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    """Follow the text, with their arguments in several pieces."""
    delay_s: float = 0.0
    """Before each token."""
    endless: bool = False
    """Repeat the text until the client leaves."""
    stall_after: int | None = None
    """Go quiet after this many tokens, until the client leaves or `Backend.release` is called."""
    drop_after: int | None = None
    """Cut the connection after this many tokens."""
    status: int = 200
    """With any other status, `text` is the error's message."""
    events: Sequence[dict | str] | None = None
    """Send exactly these as the stream's `data:` lines."""
    finish_reason: str | None = None
    headers: dict = field(default_factory=dict)
    """Of an error."""
    hangs_up: bool = False
    """Close the connection with no answer, as a server does that has given up keeping it."""


@dataclass
class Speech:
    """A tone whose length follows the text."""

    seconds_per_word: float = 0.25
    chunk_s: float = 0.08
    delays_s: Sequence[float] = ()
    """The wait before each of the first chunks."""
    stall_after: int | None = None
    drop_after: int | None = None
    status: int = 200
    error: str = "Scripted failure."
    rate_hz: int = SPEECH_RATE_HZ
    """The model's own. Only an answer in `wav` says what it is."""
    chunks: Sequence[bytes] | None = None
    """Send exactly these, whatever format was asked for."""
    content_type: str | None = None


def tone(seconds, rate_hz=SPEECH_RATE_HZ):
    times = np.arange(round(seconds * rate_hz)) / rate_hz
    return (8000 * np.sin(2 * np.pi * 220 * times)).astype("<i2")


def wav_header(rate_hz, data_bytes=0xFFFFFFFF):
    """For 16-bit mono. By default it has no length, like that of a stream."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate_hz, 2 * rate_hz, 2, 16)
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + layout + b"data" + struct.pack("<I", data_bytes)


def tokens_of(text):
    return re.findall(r"\s*\S+", text)


class Backend:
    def __init__(self, *, max_model_len=None, api_key=None, publishes_limit=True):
        self.max_model_len = max_model_len
        self.publishes_limit = publishes_limit
        self.api_key = api_key
        self.owned_by = "tests"
        self.replies: list[Reply] = []
        self.speeches: list[Speech] = []
        self.default_reply: Reply | Callable[[dict], Reply] = Reply("Hello there. How can I help?")
        self.trial_reply: Reply | Callable[[dict], Reply] = Reply("OK")
        self.trial_requests: list[dict] = []
        self.default_speech = Speech()
        self.chat_requests: list[dict] = []
        self.speech_requests: list[dict] = []
        self.request_headers: list[tuple[str, dict]] = []
        """The path of each POST, and its headers in lower case."""
        self.accepted_connections = 0
        self.open_connections = 0
        """Sockets that are open, idle ones included."""
        self.open_requests = 0
        self._changed = threading.Condition()
        self._released = threading.Event()
        self._closing = threading.Event()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.backend = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.05,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def release(self):
        """End every stall, now and later."""
        self._released.set()

    def wait_until(self, condition, timeout_s=30):
        """Block until a condition on the requests or the counts holds."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout_s), (
                f"still waiting, with {self.open_connections} connections, "
                f"{self.open_requests} open requests and {len(self.chat_requests)} chats so far"
            )

    async def until(self, condition, timeout_s=30):
        await asyncio.to_thread(self.wait_until, condition, timeout_s)

    def _count(self, connections=0, requests=0):
        with self._changed:
            self.accepted_connections += connections > 0
            self.open_connections += connections
            self.open_requests += requests
            self._changed.notify_all()

    def _take(self, body, record, script, default):
        with self._changed:
            record.append(body)
            self._changed.notify_all()
            chosen = script.pop(0) if script else default
        return chosen(body) if callable(chosen) else chosen


def _is_trial(body):
    return body.get("messages") == [{"role": "user", "content": TRIAL_PROMPT}]


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.backend = self.server.backend
        self.backend._count(connections=1)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self.backend._count(connections=-1)

    def handle_one_request(self):
        """A kept connection must not outlive its server."""
        while not select.select([self.connection], [], [], 0.05)[0]:
            if self.backend._closing.is_set():
                raise ConnectionResetError
        super().handle_one_request()

    def do_GET(self):
        if not self._admitted("/v1/models"):
            return
        model = {"id": MODEL, "object": "model", "owned_by": self.backend.owned_by}
        if self.backend.max_model_len and self.backend.publishes_limit:
            model["max_model_len"] = self.backend.max_model_len
        self._send_json(200, {"object": "list", "data": [model]})

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError
        body = json.loads(data)
        if not self._admitted("/v1/chat/completions", "/v1/audio/speech"):
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        if not _is_trial(body):
            self.backend.request_headers.append((self.path, headers))
        self.backend._count(requests=1)
        try:
            (self._speak if self.path.endswith("speech") else self._chat)(body)
        finally:
            self.backend._count(requests=-1)

    def _admitted(self, *paths):
        key = self.backend.api_key
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self._send_error(401, "Incorrect API key.")
        elif self.path not in paths:
            self._send_error(404, "Not found.")
        else:
            return True
        return False

    def _chat(self, body):
        backend = self.backend
        script = (backend.chat_requests, backend.replies, backend.default_reply)
        if _is_trial(body):
            script = (backend.trial_requests, [], backend.trial_reply)
        reply = backend._take(body, *script)
        if reply.hangs_up:
            raise ConnectionAbortedError
        if reply.status != 200:
            return self._send_error(reply.status, reply.text or "Scripted failure.", reply.headers)
        prompt_tokens = sum(len(tokens_of(m.get("content") or "")) for m in body["messages"])
        limit = backend.max_model_len
        if limit and prompt_tokens >= limit:
            return self._send_error(
                400,
                f"This model's maximum context length is {limit} tokens. "
                f"However, your request has {prompt_tokens} input tokens.",
            )
        caps = [body.get("max_tokens"), body.get("max_completion_tokens")]
        caps.append(limit and limit - prompt_tokens)
        events = reply.events
        if events is None:
            cap = min(filter(None, caps), default=None)
            events = _chat_events(reply, prompt_tokens, cap, body.get("stream_options") or {})
        lines = (f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode() for e in events)
        return self._stream("text/event-stream", lines, reply, itertools.repeat(reply.delay_s))

    def _speak(self, body):
        backend = self.backend
        speech = backend._take(
            body, backend.speech_requests, backend.speeches, backend.default_speech
        )
        if speech.status != 200:
            return self._send_error(speech.status, speech.error)
        rate_hz, audio_format = speech.rate_hz, body["response_format"]
        seconds = len(tokens_of(body["input"])) * speech.seconds_per_word / body.get("speed", 1)
        data = tone(seconds, rate_hz).tobytes()
        size = round(2 * speech.chunk_s * rate_hz)
        chunks = [data[start : start + size] for start in range(0, len(data), size)]
        if speech.chunks is not None:
            chunks = speech.chunks
        elif audio_format == "wav":
            chunks[0] = wav_header(rate_hz) + chunks[0]
        content_type = speech.content_type or f"audio/{audio_format}"
        return self._stream(content_type, chunks, speech, iter(speech.delays_s))

    def _stream(self, content_type, chunks, script, delays_s):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for sent, chunk in enumerate(chunks):
            if sent == script.drop_after:
                raise ConnectionAbortedError
            while sent == script.stall_after and not self.backend._released.is_set():
                self._wait(0.05)
            self._wait(next(delays_s, 0))
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _wait(self, seconds):
        """A client sends nothing during a response, so a readable socket is a closed one."""
        if select.select([self.connection], [], [], seconds)[0] or self.backend._closing.is_set():
            raise ConnectionResetError

    def _send_error(self, status, message, headers=None):
        self._send_json(status, {"error": {"message": message, "code": status}}, headers)

    def _send_json(self, status, payload, headers=None):
        data = json.dumps(payload).encode()
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


_call_numbers = itertools.count(1)


def _deltas(reply):
    yield from ({"content": token} for token in tokens_of(reply.text))
    while reply.endless:
        yield from ({"content": token} for token in tokens_of(f" {reply.text}"))
    for index, call in enumerate(reply.calls):
        opening = {
            "index": index,
            "id": call.call_id or f"call_{next(_call_numbers)}",
            "type": "function",
            "function": {"name": call.name, "arguments": ""},
        }
        yield {"tool_calls": [opening]}
        for start in range(0, len(call.arguments), 6):
            piece = {"arguments": call.arguments[start : start + 6]}
            yield {"tool_calls": [{"index": index, "function": piece}]}


def _chat_events(reply, prompt_tokens, cap, options):
    emitted = 0
    reason = reply.finish_reason or ("tool_calls" if reply.calls else "stop")

    def event(choices, with_usage):
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": emitted}
        usage["total_tokens"] = prompt_tokens + emitted
        head = {"object": "chat.completion.chunk", "model": MODEL, "choices": choices}
        return head | {"usage": usage if with_usage else None}

    for delta in _deltas(reply):
        emitted += 1
        choice = {"index": 0, "delta": delta, "finish_reason": None}
        yield event([choice], options.get("continuous_usage_stats"))
        if emitted == cap:
            reason = "length"
            break
    yield event([{"index": 0, "delta": {}, "finish_reason": reason}], False)
    if options.get("include_usage"):
        yield event([], True)
    yield "[DONE]"
