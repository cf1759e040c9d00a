"""The cascade as an `Engine`."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade.faults import Deadlines, failure, sole_error
from antiphon_engine.cascade.listening import Listener, TurnListening
from antiphon_engine.cascade.replying import ReplyPipeline, Speaker
from antiphon_engine.cascade.voice_shares import VoiceShares
from antiphon_engine.contract.engine import (
    Emit,
    EngineInfo,
    EngineSession,
    EngineStats,
    Failed,
    RecogniserContext,
    ReplyRequest,
    SessionSetup,
    Transcript,
    Turn,
    Usage,
)
from antiphon_engine.contract.parts import CascadePart, LanguageModel, Recogniser, Voice
from antiphon_engine.contract.priority import BACKGROUND, LIVE, Priority
from antiphon_engine.contract.turn_audio import TurnAudio
from antiphon_engine.text.reading.reader import Reader

_RATE_WITHOUT_VOICE_HZ = 24_000
# One turn finishing and one starting. A caller who commits faster waits, and takes no one's slot.
_TURNS_AT_ONCE = 2


class Cascade:
    def __init__(
        self,
        name: str,
        recogniser: Recogniser,
        language_model: LanguageModel | None,
        voice: Voice | None,
        detector: VoiceDetector,
        simulated: bool = False,
        deadlines: Deadlines | None = None,
        reader: Reader | None = None,
        hurry_after_s: float = math.inf,
    ) -> None:
        """Without a reader, the voice is given the text as it was written.

        It gets the start of a reply in phrases if a first clause takes `hurry_after_s` to write.
        """
        self._hurry_after_s = hurry_after_s
        self._name = name
        self._recogniser = recogniser
        self._model = language_model
        self._voice = voice
        self._voice_shares = VoiceShares()
        self._reader = reader if voice else None
        self._parts: list[CascadePart] = [
            part for part in (recogniser, language_model, voice) if part
        ]
        self._simulated = simulated
        self._listener = Listener(recogniser, detector, deadlines or Deadlines())
        self._is_started = False

    @property
    def info(self) -> EngineInfo:
        conversations = self._recogniser.max_conversations if self._model else None
        return EngineInfo(
            name=self._name,
            models=tuple(part.info for part in self._parts),
            output_rate_hz=self._voice.rate_hz if self._voice else _RATE_WITHOUT_VOICE_HZ,
            max_sessions=conversations or self._recogniser.max_streams,
            max_streams=self._recogniser.max_streams,
            tools="called" if self._model and self._model.calls_tools else "ignored",
            simulated=self._simulated,
            kv_capacity_tokens=self._recogniser.kv_capacity_tokens,
            gives_drafts=self._recogniser.gives_drafts,
            reads_windows=self._recogniser.reads_windows,
        )

    @property
    def healthy(self) -> bool:
        return self._is_started and self._recogniser.healthy

    def stats(self) -> EngineStats:
        listener, voice = self._listener, self._voice
        return EngineStats(
            rollovers=listener.rollovers,
            blank_restarts=listener.blank_restarts,
            engine_restarts=self._recogniser.restarts + (voice.restarts if voice else 0),
            end_tokens=self._recogniser.end_tokens,
            open_requests=listener.open_segments,
            lag_s=max((turn.lag_samples for turn in listener.turns), default=0) / LISTEN_RATE_HZ,
            strained=self._recogniser.strained or bool(voice and voice.strained),
        )

    async def start(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for part in self._parts:
                    group.create_task(part.start())
        except ExceptionGroup as errors:
            error = sole_error(errors)
            raise error from error.__cause__
        if self._voice and self._reader:
            await self._reader.start(self._voice.info.voices)
        self._is_started = True

    async def aclose(self) -> None:
        self._is_started = False
        async with AsyncExitStack() as stack:
            for part in self._parts:
                stack.push_async_callback(part.aclose)
            if self._reader:
                stack.push_async_callback(self._reader.aclose)

    @asynccontextmanager
    async def open_session(
        self, emit: Emit, priority: Priority = LIVE
    ) -> AsyncIterator[EngineSession]:
        listener, model = self._listener, self._model
        speaker = None
        if model:
            deadlines = listener.deadlines
            speaker = Speaker(
                model,
                self._voice,
                self._reader,
                deadlines,
                self._hurry_after_s,
                priority,
                self._voice_shares,
            )
        session = _CascadeSession(listener, speaker, priority, emit)
        try:
            yield session
        finally:
            await session.aclose()


class _CascadeSession:
    def __init__(
        self, listener: Listener, speaker: Speaker | None, priority: Priority, emit: Emit
    ) -> None:
        self._listener = listener
        self._speaker = speaker
        self._priority = priority
        self._emit = emit
        self._turn_slots = asyncio.Semaphore(_TURNS_AT_ONCE)
        self._memory = RecogniserContext()
        self._only_slot = asyncio.Semaphore(1)
        self._speculation: ReplyPipeline | None = None
        self._replies: dict[str, ReplyPipeline] = {}
        self._working: set[ReplyPipeline] = set()

    def configure(self, setup: SessionSetup) -> None:
        """Does nothing. A cascade keeps no context: each request holds all that it needs."""

    def heard(self, reply_id: str, samples: int) -> None:
        """Does nothing. The next request's history says what was heard."""

    async def listen(self, turn: Turn, audio: TurnAudio) -> None:
        # A live session gives up its priority for the turns that it says are a recording.
        priority = BACKGROUND if turn.from_file else self._priority
        turn = replace(turn, memory=self._memory)
        listening = TurnListening(self._listener, turn, priority, audio, self._emit)
        self._listener.turns.add(listening)
        in_order = turn.from_file and self._listener.recogniser.reads_context
        outcome: Transcript | Failed
        try:
            if await listening.wait_for_audio():
                async with self._only_slot if in_order else self._turn_slots:
                    await listening.transcribe()
            outcome = listening.final()
        except Exception as error:
            outcome = failure(error, turn_id=turn.turn_id)
        finally:
            self._listener.turns.discard(listening)
            listening.close()
        await self._emit(outcome)

    async def respond(self, reply_id: str, request: ReplyRequest) -> None:
        if self._speaker is None:
            message = (
                "This server only transcribes. To get replies, start it without "
                "--transcribe-only, or with --llm-url."
            )
            return await self._emit(Failed("no_language_model", message, reply_id=reply_id))
        if request.spoken and self._speaker.voice is None:
            message = "This server has no voice. Ask for text, or start it with --tts-url."
            return await self._emit(Failed("no_voice", message, reply_id=reply_id))
        reply = self._adopt(request) or self._begin(self._speaker, request)
        self._replies[reply_id] = reply
        try:
            await reply.deliver(reply_id, self._emit)
        finally:
            del self._replies[reply_id]
            reply.stop()

    def speculate(self, request: ReplyRequest | None) -> None:
        if self._speculation:
            if self._speculation.request == request:
                return
            self._speculation.stop()
            self._speculation = None
        speaker = self._speaker
        if request and speaker and (speaker.voice or not request.spoken):
            self._speculation = self._begin(speaker, request)

    def cancel(self, reply_id: str) -> Usage:
        reply = self._replies.get(reply_id)
        if reply is None:
            return Usage()
        reply.stop()
        return reply.usage

    async def aclose(self) -> None:
        for reply in (*self._working, *self._replies.values()):
            reply.stop()
        if self._working:
            await asyncio.wait([reply.task for reply in self._working])

    def _adopt(self, request: ReplyRequest) -> ReplyPipeline | None:
        reply = self._speculation
        # A speculation that failed gets a second chance.
        if reply and reply.request == request and not reply.has_failed:
            self._speculation = None
            return reply
        if not request.out_of_band:
            self.speculate(None)
        return None

    def _begin(self, speaker: Speaker, request: ReplyRequest) -> ReplyPipeline:
        reply = ReplyPipeline(speaker, request)
        self._working.add(reply)
        reply.task.add_done_callback(lambda _: self._working.discard(reply))
        return reply
