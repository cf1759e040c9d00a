"""One session on vLLM-Omni's duplex socket.

It is only ever sent units, playback acks, heartbeats and a close. A commit there replays the
turn's tail into the next turn, and a cancel wipes the model's context.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import orjson
import pybase64
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, decode, encode
from antiphon_engine.contract.errors import BackendError, StartupError, for_log
from antiphon_engine.contract.tracing import trace_headers
from antiphon_engine.minicpm.context import ContextWindow
from antiphon_engine.minicpm.media import ReferenceVoice
from antiphon_engine.minicpm.units import Unit

log = logging.getLogger(__name__)

OUTPUT_RATE_HZ = 24_000
OPEN_TIMEOUT_S = 30.0
SEND_TIMEOUT_S = 15.0
CLOSE_TIMEOUT_S = 5.0
HEARTBEAT_S = 30.0
_MAX_EVENT_BYTES = 16 << 20
_MAX_UNREAD_EVENTS = 256
_SOCKET_ERRORS = (OSError, TimeoutError, WebSocketException)


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    http_url: str
    socket_url: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        """The address that a URL stands for.

        Takes the server's root, its `/v1`, or the socket's own URL.
        """
        try:
            parts = urlsplit(url)
            has_host = bool(parts.hostname) and parts.port != 0
            usable = has_host and parts.scheme in ("ws", "wss", "http", "https")
        except ValueError:
            usable = False
        if not usable:
            raise StartupError("--omni-url is not a usable URL. Give one like ws://127.0.0.1:8099.")
        path = parts.path.rstrip("/").removesuffix("/realtime").removesuffix("/duplex")
        secure = "s" if parts.scheme in ("wss", "https") else ""
        root = f"{secure}://{parts.netloc}{path.removesuffix('/v1')}"
        host = parts.netloc.rpartition("@")[2]
        return cls(host, f"http{root}", f"ws{root}/v1/realtime?duplex=1&autostart=0")


@dataclass(frozen=True, slots=True)
class Listened:
    ends_turn: bool
    """The model began a reply, and ended it with no sound."""


@dataclass(frozen=True, slots=True)
class SpeechBegan:
    response_id: str


@dataclass(frozen=True, slots=True)
class Spoke:
    text: str
    samples: Pcm


@dataclass(frozen=True, slots=True)
class SpeechEnded:
    hit_limit: bool


UpstreamEvent: TypeAlias = Listened | SpeechBegan | Spoke | SpeechEnded


class Upstream:
    """One session on a vLLM-Omni server.

    Raises `BackendError` once the session is lost. Always `aclose` it, to free its slot.
    """

    def __init__(self, address: Address, on_event: Callable[[], None] = lambda: None) -> None:
        self._address = address
        self._on_event = on_event
        self._socket: ClientConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._events: asyncio.Queue[UpstreamEvent | BackendError] = asyncio.Queue(
            _MAX_UNREAD_EVENTS
        )
        self._sent_ahead = 0
        self._unpaired_audio = NO_SAMPLES
        self._hit_limit = False

    async def open(
        self, model: str, instructions: str, voice: ReferenceVoice, window: ContextWindow
    ) -> None:
        session = {
            "model": model,
            "modalities": ["audio", "text"],
            "instructions": instructions or None,
            "ref_audio": voice.uri,
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "sample_rate_hz": LISTEN_RATE_HZ,
            "turn_detection": None,
            "overlap_policy": "listen_only",
            "extra_body": {
                "auto_response": True,
                "sliding_window_mode": "basic",
                "basic_window_high_tokens": window.high_tokens,
                "basic_window_low_tokens": window.low_tokens,
            },
        }
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                self._socket = await connect(
                    self._address.socket_url,
                    additional_headers=trace_headers(),
                    compression=None,
                    proxy=None,
                    max_size=_MAX_EVENT_BYTES,
                    close_timeout=1,
                )
                await self._send({"type": "session.update", "session": session})
                answer = orjson.loads(await self._socket.recv())
        except (*_SOCKET_ERRORS, orjson.JSONDecodeError) as error:
            log.warning("Cannot open a session on vLLM-Omni at %s: %r", self._address.host, error)
            raise BackendError("upstream_unavailable", "vLLM-Omni cannot be reached.") from error
        if answer.get("type") == "error":
            raise _reported(answer)
        if "capabilities" not in answer.get("session", ()):
            raise BackendError("upstream_error", "The server is not vLLM-Omni in duplex mode.")
        self._reader = asyncio.create_task(self._read(self._socket))

    async def aclose(self) -> None:
        """End the session upstream.

        A socket that merely drops keeps its slot for 30 s, in case it resumes.
        """
        if self._reader is not None:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        if self._socket is None:
            return
        with suppress(*_SOCKET_ERRORS, BackendError):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await self._send({"type": "session.close"})
                async for _ in self._socket:  # Upstream hangs up once the slot is free.
                    pass
        self._socket.transport.abort()

    def poll(self) -> UpstreamEvent | None:
        event = None if self._events.empty() else self._events.get_nowait()
        if isinstance(event, BackendError):
            raise event
        return event

    async def send_unit(self, unit: Unit) -> None:
        """Send a unit, or the rest of it after `send_ahead`."""
        rest, self._sent_ahead = unit.samples[self._sent_ahead :], 0
        await self._append(rest, unit.images)

    async def send_ahead(self, lead_in: Pcm) -> None:
        """Have upstream hold the first samples of the next unit."""
        if len(lead_in) and not self._sent_ahead:
            self._sent_ahead = len(lead_in)
            await self._append(lead_in)

    async def take_back(self) -> None:
        """Undo `send_ahead`, because some other unit comes next."""
        if self._sent_ahead:
            self._sent_ahead = 0
            await self._send({"type": "input_audio_buffer.clear"})

    async def acknowledge(self, response_id: str, samples: int) -> None:
        played_ms = samples * 1000 // OUTPUT_RATE_HZ
        await self._send(
            {"type": "playback.ack", "response_id": response_id, "played_ms": played_ms}
        )

    async def _append(self, samples: Pcm, images: tuple[str, ...] = ()) -> None:
        audio = pybase64.b64encode_as_string(encode(samples, "audio/pcm"))
        frames = {"video_frames": images} if images else {}
        await self._send({"type": "input_audio_buffer.append", "audio": audio, **frames})

    async def _send(self, event: dict[str, Any]) -> None:
        assert self._socket is not None
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._socket.send(orjson.dumps(event), text=True)
        except _SOCKET_ERRORS as error:
            raise _lost() from error

    async def _read(self, socket: ClientConnection) -> None:
        try:
            while True:
                if event := self._translate(orjson.loads(await self._receive(socket))):
                    await self._events.put(event)
                    self._on_event()
        except BackendError as error:
            failure = error
        except _SOCKET_ERRORS:
            failure = _lost()
        except (ValueError, LookupError, TypeError):
            failure = BackendError("upstream_error", "vLLM-Omni sent an unreadable event.")
        await self._events.put(failure)
        self._on_event()

    async def _receive(self, socket: ClientConnection) -> bytes:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    return await socket.recv(decode=False)
            await self._send({"type": "session.heartbeat"})

    def _translate(self, event: dict[str, Any]) -> UpstreamEvent | None:
        match event["type"]:
            case "response.listen" if event.get("response_id"):
                # Upstream ends a reply that has run on silence for 64 s.
                self._hit_limit = True
            case "response.listen":
                metadata = event.get("response", {}).get("metadata") or {}
                return Listened(metadata.get("reason") == "model_turn_completed_without_output")
            case "response.created":
                self._hit_limit = False
                return SpeechBegan(event["response"]["id"])
            case "response.output_audio.delta":
                self._unpaired_audio = decode(pybase64.b64decode(event["delta"]), "audio/pcm")
            case "response.output_audio_transcript.delta":
                # One of these follows every audio delta, even if it is empty.
                samples, self._unpaired_audio = self._unpaired_audio, NO_SAMPLES
                return Spoke(event["delta"], samples)
            case "response.done":
                return SpeechEnded(self._hit_limit)
            case "session.closed" | "session.expired":
                log.warning("vLLM-Omni ended the session: %s", for_log(str(event.get("reason"))))
                raise BackendError("upstream_lost", "vLLM-Omni ended the session.")
            # A refused ack leaves the session sound: upstream only notes acks in a ledger.
            case "error" if not _error_details(event)[0].startswith("playback_"):
                raise _reported(event)
        return None


def _lost() -> BackendError:
    return BackendError("upstream_lost", "The connection to vLLM-Omni was lost.")


def _error_details(event: dict[str, Any]) -> tuple[str, str]:
    """The code and the message, which come nested or flat."""
    error = event.get("error")
    if isinstance(error, dict):
        return str(error.get("code")), str(error.get("message"))
    return str(event.get("code")), str(error)


def _reported(event: dict[str, Any]) -> BackendError:
    code, message = _error_details(event)
    if code == "resource_exhausted":
        return BackendError("upstream_full", "vLLM-Omni has no free session. Try again shortly.")
    log.warning("vLLM-Omni reported %s", for_log(code))
    # Its message may quote the conversation.
    log.debug("vLLM-Omni said: %s", for_log(message))
    return BackendError("upstream_error", "vLLM-Omni failed. Its own log has the reason.")
