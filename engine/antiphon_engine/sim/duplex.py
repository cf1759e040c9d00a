"""A duplex model in miniature: it takes audio in units of 1 s, and chooses to listen or speak."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import (
    Draft,
    Emit,
    EngineInfo,
    EngineSession,
    FunctionResult,
    Message,
    ReplyDeclined,
    ReplyRequest,
    SessionSetup,
    Turn,
    Usage,
)
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.contract.turn_audio import Pause, TurnAudio, VideoFrames
from antiphon_engine.sim.words import Word, WordFinder

UNIT_SAMPLES = LISTEN_RATE_HZ
# It answers only the end of a monologue.
_MAX_WORDS_KEPT = 200


class SimDuplex(Cascade):
    """A simulated duplex model. Its transcripts and its voice are the simulated cascade's."""

    @property
    def info(self) -> EngineInfo:
        info = super().info
        duplex = replace(info.models[0], name="sim-duplex", role="duplex")
        return replace(
            info,
            models=(duplex, *info.models[1:]),
            takes_images=True,
            gives_drafts=True,
            can_drop_turns=False,
            reads_text=False,
            takes_own_turns=True,
        )

    @asynccontextmanager
    async def open_session(
        self, emit: Emit, priority: Priority = LIVE
    ) -> AsyncIterator[EngineSession]:
        async with super().open_session(emit, priority) as inner:
            session = _DuplexSession(inner, emit)
            try:
                yield session
            finally:
                await session.aclose()


class _DuplexSession:
    def __init__(self, inner: EngineSession, emit: Emit) -> None:
        self._inner = inner
        self._emit = emit
        self._setup = SessionSetup()
        self._unanswered: list[tuple[str, str]] = []
        self._frames_seen = 0
        self._replies_asked_for = 0
        self._own_reply: asyncio.Task[None] | None = None
        self._own_reply_id = ""

    def configure(self, setup: SessionSetup) -> None:
        self._setup = setup

    async def listen(self, turn: Turn, audio: TurnAudio) -> None:
        units = TurnAudio()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._inner.listen(turn, units))
                await self._take_units(turn.turn_id, audio, units)
        except asyncio.CancelledError:
            self._unanswered = [heard for heard in self._unanswered if heard[0] != turn.turn_id]
            raise
        finally:
            audio.discard()

    async def respond(self, reply_id: str, request: ReplyRequest) -> None:
        newest = request.history[-1] if request.history else None
        is_typed = isinstance(newest, Message) and newest.typed and newest.role != "assistant"
        if not (request.out_of_band or is_typed or isinstance(newest, FunctionResult)):
            if not self._unanswered:
                return await self._emit(ReplyDeclined(reply_id))
            request = self._answer(request)
        self._replies_asked_for += 1
        try:
            await self._inner.respond(reply_id, request)
        finally:
            self._replies_asked_for -= 1

    def speculate(self, request: ReplyRequest | None) -> None:
        """Does nothing. It has heard the turn already, so there is nothing to get ahead of."""

    def cancel(self, reply_id: str) -> Usage:
        usage = self._inner.cancel(reply_id)
        if self._own_reply and reply_id == self._own_reply_id:
            self._own_reply.cancel()
        return usage

    def heard(self, reply_id: str, samples: int) -> None:
        """Does nothing. It never refers to its own earlier words."""

    async def aclose(self) -> None:
        if self._own_reply:
            self._own_reply.cancel()
            await asyncio.wait([self._own_reply])

    async def _take_units(self, turn_id: str, audio: TurnAudio, units: TurnAudio) -> None:
        finder = WordFinder()
        said: list[Word] = []
        rest: Pcm = NO_SAMPLES
        samples = 0
        async for item in audio:
            if isinstance(item, VideoFrames):
                self._frames_seen += len(item.images)
            elif isinstance(item, Pause):
                text = " ".join(word.text for word in said + finder.ending(rest))
                await self._emit(Draft(turn_id, text, samples))
            elif isinstance(item, np.ndarray):
                samples += len(item)
                rest = join((rest, item))
            while len(rest) >= UNIT_SAMPLES:
                unit, rest = rest[:UNIT_SAMPLES], rest[UNIT_SAMPLES:]
                units.put(unit)
                words = finder.push(unit)
                said += words
                self._note(turn_id, words)
                if not words and not finder.is_in_word:
                    self._speak_if_free()
                await units.drain()
        if len(rest):
            units.put(np.pad(rest, (0, UNIT_SAMPLES - len(rest))))
        self._note(turn_id, finder.ending(rest))
        units.end()

    def _note(self, turn_id: str, words: list[Word]) -> None:
        self._unanswered += [(turn_id, word.text) for word in words]
        del self._unanswered[:-_MAX_WORDS_KEPT]

    def _speak_if_free(self) -> None:
        is_speaking = self._replies_asked_for or (self._own_reply and not self._own_reply.done())
        if self._unanswered and self._setup.wants_replies and not is_speaking:
            request = self._answer(ReplyRequest(self._setup.instructions))
            self._own_reply_id = new_id("resp")
            self._own_reply = asyncio.create_task(self._inner.respond(self._own_reply_id, request))

    def _answer(self, request: ReplyRequest) -> ReplyRequest:
        """Put what the model itself has heard and seen in place of the turn's transcript."""
        text = " ".join(word for _, word in self._unanswered)
        if images := self._frames_seen + bool(self._setup.still_image):
            text += f", with {images} {'image' if images == 1 else 'images'}"
        self._unanswered.clear()
        self._frames_seen = 0
        history = request.history
        if history and isinstance(history[-1], Message) and history[-1].role == "user":
            history = history[:-1]
        return replace(request, history=(*history, Message("user", text)))
