"""Carries out a session's orders to its engine, each `listen` and `respond` as a task."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from antiphon_engine.contract.engine import (
    Emit,
    EngineEvent,
    EngineSession,
    Failed,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyRequest,
    SessionSetup,
    Transcript,
    Turn,
    Usage,
)
from antiphon_engine.contract.turn_audio import TurnAudio, TurnInput
from antiphon_server.records.notes import ModelAsked
from antiphon_server.runtime.observers.usage import UsageMeter

log = logging.getLogger(__name__)

_BUG = "The engine failed unexpectedly. The server's log has the cause."


class _Listen(NamedTuple):
    audio: TurnAudio
    task: asyncio.Task[None]


class EngineCalls:
    def __init__(
        self,
        engine: EngineSession,
        tasks: asyncio.TaskGroup,
        emit: Emit,
        meter: UsageMeter,
        record: Callable[[object], None],
    ) -> None:
        self._record = record
        self._meter = meter
        self._engine = engine
        self._group = tasks
        self._emit = emit
        self._running: set[asyncio.Task[None]] = set()
        self._turns: dict[str, _Listen] = {}
        self._replies: dict[str, asyncio.Task[None]] = {}

    def configure(self, setup: SessionSetup) -> None:
        self._engine.configure(setup)

    def open_turn(self, turn: Turn) -> None:
        audio = TurnAudio()
        failure = Failed("internal_error", _BUG, turn_id=turn.turn_id)
        task = self._start(lambda: self._engine.listen(turn, audio), failure)
        self._turns[turn.turn_id] = _Listen(audio, task)

    def feed_turn(self, turn_id: str, item: TurnInput) -> None:
        if listen := self._turns.get(turn_id):
            listen.audio.put(item)
            if isinstance(item, np.ndarray):
                self._meter.add_heard(len(item))

    def commit_turn(self, turn_id: str) -> None:
        if listen := self._turns.get(turn_id):
            listen.audio.end()

    def drop_turn(self, turn_id: str) -> None:
        if listen := self._turns.pop(turn_id, None):
            listen.task.cancel()
            listen.audio.abandon()

    def respond(self, reply_id: str, request: ReplyRequest) -> None:
        self._record(ModelAsked(reply_id, request))
        failure = Failed("internal_error", _BUG, reply_id=reply_id)
        task = self._start(lambda: self._engine.respond(reply_id, request), failure)
        self._replies[reply_id] = task

    def speculate(self, request: ReplyRequest | None) -> None:
        self._engine.speculate(request)

    def cancel(self, reply_id: str) -> Usage:
        usage = self._engine.cancel(reply_id)
        self._meter.add_tokens(usage)
        if task := self._replies.pop(reply_id, None):
            task.cancel()
        return usage

    def heard(self, reply_id: str, samples: int) -> None:
        self._engine.heard(reply_id, samples)

    def note(self, event: EngineEvent) -> None:
        """Count work, and forget what is resolved, so that its clean-up is never cancelled."""
        match event:
            case ReplyAudio():
                self._meter.add_spoken(len(event.samples))
            case Transcript(final=True) | Failed(turn_id=str()):
                if listen := self._turns.pop(event.turn_id or "", None):
                    listen.audio.discard()
            case ReplyEnded() | ReplyDeclined() | Failed(reply_id=str()):
                self._replies.pop(event.reply_id or "", None)
                if isinstance(event, ReplyEnded):
                    self._meter.add_tokens(event.usage)

    def backlog(self) -> TurnAudio | None:
        """A turn whose audio the engine is well behind with."""
        for listen in self._turns.values():
            if listen.audio.full:
                return listen.audio
        return None

    def stop(self) -> None:
        for reply_id in list(self._replies):
            self.cancel(reply_id)  # To hang up in mid-reply does not make its tokens free.
        for listen in self._turns.values():
            listen.audio.abandon()
        for task in self._running:
            task.cancel()

    def _start(self, call: Callable[[], Awaitable[None]], failure: Failed) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await call()
            except Exception:
                log.exception("An engine call raised")
                await self._emit(failure)

        task = self._group.create_task(guarded())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task
