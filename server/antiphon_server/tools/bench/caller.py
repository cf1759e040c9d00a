"""One caller, who says turns of 4 to 12 s in real time and times each answer."""

import asyncio
import contextlib
import math
import random
import time
from dataclasses import dataclass, field

from antiphon_server.client import ClientError, Event, Session, connect
from antiphon_server.client_socket.errors import error_in
from antiphon_server.tools import event_names as names

CHUNK_MS = 80
RATE_HZ = 24_000
CHUNK_BYTES = 2 * RATE_HZ * CHUNK_MS // 1000
SILENCE_WAIT_MS = 500
TURN_TIMEOUT_S = 15.0
_CHUNK_S = CHUNK_MS / 1000
_TURN_S = (4.0, 12.0)
_RAMP_S = 4.0
# The detector's score takes a few frames to fall after the last word.
_GAP_CHUNKS = math.ceil((SILENCE_WAIT_MS + 200) / CHUNK_MS)
_SILENCE = bytes(CHUNK_BYTES)
_MAX_REPLY_TOKENS = 48


@dataclass(frozen=True, slots=True)
class Load:
    url: str
    api_key: str | None = field(repr=False)
    speech: bytes = field(repr=False)
    """PCM at `RATE_HZ`, a whole number of chunks long."""
    seconds: float
    server_vad: bool
    replies: bool


@dataclass(slots=True)
class Timings:
    transcript_ms: list[float] = field(default_factory=list)
    first_audio_ms: list[float] = field(default_factory=list)
    send_lag_ms: list[float] = field(default_factory=list)
    """For each turn, how late its last chunk left: the load generator's share of the wait."""
    failure: str | None = None


async def call(load: Load, seed: int) -> Timings:
    timings, rng = Timings(), random.Random(seed)
    end_s = time.monotonic() + load.seconds
    await asyncio.sleep(rng.uniform(0, min(_RAMP_S, load.seconds / 6)))
    try:
        async with (
            connect(
                load.url, api_key=load.api_key, settings=settings_for(load), resume_timeout_s=0
            ) as session,
            asyncio.timeout(load.seconds + 3 * TURN_TIMEOUT_S),
            asyncio.TaskGroup() as tasks,
        ):
            caller = _Caller(session, load, timings, rng)
            listening = tasks.create_task(caller.listen())
            await caller.talk(end_s)
            listening.cancel()
    except* ClientError as errors:
        timings.failure = str(errors.exceptions[0])
    except* TimeoutError:
        timings.failure = "The server fell far behind the audio."
    return timings


def settings_for(load: Load) -> Event:
    detection = {"type": "server_vad", "silence_duration_ms": SILENCE_WAIT_MS}
    audio = {"input": {"turn_detection": detection if load.server_vad else None}}
    if load.replies:
        return {"type": "realtime", "audio": audio, "max_output_tokens": _MAX_REPLY_TOKENS}
    return {"type": "transcription", "audio": audio}


class _Caller:
    def __init__(self, session: Session, load: Load, timings: Timings, rng: random.Random) -> None:
        self._session = session
        self._load = load
        self._timings = timings
        self._rng = rng
        self._first_chunk_s = self._due_s = time.monotonic()
        self._open_turns: dict[str, float] = {}
        """When each turn that awaits its transcript ended."""
        self._unanswered_since_s: float | None = None
        self._awaits_reply = False
        self._heartbeats_out = 0
        self._progress = asyncio.Event()

    async def talk(self, end_s: float) -> None:
        shortest_s = min(_TURN_S[0], self._load.seconds / 2)
        while True:
            await self._say(max(shortest_s, min(end_s - self._due_s, self._rng.uniform(*_TURN_S))))
            await (self._fall_silent() if self._load.server_vad else self._commit())
            if end_s - self._due_s < shortest_s:
                break
        await self._settle()
        if not self._timings.transcript_ms:
            raise ClientError("no_turns", "The server found no speech in the audio.")

    async def listen(self) -> None:
        async for event in self._session:
            self._note(event, time.monotonic())
            self._progress.set()

    async def _say(self, seconds: float) -> None:
        speech = self._load.speech
        for index in range(max(1, int(seconds / _CHUNK_S))):
            start = index * CHUNK_BYTES % len(speech)
            await self._send(speech[start : start + CHUNK_BYTES])
        self._timings.send_lag_ms.append(max(0, time.monotonic() - self._due_s) * 1000)

    async def _send(self, chunk: bytes) -> None:
        self._due_s += _CHUNK_S
        await asyncio.sleep(self._due_s - time.monotonic())
        await self._session.stream(chunk)
        if self._open_turns and self._due_s - min(self._open_turns.values()) > TURN_TIMEOUT_S:
            raise _too_slow()

    async def _commit(self) -> None:
        await self._session.commit()
        if self._load.replies:
            await self._session.send({"type": "response.create"})
        await self._settle()
        self._due_s = time.monotonic()

    async def _fall_silent(self) -> None:
        """The microphone stays open, so the audio's clock and the wall's never part."""
        for _ in range(_GAP_CHUNKS):
            await self._send(_SILENCE)
        if self._load.replies:
            await self._send_heartbeat()
            give_up_s = self._due_s + 2 * TURN_TIMEOUT_S
            while self._waiting:
                await self._send(_SILENCE)
                if self._due_s > give_up_s:
                    raise _too_slow()

    @property
    def _waiting(self) -> bool:
        return bool(self._heartbeats_out or self._open_turns or self._awaits_reply)

    async def _send_heartbeat(self) -> None:
        """Once it is answered, every turn in the audio so far has been announced."""
        self._heartbeats_out += 1
        await self._session.send({"type": "session.heartbeat"})

    async def _settle(self) -> None:
        await self._send_heartbeat()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TURN_TIMEOUT_S * (2 if self._load.replies else 1)):
                while self._waiting:
                    self._progress.clear()
                    await self._progress.wait()
        if self._waiting:
            raise _too_slow()

    def _note(self, event: Event, now_s: float) -> None:
        match event["type"]:
            case names.SPEECH_STOPPED:
                chunks = math.ceil(event["audio_end_ms"] / CHUNK_MS)
                self._end_turn(event["item_id"], self._first_chunk_s + chunks * _CHUNK_S)
            case names.COMMITTED if not self._load.server_vad:
                self._end_turn(event["item_id"], self._due_s)
            case names.TRANSCRIPT_DONE if event["item_id"] in self._open_turns:
                ended_s = self._open_turns.pop(event["item_id"])
                self._timings.transcript_ms.append((now_s - ended_s) * 1000)
            case names.REPLY_AUDIO if self._unanswered_since_s is not None:
                self._timings.first_audio_ms.append((now_s - self._unanswered_since_s) * 1000)
                self._unanswered_since_s = None
            case "response.done" if event["response"]["status"] == "failed":
                raise error_in(event["response"]["status_details"])
            case "response.done" | "response.listen":
                self._awaits_reply, self._unanswered_since_s = False, None
            case "session.heartbeat_ack":
                self._heartbeats_out -= 1
            case names.TRANSCRIPT_FAILED | "error":
                raise error_in(event)

    def _end_turn(self, item_id: str, ended_s: float) -> None:
        self._open_turns[item_id] = ended_s
        if self._load.replies:
            self._awaits_reply, self._unanswered_since_s = True, ended_s


def _too_slow() -> ClientError:
    return ClientError("timeout", f"A turn had no answer within {TURN_TIMEOUT_S:g} s.")
