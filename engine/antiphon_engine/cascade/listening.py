"""Transcribes one turn, of any length, as a series of segments that each fit the context."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade.blanks import BLANK_LIMIT_S, BlankWatch
from antiphon_engine.cascade.cutting import Cutter
from antiphon_engine.cascade.faults import Deadlines, deadline, sole_error, stall_deadline
from antiphon_engine.cascade.stitching import Stitcher
from antiphon_engine.contract.engine import Draft, Emit, EngineEvent, Transcript, Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting
from antiphon_engine.contract.parts import Progress, Recogniser, Segment
from antiphon_engine.contract.turn_audio import Pause, TurnAudio, TurnInput

logger = logging.getLogger(__name__)

# A recogniser may sit on this much audio of an open turn without owing any output.
_IDLE_LAG_SAMPLES = 5 * LISTEN_RATE_HZ
# Audio that kills the recogniser must not do so for ever.
_MAX_REPLAYS = 2
_MAX_BLANK_SAMPLES_KEPT = 60 * LISTEN_RATE_HZ


@dataclass(slots=True)
class Listener:
    """What all the turns of an engine share."""

    recogniser: Recogniser
    detector: VoiceDetector
    deadlines: Deadlines
    turns: set["TurnListening"] = field(default_factory=set)
    rollovers: int = 0
    blank_restarts: int = 0
    open_segments: int = 0


class _OnlyBlanks(BackendError):
    def __init__(self) -> None:
        super().__init__(
            "transcription_blank",
            f"The recogniser gave no text for {BLANK_LIMIT_S} s of speech, even after a restart.",
        )


@dataclass(slots=True)
class _Attempt:
    """One request to the recogniser, and all that is needed to make it again."""

    cutter: Cutter
    blanks: BlankWatch
    fed: list[TurnInput] = field(default_factory=list)
    decoded_samples: int = 0
    has_text: bool = False
    is_open: bool = False
    is_ended: bool = False
    is_reading: bool = True
    """False while an output is handled, which takes as long as the caller likes."""
    has_moved: bool = False

    def is_stuck(self) -> bool:
        has_moved, self.has_moved = self.has_moved, False
        lag_samples = self.cutter.passed_samples - self.decoded_samples
        owes_output = not self.is_open or self.is_ended or lag_samples > _IDLE_LAG_SAMPLES
        return owes_output and self.is_reading and not has_moved


class TurnListening:
    def __init__(self, listener: Listener, turn: Turn, audio: TurnAudio, emit: Emit) -> None:
        self._listener = listener
        self._turn = turn
        self._audio = audio
        self._emit = emit
        self._text = Stitcher()
        # Input to take before `audio`: what a cut left over, or what is being replayed.
        self._pending: deque[TurnInput] = deque()
        self._start_samples = 0
        # The latest segments, if they held speech and gave no text.
        self._blank: list[_Attempt] = []
        self._restarted_for_blanks = False
        self._attempt = self._new_attempt()

    @property
    def lag_samples(self) -> int:
        attempt = self._attempt
        waiting = attempt.cutter.passed_samples - attempt.decoded_samples
        return max(waiting, 0) + self._audio.queued_samples

    async def wait_for_audio(self) -> bool:
        """False if the turn ends without any."""
        async for item in self._audio:
            if isinstance(item, Pause) and self._listener.recogniser.gives_drafts:
                await self._emit(Draft(self._turn.turn_id, "", 0))
            elif isinstance(item, np.ndarray) and len(item):
                self._pending.append(item)
                return True
        return False

    async def transcribe(self) -> None:
        """Emit all the turn's text, but not the final."""
        while True:
            await self._transcribe_segment()
            if rest := self._text.end_segment():
                await self._emit(Transcript(self._turn.turn_id, rest))
            if not self._attempt.cutter.is_cut:
                return
            self._roll_over()

    def close(self) -> None:
        """Free the audio now, although the traceback of a cancelled turn may keep this object."""
        self._audio.discard()
        self._pending.clear()
        self._blank.clear()
        self._attempt.fed.clear()

    def _new_attempt(self) -> _Attempt:
        listener = self._listener
        blank_samples = self._blank[-1].blanks.speech_samples if self._blank else 0
        return _Attempt(
            Cutter(listener.recogniser.max_segment_samples),
            BlankWatch(listener.detector, blank_samples),
        )

    def _roll_over(self) -> None:
        done = self._attempt
        self._listener.rollovers += 1
        self._start_samples += done.cutter.passed_samples
        self._pending.appendleft(done.cutter.held)
        self._blank.append(done)
        kept_samples = sum(attempt.cutter.passed_samples for attempt in self._blank)
        is_suspect = not done.has_text and done.blanks.speech_samples
        if not is_suspect or kept_samples > _MAX_BLANK_SAMPLES_KEPT:
            self._blank.clear()
        self._attempt = self._new_attempt()

    def _rewind(self) -> None:
        """Put back the audio of this segment, and of the blank ones before it."""
        if len(held := self._attempt.cutter.held):
            self._pending.appendleft(held)
        self._pending.extendleft(reversed(self._attempt.fed))
        while self._blank:
            earlier = self._blank.pop()
            self._pending.extendleft(reversed(earlier.fed))
            self._start_samples -= earlier.cutter.passed_samples
        self._attempt.fed.clear()
        self._text.replay()
        self._attempt = self._new_attempt()

    async def _transcribe_segment(self) -> None:
        replays = 0
        while True:
            try:
                return await self._run_attempt()
            except _OnlyBlanks:
                if self._restarted_for_blanks:
                    raise
                logger.warning("%s: no text for speech, so it is replayed", self._turn.turn_id)
                self._restarted_for_blanks = True
                self._listener.blank_restarts += 1
            except RecogniserRestarting:
                replays += 1
                if replays > _MAX_REPLAYS:
                    raise
                restart_s = self._listener.deadlines.restart_s
                message = f"The recogniser died and was not back within {restart_s:g} s."
                async with deadline(restart_s, "engine_unavailable", message):
                    await self._listener.recogniser.wait_healthy()
            self._rewind()

    async def _run_attempt(self) -> None:
        listener, attempt = self._listener, self._attempt
        stall_s = listener.deadlines.stall_s
        message = f"The recogniser gave no output for {stall_s:g} s."
        async with (
            stall_deadline(stall_s, attempt.is_stuck, "transcription_timeout", message),
            listener.recogniser.open_segment(self._turn) as segment,
        ):
            attempt.is_open = True
            listener.open_segments += 1
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._feed(segment, attempt))
                    await self._read(segment, attempt)
            except ExceptionGroup as errors:
                raise sole_error(errors) from None
            finally:
                listener.open_segments -= 1
        total_samples = attempt.cutter.passed_samples
        may_go_on_blank = attempt.cutter.is_cut and not attempt.has_text
        if may_go_on_blank or total_samples >= attempt.blanks.due_at_samples:
            await self._check_blanks(attempt, total_samples)

    async def _feed(self, segment: Segment, attempt: _Attempt) -> None:
        cutter, pending, audio = attempt.cutter, self._pending, self._audio

        def feed(samples: Pcm) -> None:
            if len(samples):
                attempt.fed.append(samples)
                segment.feed(samples)

        while not cutter.is_cut:
            item = pending.popleft() if pending else await anext(audio, None)
            if isinstance(item, np.ndarray):
                if len(item):
                    feed(cutter.push(item))
            elif isinstance(item, Pause):
                feed(cutter.pause())
                attempt.fed.append(item)
                segment.pause()
            elif item is None:
                feed(cutter.release())
                break
        attempt.is_ended = True
        segment.end()

    async def _read(self, segment: Segment, attempt: _Attempt) -> None:
        turn_id = self._turn.turn_id
        async for output in segment:
            if not isinstance(output, Progress):
                at_samples = self._start_samples + output.at_samples
                await self._send(attempt, Draft(turn_id, self._text.draft(output.text), at_samples))
                continue
            text, decoded_samples = output.text, output.decoded_samples
            # A back end that idles on after the end without finishing has stalled too.
            if text or not attempt.is_ended or decoded_samples > attempt.decoded_samples:
                attempt.has_moved = True
            attempt.decoded_samples = decoded_samples
            if text and not text.isspace():
                attempt.has_text = True
                attempt.blanks.saw_text(decoded_samples)
            elif decoded_samples >= attempt.blanks.due_at_samples:
                await self._check_blanks(attempt, decoded_samples)
            if text and (news := self._text.add(text, decoded_samples)):
                if not news.isspace():
                    self._restarted_for_blanks = False
                    self._blank.clear()
                await self._send(attempt, Transcript(turn_id, news))
        if not attempt.is_ended:
            raise BackendError("transcription_cut_short", "The recogniser stopped in mid-turn.")

    async def _send(self, attempt: _Attempt, event: EngineEvent) -> None:
        attempt.is_reading = False
        await self._emit(event)
        attempt.is_reading = True

    async def _check_blanks(self, attempt: _Attempt, decoded_samples: int) -> None:
        attempt.is_reading = False
        if await attempt.blanks.is_over_limit(attempt.fed, decoded_samples):
            raise _OnlyBlanks
        attempt.is_reading = True
