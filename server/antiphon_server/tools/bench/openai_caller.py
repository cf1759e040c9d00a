"""A caller in OpenAI's dialect, who times each transcript and each reply."""

import asyncio
import contextlib
import math
import random
import time

from antiphon_server.client import ClientError, Event, Session
from antiphon_server.client_socket.errors import error_in
from antiphon_server.tools import event_names as names
from antiphon_server.tools.bench.caller import (
    CHUNK_MS,
    CHUNK_S,
    TURN_TIMEOUT_S,
    Caller,
    Timings,
    Workload,
    chunk_bytes,
    too_slow,
)

SILENCE_WAIT_MS = 500
# The detector's score takes a few frames to fall after the last word.
_GAP_CHUNKS = math.ceil((SILENCE_WAIT_MS + 200) / CHUNK_MS)
_SILENCE = bytes(chunk_bytes("openai"))
_MAX_REPLY_TOKENS = 48


def settings_for(load: Workload) -> Event:
    detection = {"type": "server_vad", "silence_duration_ms": SILENCE_WAIT_MS}
    audio = {"input": {"turn_detection": detection if load.server_vad else None}}
    if load.replies:
        return {"type": "realtime", "audio": audio, "max_output_tokens": _MAX_REPLY_TOKENS}
    return {"type": "transcription", "audio": audio}


class OpenAiCaller(Caller):
    def __init__(
        self, session: Session, load: Workload, timings: Timings, rng: random.Random
    ) -> None:
        super().__init__(load, timings, rng)
        self._session = session
        self._first_chunk_s = self._due_s
        self._open_turns: dict[str, float] = {}
        """When each turn that awaits its transcript ended."""
        self._unanswered_since_s: float | None = None
        self._awaits_reply = False
        self._heartbeats_out = 0
        self._progress = asyncio.Event()

    async def talk(self, end_s: float) -> None:
        await super().talk(end_s)
        await self._settle()
        if not self._timings.transcript_ms:
            raise ClientError("no_turns", "The server found no speech in the audio.")

    async def listen(self) -> None:
        async for event in self._session:
            self._note(event, time.monotonic())
            self._progress.set()

    async def _append(self, chunk: bytes) -> None:
        await self._session.stream(chunk)
        if self._open_turns and self._due_s - min(self._open_turns.values()) > TURN_TIMEOUT_S:
            raise too_slow()

    async def _finish_turn(self) -> None:
        await (self._fall_silent() if self._load.server_vad else self._commit())

    async def _commit(self) -> None:
        await self._session.commit()
        if self._load.replies:
            await self._session.send({"type": "response.create"})
        await self._settle()
        self._due_s = time.monotonic()

    async def _fall_silent(self) -> None:
        """Send silence.

        The microphone stays open, so the audio's clock and the wall's never part.
        """
        for _ in range(_GAP_CHUNKS):
            await self._send_when_due(_SILENCE)
        if self._load.replies:
            await self._send_heartbeat()
            give_up_s = self._due_s + 2 * TURN_TIMEOUT_S
            while self._waiting:
                await self._send_when_due(_SILENCE)
                if self._due_s > give_up_s:
                    raise too_slow()

    @property
    def _waiting(self) -> bool:
        return bool(self._heartbeats_out or self._open_turns or self._awaits_reply)

    async def _send_heartbeat(self) -> None:
        """Send a heartbeat.

        Once it is answered, every turn in the audio so far has been announced.
        """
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
            raise too_slow()

    def _note(self, event: Event, now_s: float) -> None:
        match event["type"]:
            case names.SPEECH_STOPPED:
                chunks = math.ceil(event["audio_end_ms"] / CHUNK_MS)
                self._end_turn(event["item_id"], self._first_chunk_s + chunks * CHUNK_S)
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
