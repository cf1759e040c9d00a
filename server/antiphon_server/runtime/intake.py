"""Applies a session's commands in order, at the pace that its engine and its callers can bear."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import VadStream, VoiceDetector
from antiphon_server.runtime.engine_calls import EngineCalls
from antiphon_server.session.commands import AppendAudio, Command, CreateItem, is_ordered_with_audio
from antiphon_server.session.core import Session
from antiphon_server.session.inputs import SessionInput, SpeechScores, VerdictDeadline

# A long append is taken in slices, so that it holds up no other session.
_SLICE_BYTES = 32_000
# Past this, turn detection goes on without knowing whether the sentence was finished.
_VERDICT_DEADLINE_S = 10
# Past this, a caller who is talking over a reply interrupts it, whatever their words.
_BARGE_IN_DEADLINE_S = 0.4


class Intake:
    """Feeds a session its commands, with back-pressure.

    Audio, and what acts on it, goes one at a time. Other commands never wait behind it.
    """

    def __init__(
        self,
        session: Session,
        engine: EngineCalls,
        detector: VoiceDetector,
        receive: Callable[[SessionInput], Pcm],
        wait_for_callers: Callable[[], Awaitable[None]],
    ) -> None:
        self._session = session
        self._engine = engine
        self._detector = detector
        self._receive = receive
        self._wait_for_callers = wait_for_callers
        self._one_at_a_time = asyncio.Lock()
        self._vad_stream = VadStream()
        self._gathered = b""
        self._stopped = False
        self._now_s = asyncio.get_running_loop().time
        self._applied_at_s = self._now_s()
        self.progressed = asyncio.Event()
        """Set when the engine has said something, which may be what the intake waits for."""

    @property
    def starved_s(self) -> float:
        """How long it has had no audio to apply."""
        return 0 if self._one_at_a_time.locked() else self._now_s() - self._applied_at_s

    async def submit(self, command: Command | None, more_follows: bool = False) -> None:
        """Apply a command. With None, applies only the audio that has been gathered."""
        if command is None and not self._gathered:
            return
        if command is not None and not is_ordered_with_audio(command):
            if not self._stopped:
                self._receive(command)
                await self._wait_for_callers()
            return
        if isinstance(command, AppendAudio) and (
            more_follows or self._gathered or len(command.data) > _SLICE_BYTES
        ):
            self._gathered += command.data
            if more_follows and len(self._gathered) < _SLICE_BYTES:
                return
            command = None
        async with self._one_at_a_time:
            data, self._gathered = self._gathered, b""
            for start in range(0, len(data), _SLICE_BYTES):
                if start:
                    await asyncio.sleep(0)
                await self._apply(AppendAudio(data[start : start + _SLICE_BYTES]))
            if isinstance(command, CreateItem):
                command = await self._with_samples(command)
            if command:
                await self._apply(command)
            self._applied_at_s = self._now_s()

    def stop(self) -> None:
        self._stopped = True
        self.progressed.set()

    async def _with_samples(self, command: CreateItem) -> CreateItem:
        samples = []
        for piece in self._session.decode_recording(command.recording):
            if len(piece):
                samples.append(piece)
            await asyncio.sleep(0)
        return dataclasses.replace(command, samples=tuple(samples))

    async def _apply(self, command: Command) -> None:
        if self._stopped:
            return
        if len(frames := self._receive(command)):
            probabilities = await self._detector.score(self._vad_stream, frames)
            if self._stopped:
                return
            self._receive(SpeechScores(probabilities))
        # Not returning is the back-pressure: the caller's sends wait, and nothing is lost.
        while audio := self._engine.backlog():
            await audio.drain()
        while not (self._session.takes_input or self._stopped):
            await self._wait_for_engine()
        await self._wait_for_callers()

    async def _wait_for_engine(self) -> None:
        self.progressed.clear()
        deadline_s = _BARGE_IN_DEADLINE_S if self._session.is_talked_over else _VERDICT_DEADLINE_S
        try:
            async with asyncio.timeout(deadline_s):
                await self.progressed.wait()
        except TimeoutError:
            self._receive(VerdictDeadline())
