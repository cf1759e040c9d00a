"""Streams a transcript from Whisper, which only reads whole clips.

A segment is read phrase by phrase. While a phrase is being spoken, partial passes read it so far,
and the words on which two in a row agree are released. Every later pass over the phrase must begin
with those words, so none is ever revised.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.parts import Progress, SegmentDraft, SegmentOutput
from antiphon_engine.onnx_kit.tokenizer import UNFINISHED_CHARACTER
from antiphon_engine.whisper.full_window import has_number_or_repeat
from antiphon_engine.whisper.model import Hypothesis
from antiphon_engine.whisper.reader import HEARTBEAT_S, Passes, Reader
from antiphon_engine.whisper.speech_map import FRAMES_PER_S

_PARTIAL_STEP_SAMPLES = LISTEN_RATE_HZ * 2 // 5
_MAX_UNANSWERED_FRAMES = 5 * FRAMES_PER_S
_FIRST_UNSPACED_SCRIPT = "\u0e00"


@dataclass(slots=True)
class _Pass:
    task: asyncio.Task[Hypothesis | None]
    at_samples: int
    final: bool
    drafted: bool = False


@dataclass(slots=True)
class _Phrase:
    start_samples: int
    language: str | None
    released: tuple[int, ...] = ()
    last_partial: tuple[int, ...] = ()
    last_partial_samples: int = 0


class LiveSegment:
    def __init__(self, reader: Reader, passes: Passes) -> None:
        self._reader = reader
        self._speech = reader.speech
        self._passes = passes
        self._changed = asyncio.Event()
        self._paused = self._ended = False
        self._pass: _Pass | None = None
        self._tasks: set[asyncio.Task[Hypothesis | None]] = set()
        self._phrase = _Phrase(0, reader.turn.language)
        self._answered_samples = 0
        self._reported_samples = 0

    def feed(self, samples: Pcm) -> None:
        if len(samples):
            self._speech.add(samples)
            self._paused = False
            self._changed.set()

    def expect_pause(self) -> None:
        """Does nothing, since a reading that began now would have to be made again."""

    def pause(self, silent_samples: int = 0) -> None:
        self._paused = True
        self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def __aiter__(self) -> AsyncIterator[SegmentOutput]:
        while True:
            self._changed.clear()
            await self._speech.score()
            current = self._wanted_pass()
            if not current or not current.task.done():
                if not self._ended and self._is_caught_up():
                    self._reported_samples = self._speech.samples
                    yield Progress("", self._reported_samples)
            elif not current.final or self._speech.phrase_ends:
                self._pass = None
                yield self._close_phrase(current) if current.final else self._take_partial(current)
                continue
            elif self._ended:
                yield self._settle(current)
                return
            elif not current.drafted:
                current.drafted = True
                yield SegmentDraft(
                    self._reader.text + self._unreleased_text(current), current.at_samples
                )
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._changed.wait()
            # Partials give way to other work, so waiting for them is not a stall.
            if not self._changed.is_set() and not self._ended:
                yield Progress("", self._reported_samples)

    def _is_caught_up(self) -> bool:
        """Whether to report the audio as decoded. That is put off while much has no text yet."""
        speech = self._speech
        unanswered = speech.voiced_frames(self._answered_samples, speech.samples)
        return unanswered < _MAX_UNANSWERED_FRAMES and self._reported_samples < speech.samples

    def _wanted_pass(self) -> _Pass | None:
        """Drop a pass that is of no more use, and start the one that is due."""
        speech, phrase, current = self._speech, self._phrase, self._pass
        final = self._ended or self._paused or bool(speech.phrase_ends)
        end_samples = speech.phrase_ends[0] if speech.phrase_ends else speech.samples
        if current and current.final == final and (not final or current.at_samples == end_samples):
            return current
        if current:
            current.task.cancel()
            self._pass = None
        new_speech = speech.speech_end_samples - max(
            phrase.start_samples, phrase.last_partial_samples
        )
        if final:
            self._start_pass(end_samples, final=True)
        elif new_speech >= 2 * _PARTIAL_STEP_SAMPLES and not phrase.last_partial_samples:
            # After a burst, stop short so that the next pass has more audio to agree on.
            self._start_pass(speech.speech_end_samples - _PARTIAL_STEP_SAMPLES, final=False)
        elif new_speech >= _PARTIAL_STEP_SAMPLES:
            self._start_pass(end_samples, final=False)
        return self._pass

    def _start_pass(self, at_samples: int, *, final: bool) -> None:
        task = asyncio.create_task(self._run_pass(self._phrase, at_samples, final))
        self._tasks.add(task)
        task.add_done_callback(self._on_pass_done)
        self._pass = _Pass(task, at_samples, final)

    def _on_pass_done(self, task: asyncio.Task[Hypothesis | None]) -> None:
        self._tasks.discard(task)
        self._changed.set()

    async def _run_pass(self, phrase: _Phrase, at_samples: int, final: bool) -> Hypothesis | None:
        if not (clip := self._reader.clip(phrase.start_samples, at_samples, phrase.language)):
            return None
        aligned = final and self._reader.turn.wants_words
        return await self._passes(
            replace(clip, prefix=phrase.released, aligned=aligned), final=final
        )

    def _unreleased_text(self, done: _Pass) -> str:
        hypothesis = done.task.result()
        return self._new_text(hypothesis.tokens, hypothesis.language) if hypothesis else ""

    def _new_text(self, tokens: tuple[int, ...], language: str) -> str:
        return self._reader.next_text(tokens[len(self._phrase.released) :], language)

    def _settle(self, done: _Pass) -> Progress:
        """Release the rest of the phrase, with its details."""
        text, heard = self._unreleased_text(done), done.task.result()
        stretch = self._phrase.start_samples, done.at_samples
        details = self._reader.settle(heard, *stretch) if heard else None
        return self._release(text, done.at_samples, details)

    def _release(
        self, text: str, at_samples: int, details: TranscriptDetails | None = None
    ) -> Progress:
        self._reader.text += text
        self._answered_samples = at_samples
        self._reported_samples = max(self._reported_samples, at_samples)
        return Progress(text, self._reported_samples, details=details)

    def _close_phrase(self, done: _Pass) -> Progress:
        progress = self._settle(done)
        self._phrase = _Phrase(self._speech.phrase_ends.popleft(), self._reader.turn.language)
        return progress

    def _take_partial(self, done: _Pass) -> Progress:
        phrase, hypothesis = self._phrase, done.task.result()
        is_usable = hypothesis and hypothesis.is_language_sure and not hypothesis.loops
        tokens = hypothesis.tokens if hypothesis and is_usable else ()
        settled = self._settled(phrase.last_partial, tokens)
        phrase.last_partial, phrase.last_partial_samples = tokens, done.at_samples
        if not hypothesis or not settled:
            return Progress("", self._reported_samples)
        text = self._new_text(settled, hypothesis.language)
        phrase.released, phrase.language = settled, hypothesis.language
        return self._release(text, done.at_samples)

    def _settled(self, earlier: tuple[int, ...], later: tuple[int, ...]) -> tuple[int, ...]:
        """The whole words with which both passes begin, if any of them are new.

        A number or a repeat, and what follows it, waits for the final pass and its full window.
        """
        # The last token of a partial is a guess at a word that was cut off.
        limit = min(len(earlier), len(later)) - 1
        agreed = next((n for n in range(limit) if earlier[n] != later[n]), limit)
        for count in range(agreed, len(self._phrase.released), -1):
            head, rest = map(self._reader.tokenizer.decode, (later[:count], later[count:]))
            is_boundary = rest.startswith(" ") or rest >= _FIRST_UNSPACED_SCRIPT
            if is_boundary and UNFINISHED_CHARACTER not in head and not has_number_or_repeat(head):
                return later[:count]
        return ()
