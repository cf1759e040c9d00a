"""Transcribes one turn, of any length, as a series of segments that each fit the context."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from antiphon_engine.audio.framing import TOKEN_SAMPLES
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade.cutting import Cutter, quietest_place
from antiphon_engine.cascade.details import DetailsRecord
from antiphon_engine.cascade.faults import Deadlines, deadline, sole_error, stall_deadline
from antiphon_engine.cascade.missing_text import SLICE_SAMPLES, BlankWatch, KeptInput
from antiphon_engine.cascade.stitching import Stitcher
from antiphon_engine.contract.engine import Draft, Emit, EngineEvent, Transcript, Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting
from antiphon_engine.contract.parts import Progress, Recogniser, Segment
from antiphon_engine.contract.priority import Priority
from antiphon_engine.contract.turn_audio import Pause, TurnAudio, TurnInput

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

# Seconds of speech with no text. A fresh request is cheap, and once one has flushed no word is
# still to come. The turn fails only if the fresh request stays blank for much longer.
_BLANK_RESTART_S = 3
_BLANK_ENDING_S = 1
_BLANK_FAILURE_S = 7
_MAX_BLANK_SAMPLES_KEPT = 60 * LISTEN_RATE_HZ
# A model times a word's end to one token, and late rather than early.
_WORD_END_EARLIER_SAMPLES, _WORD_END_LATER_SAMPLES = 1920, 640
# Greedy decoding goes blank again on the same frames. Half a token of silence shifts them all.
_FRAME_SHIFT = np.zeros(TOKEN_SAMPLES // 2, np.int16)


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
            f"The recogniser, even restarted, gave no text for {_BLANK_FAILURE_S} s of speech.",
        )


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
        self._blanks = BlankWatch(listener.detector, self._kept)
        self._text_end_samples = 0
        """The text so far covers the turn up to here."""
        self._text_end_is_exact = False
        self._restarted_for_blanks = False
        self._short_until_samples = 0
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
            await self._end_segment()
            if not self._attempt.cutter.is_cut:
                return
            self._roll_over()

    def final(self) -> Transcript:
        details = self._details.of(self._text.so_far)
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
        end_samples, speech_start = self._kept.end_samples, self._blanks.speech_start
        if speech_start is not None and end_samples - speech_start > _MAX_BLANK_SAMPLES_KEPT:
            self._blanks.count_from(speech_start := end_samples)
        # Speech that has had no text may yet be replayed, with a little of what led up to it.
        unanswered_from = end_samples if speech_start is None else speech_start
        self._kept.forget_before(unanswered_from - 3 * SLICE_SAMPLES)
        self._attempt = self._new_attempt()
        # Never a replay, which must reach at least as far as the text that it has to skip.
        if end_samples < self._short_until_samples:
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
        """Leave out the context that the model went blank in."""
        text_end = self._text_end_samples
        lead_in = (self._blanks.speech_start or 0) - SLICE_SAMPLES
        if text_end > self._attempt.start_samples and not self._text_end_is_exact:
            self._replay_segment()
            self._blanks.count_from(text_end)
            return
        if lead_in <= text_end and self._text_end_is_exact:
            first = max(0, text_end - _WORD_END_EARLIER_SAMPLES)
            around = self._kept.between(first, text_end + _WORD_END_LATER_SAMPLES)
            self._rewind(first + quietest_place(around))
        else:
            self._rewind(max(lead_in, text_end))
        self._pending.appendleft(_FRAME_SHIFT)
        self._kept.items.clear()
        self._kept.end_samples -= len(_FRAME_SHIFT)
        self._attempt = self._new_attempt()
        self._blanks.count_from(self._attempt.start_samples)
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
            except _OnlyBlanks:
                if self._restarted_for_blanks:
                    raise
                logger.warning("%s: no text for speech, so it is replayed", self._turn.turn_id)
                self._restarted_for_blanks = True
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
        await self._check_blanks(self._kept.end_samples, is_flushed=True)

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
            may_idle = not attempt.is_ended or self._priority.is_background
            if text or may_idle or decoded_samples > attempt.decoded_samples:
                attempt.has_moved = True
            attempt.decoded_samples = decoded_samples
            self._note_details(attempt, output)
            if output.words_end_samples is not None or not text.strip():
                # Text that follows a long blank must not hide it.
                await self._check_blanks(attempt.start_samples + decoded_samples)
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
            if not output.text.strip():
                # The model has answered, if only to say that the sound was not speech.
                self._note_text(attempt, output)

    def _time_words(self, news: str) -> None:
        if self._turn.wants_words and self._words_end_s is not None:
            self._details.add_marked(news, self._words_end_s)

    def _note_text(self, attempt: _Attempt, output: Progress) -> None:
        self._restarted_for_blanks = False
        self._text_end_is_exact = output.words_end_samples is not None
        covered_samples = output.words_end_samples or output.decoded_samples
        self._text_end_samples = attempt.start_samples + covered_samples
        self._blanks.count_from(self._text_end_samples)

    async def _check_blanks(self, until_samples: int, *, is_flushed: bool = False) -> None:
        limit_s: float = _BLANK_ENDING_S if is_flushed else _BLANK_RESTART_S
        if self._restarted_for_blanks:
            limit_s = _BLANK_FAILURE_S
        if not is_flushed:
            limit_s += self._listener.recogniser.text_lag_samples / LISTEN_RATE_HZ
        # After a flush the count also decides what audio a rollover keeps.
        if (is_flushed and self._attempt.cutter.is_cut) or self._blanks.may_reach(
            limit_s, until_samples
        ):
            self._attempt.is_reading = False
            if await self._blanks.reaches(limit_s, until_samples):
                raise _OnlyBlanks
            self._attempt.is_reading = True
