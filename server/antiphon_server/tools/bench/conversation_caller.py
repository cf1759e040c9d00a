"""A caller who says a sentence, plays the whole spoken reply in real time, and speaks again."""

import random
import time
from dataclasses import dataclass

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.client import ClientError, Event, Session
from antiphon_server.client_socket.errors import error_in
from antiphon_server.tools import event_names as names
from antiphon_server.tools.bench.caller import RATES_HZ, TURN_TIMEOUT_S, Caller, Timings, Workload

PLAYER_BUFFER_MS = 100
_BYTES_PER_S = 2 * RATES_HZ["openai"]
# The silence wait is timed too, and a longer chunk would round it further up.
_CHUNK_MS = 40
_CHUNK_BYTES = _BYTES_PER_S * _CHUNK_MS // 1000
_SILENCE = bytes(_CHUNK_BYTES)
_PAUSE_CHUNKS = (5, 20)
_SPEECH_SHARE_OF_PEAK = 0.05
_REPLY_TIMEOUT_S = 2 * TURN_TIMEOUT_S


def as_sentence(clip: Pcm) -> bytes:
    """Whole chunks that end where the speech does, since the clock starts there. Empty if mute."""
    level = np.abs(clip.astype(np.int32))
    loud = np.flatnonzero(level > _SPEECH_SHARE_OF_PEAK * level.max(initial=0))
    speech = clip[: loud[-1] + 1].tobytes() if len(loud) else b""
    return bytes(-len(speech) % _CHUNK_BYTES) + speech


def conversation_settings(load: Workload, rng: random.Random) -> Event:
    # Callers differ after the shared words, so that a chat server cannot cache one prompt for all.
    own = f"You take calls for branch {rng.randrange(2000)}. Keep answers short."
    return {
        "instructions": "rule " * load.prompt_words + own,
        "max_output_tokens": load.reply_tokens,
    }


@dataclass(slots=True)
class _Player:
    """Plays one reply, from a moment after its first audio."""

    first_audio_s: float
    ends_s: float
    audio_s: float = 0.0
    stalled: bool = False

    def add(self, audio_s: float, now_s: float) -> None:
        self.stalled |= now_s > self.ends_s
        self.ends_s = max(self.ends_s, now_s) + audio_s
        self.audio_s += audio_s


class ConversationCaller(Caller):
    def __init__(
        self, session: Session, load: Workload, timings: Timings, rng: random.Random
    ) -> None:
        super().__init__(load, timings, rng)
        self._session = session
        self._speech_ended_s: float | None = None
        """Set while the caller waits for an answer."""
        self._transcribed_s = 0.0
        self._player: _Player | None = None
        self._reply_ends_s = 0.0

    async def talk(self, end_s: float) -> None:
        while True:
            for _ in range(self._rng.randint(*_PAUSE_CHUNKS)):
                await self._keep_quiet()
            sentence = self._rng.choice(self._load.sentences)
            await self._send_speech(
                sentence[start : start + _CHUNK_BYTES]
                for start in range(0, len(sentence), _CHUNK_BYTES)
            )
            await self._finish_turn()
            if self._due_s >= end_s:
                break

    async def listen(self) -> None:
        async for event in self._session:
            self._note(event, time.monotonic())

    async def _append(self, chunk: bytes) -> None:
        await self._session.stream(chunk)

    async def _finish_turn(self) -> None:
        self._speech_ended_s = self._due_s
        if not self._load.server_vad:
            await self._session.commit()
            await self._session.send({"type": "response.create"})
        give_up_s = self._due_s + _REPLY_TIMEOUT_S
        while self._speech_ended_s is not None:
            if self._due_s > give_up_s:
                message = f"A turn had no whole spoken reply within {_REPLY_TIMEOUT_S:g} s."
                raise ClientError("timeout", message)
            await self._keep_quiet()
        while self._due_s < self._reply_ends_s:
            await self._keep_quiet()

    async def _keep_quiet(self) -> None:
        """Say nothing for one chunk. A caller who commits its own turns sends no audio."""
        if self._load.server_vad:
            await self._send_when_due(_SILENCE)
        else:
            await self._let_pass(_CHUNK_MS / 1000)

    def _note(self, event: Event, now_s: float) -> None:
        match event["type"]:
            case names.REPLY_AUDIO:
                self._player = self._player or _Player(now_s, now_s + PLAYER_BUFFER_MS / 1000)
                self._player.add(len(event["delta"]) * 3 / 4 / _BYTES_PER_S, now_s)
            case names.TRANSCRIPT_DONE:
                self._transcribed_s = now_s
            case "response.done":
                self._end_reply(event["response"])
            case names.TRANSCRIPT_FAILED | "error":
                raise error_in(event)

    def _end_reply(self, response: Event) -> None:
        player, self._player = self._player, None
        ended_s = self._speech_ended_s
        if response["status"] == "failed":
            raise error_in(response["status_details"])
        # A pause within the sentence can draw a reply, which is not the one that is waited for.
        if ended_s is None or response["status"] == "cancelled":
            return
        if player is None:
            raise ClientError("no_audio", "A reply had no audio.")
        if player.first_audio_s < ended_s:
            return
        if self._transcribed_s > ended_s:
            self._timings.transcript_ms.append((self._transcribed_s - ended_s) * 1000)
        self._timings.first_audio_ms.append((player.first_audio_s - ended_s) * 1000)
        self._timings.reply_ms.append(player.audio_s * 1000)
        self._timings.stalled_replies += player.stalled
        self._speech_ended_s, self._reply_ends_s = None, player.ends_s
