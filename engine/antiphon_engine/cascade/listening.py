"""Transcribes one turn, of any length, as a series of segments that each fit the context."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade.cutting import Cutter
from antiphon_engine.cascade.details import DetailsRecord
from antiphon_engine.cascade.faults import Deadlines, deadline, sole_error, stall_deadline
from antiphon_engine.cascade.kept_input import KeptInput
from antiphon_engine.cascade.missing_text import RESTART_LEAD_IN, MissingText, MissingTextWatch
from antiphon_engine.cascade.stitching import Stitcher
from antiphon_engine.contract.engine import Draft, Emit, EngineEvent, Transcript, Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting
from antiphon_engine.contract.parts import Progress, Recogniser, Segment
from antiphon_engine.contract.priority import Priority
from antiphon_engine.contract.turn_audio import Pause, PauseHint, TurnAudio, TurnInput

logger = logging.getLogger(__name__)

# A recogniser may sit on this much audio of an open turn without owing any output.
_IDLE_LAG_SAMPLES = 5 * LISTEN_RATE_HZ
# Audio that kills the recogniser must not do so for ever.
_MAX_REPLAYS = 2
# While the recogniser's cache is full, turns share it in segments of 5 to 10 s. Shorter ones
# save little, since each has its leading silence and its flush.
_SHORT_SEGMENT_SAMPLES = 10 * LISTEN_RATE_HZ
# Audio that has queued up is fed at once, before the recogniser can say that it is still full.
_STAY_SHORT_SAMPLES = 30 * LISTEN_RATE_HZ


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


@dataclass(slots=True)
class _Attempt:
    """One request to the recogniser."""

    cutter: Cutter
    start_samples: int
    """Where in the turn it begins."""
    decoded_samples: int = 0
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
    def __init__(
        self, listener: Listener, turn: Turn, priority: Priority, audio: TurnAudio, emit: Emit
    ) -> None:
        self._listener = listener
        self._turn = turn
        self._priority = priority
        self._audio = audio
        self._emit = emit
        self._text = Stitcher()
        self._details = DetailsRecord()
        self._words_end_s: float | None = None
        """The recogniser's latest mark, which in a replay may be of text that is held back."""
        # Input to take before `audio`: what a cut left over, or what is being replayed.
        self._pending: deque[TurnInput] = deque()
        self._kept = KeptInput()
        lag_samples = listener.recogniser.text_lag_samples
        self._missing = MissingTextWatch(listener.detector, self._kept, lag_samples)
        self._short_until_samples = 0
        self._attempt = self._new_attempt()

    @property
    def lag_samples(self) -> int:
        attempt = self._attempt
        waiting = attempt.cutter.passed_samples - attempt.decoded_samples
        return max(waiting, 0) + self._audio.queued_samples

    async def wait_for_audio(self) -> bool:
        """Wait for the turn's first audio. False if the turn ends without any."""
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
            await self._end_segment()
            if not self._attempt.cutter.is_cut:
                return
            self._roll_over()

    def final(self) -> Transcript:
        self._missing.note_end()
        details = self._details.of(self._text.so_far, self._missing.gaps)
        return Transcript(self._turn.turn_id, "", final=True, details=details)

    def close(self) -> None:
        """Free the audio now, although the traceback of a cancelled turn may keep this object."""
        self._audio.discard()
        self._pending.clear()
        self._kept.items.clear()

    def _new_attempt(self) -> _Attempt:
        cutter = Cutter(self._listener.recogniser.max_segment_samples, fill=self._turn.from_file)
        return _Attempt(cutter, self._kept.end_samples)

    def _roll_over(self) -> None:
        self._listener.rollovers += 1
        self._pending.appendleft(self._attempt.cutter.held)
        self._missing.forget_answered()
        self._attempt = self._new_attempt()
        # Never a replay, which must reach at least as far as the text that it has to skip.
        if self._kept.end_samples < self._short_until_samples:
            self._attempt.cutter.shorten(_SHORT_SEGMENT_SAMPLES)

    def _share_cache(self, attempt: _Attempt) -> None:
        """Roll over early. Waiting for the cache is no stall, because other turns are moving."""
        attempt.has_moved = True
        # A file is not cut by the load, and gives way to live turns instead.
        if not self._turn.from_file:
            self._short_until_samples = self._kept.end_samples + _STAY_SHORT_SAMPLES
            attempt.cutter.shorten(_SHORT_SEGMENT_SAMPLES)

    def _rewind(self, to_samples: int) -> None:
        """Put back the input from there on, for a new request."""
        if len(held := self._attempt.cutter.held):
            self._pending.appendleft(held)
        self._pending.extendleft(reversed(self._kept.take_from(to_samples)))
        self._attempt = self._new_attempt()

    def _replay_segment(self) -> None:
        self._rewind(self._attempt.start_samples)
        self._text.replay()

    async def _restart_after_text(self) -> None:
        start_samples = self._missing.plan_restart(self._attempt.start_samples)
        if start_samples is None:
            self._replay_segment()
            return
        self._rewind(start_samples)
        self._pending.appendleft(RESTART_LEAD_IN)
        self._kept.items.clear()
        self._kept.end_samples -= len(RESTART_LEAD_IN)
        self._attempt = self._new_attempt()
        self._missing.count_from(self._attempt.start_samples)
        await self._end_segment()

    async def _end_segment(self) -> None:
        if rest := self._text.end_segment():
            self._time_words(rest)
            await self._emit(Transcript(self._turn.turn_id, rest))

    async def _transcribe_segment(self) -> None:
        replays = 0
        while True:
            try:
                return await self._run_attempt()
            except MissingText:
                if self._missing.has_restarted:
                    raise
                logger.warning("%s: no text for speech, so it is replayed", self._turn.turn_id)
                self._listener.blank_restarts += 1
                await self._restart_after_text()
            except RecogniserRestarting:
                replays += 1
                if replays > _MAX_REPLAYS:
                    raise
                restart_s = self._listener.deadlines.restart_s
                message = f"The recogniser died and was not back within {restart_s:g} s."
                async with deadline(restart_s, "engine_unavailable", message):
                    await self._listener.recogniser.wait_healthy()
                self._replay_segment()

    async def _run_attempt(self) -> None:
        listener, attempt = self._listener, self._attempt
        stall_s = listener.deadlines.stall_s
        message = f"The recogniser gave no output for {stall_s:g} s."
        async with (
            stall_deadline(stall_s, attempt.is_stuck, "transcription_timeout", message),
            listener.recogniser.open_segment(self._turn, self._priority) as segment,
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
        await self._check_for_text(self._kept.end_samples, is_flushed=True)

    async def _feed(self, segment: Segment, attempt: _Attempt) -> None:
        cutter, pending, audio = attempt.cutter, self._pending, self._audio

        def feed(samples: Pcm) -> None:
            if len(samples):
                self._kept.add(samples)
                segment.feed(samples)

        while not cutter.is_cut:
            item = pending.popleft() if pending else await anext(audio, None)
            if isinstance(item, np.ndarray):
                if len(item):
                    feed(cutter.push(item))
            elif isinstance(item, Pause):
                feed(cutter.pause())
                self._kept.add(item)
                if self._turn.from_file:
                    # No reply waits on it, so the text so far will do, and the model is spared.
                    said = self._text.so_far
                    await self._emit(Draft(self._turn.turn_id, said, self._kept.end_samples))
                else:
                    segment.pause(item.silent_samples)
            elif isinstance(item, PauseHint) and not self._turn.from_file:
                segment.expect_pause()
            elif item is None:
                feed(cutter.release())
                break
        attempt.is_ended = True
        segment.end()

    async def _read(self, segment: Segment, attempt: _Attempt) -> None:
        turn_id = self._turn.turn_id
        async for output in segment:
            if not isinstance(output, Progress):
                at_samples = attempt.start_samples + output.at_samples
                await self._send(attempt, Draft(turn_id, self._text.draft(output.text), at_samples))
                continue
            if output.cache_is_full:
                self._share_cache(attempt)
                continue
            text, decoded_samples = output.text, output.decoded_samples
            # A back end that idles on after the end without finishing has stalled too, unless
            # it keeps a file waiting for live callers.
            can_wait = self._priority.is_background or self._turn.from_file
            may_idle = not attempt.is_ended or can_wait
            if text or may_idle or decoded_samples > attempt.decoded_samples:
                attempt.has_moved = True
            attempt.decoded_samples = decoded_samples
            self._note_details(attempt, output)
            if output.words_end_samples is not None or not text.strip():
                # Text that follows a long blank must not hide it.
                await self._check_for_text(attempt.start_samples + decoded_samples)
            if text and (news := self._text.add(text, decoded_samples)):
                if not news.isspace():
                    self._note_text(attempt, output)
                    self._time_words(news)
                await self._send(attempt, Transcript(turn_id, news))
        if not attempt.is_ended:
            raise BackendError("transcription_cut_short", "The recogniser stopped in mid-turn.")

    async def _send(self, attempt: _Attempt, event: EngineEvent) -> None:
        attempt.is_reading = False
        await self._emit(event)
        attempt.is_reading = True

    def _note_details(self, attempt: _Attempt, output: Progress) -> None:
        start_s = attempt.start_samples / LISTEN_RATE_HZ
        if output.words_end_samples is not None:
            self._words_end_s = start_s + output.words_end_samples / LISTEN_RATE_HZ
        if output.details:
            until_s = start_s + output.decoded_samples / LISTEN_RATE_HZ
            self._details.add_phrase(output.details.later_by(start_s), until_s)

    def _time_words(self, news: str) -> None:
        if self._turn.wants_words and self._words_end_s is not None:
            self._details.add_marked(news, self._words_end_s)

    def _note_text(self, attempt: _Attempt, output: Progress) -> None:
        end_samples = attempt.start_samples + (output.words_end_samples or output.decoded_samples)
        self._missing.note_text(end_samples, is_exact=output.words_end_samples is not None)

    async def _check_for_text(self, until_samples: int, *, is_flushed: bool = False) -> None:
        attempt = self._attempt
        attempt.is_reading = False
        await self._missing.check(
            until_samples, is_flushed=is_flushed, is_cut=attempt.cutter.is_cut
        )
        attempt.is_reading = True
