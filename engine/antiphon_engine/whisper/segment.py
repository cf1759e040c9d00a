"""Streams a transcript from Whisper, which only reads whole clips.

A segment is read phrase by phrase. While a phrase is being spoken, partial passes read it so far,
and the words on which two in a row agree are released. Every later pass over the phrase must begin
with those words, so none is ever revised.

A file's segment is read in one pass at its end, and phrase by phrase only if that goes wrong.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.parts import Progress, SegmentDraft, SegmentOutput
from antiphon_engine.onnx_kit.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.whisper.backchannel_prompt import prompt_for
from antiphon_engine.whisper.chinese_script import tidy
from antiphon_engine.whisper.full_window import has_number_or_repeat
from antiphon_engine.whisper.model import Clip, Hypothesis
from antiphon_engine.whisper.speech_map import FRAMES_PER_S, SpeechMap

_MIN_SPEECH_FRAMES = 2
_PARTIAL_STEP_SAMPLES = LISTEN_RATE_HZ * 2 // 5
_MAX_UNANSWERED_FRAMES = 5 * FRAMES_PER_S
_HEARTBEAT_S = 1.0
_FIRST_UNSPACED_SCRIPT = "\u0e00"
# Enough to carry on a sentence. Each token of it costs time.
_CONTEXT_CHARS = 80
# No token takes this long to say, so one that is aligned with as much stands for skipped words.
_SKIPPED_SPEECH_FRAMES = 3 * FRAMES_PER_S // 2


class Passes(Protocol):
    async def __call__(self, clip: Clip, *, final: bool) -> Hypothesis: ...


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


class WhisperSegment:
    def __init__(
        self, turn: Turn, passes: Passes, tokenizer: Tokenizer, detector: VoiceDetector
    ) -> None:
        self._turn = turn
        self._passes = passes
        self._tokenizer = tokenizer
        self._speech = SpeechMap(detector)
        self._changed = asyncio.Event()
        self._paused = self._ended = False
        self._pass: _Pass | None = None
        self._tasks: set[asyncio.Task[Hypothesis | None]] = set()
        self._phrase = _Phrase(0, turn.language)
        self._is_read_whole = turn.from_file
        self._text = ""
        self._answered_samples = 0
        self._reported_samples = 0

    def feed(self, samples: Pcm) -> None:
        if len(samples):
            self._speech.add(samples)
            self._paused = False
            self._changed.set()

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
            elif self._is_read_whole and self._speech.phrase_ends and self._went_wrong(current):
                self._is_read_whole, self._pass = False, None
                continue
            elif not self._is_read_whole and (not current.final or self._speech.phrase_ends):
                self._pass = None
                yield self._close_phrase(current) if current.final else self._take_partial(current)
                continue
            elif self._ended:
                yield self._settle(current)
                return
            elif not current.drafted:
                current.drafted = True
                yield SegmentDraft(self._text + self._unreleased_text(current), current.at_samples)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_S):
                    await self._changed.wait()
            # Partials and files give way to other work, so waiting for them is not a stall.
            if not self._changed.is_set() and (not self._ended or self._turn.from_file):
                yield Progress("", self._reported_samples)

    def _is_caught_up(self) -> bool:
        """Whether to report the audio as decoded. That is put off while much has no text yet."""
        speech = self._speech
        unanswered = speech.voiced_frames(self._answered_samples, speech.samples)
        is_waiting = self._turn.from_file or unanswered >= _MAX_UNANSWERED_FRAMES
        return not is_waiting and self._reported_samples < speech.samples

    def _wanted_pass(self) -> _Pass | None:
        """Drop a pass that is of no more use, and start the one that is due."""
        speech, phrase, current = self._speech, self._phrase, self._pass
        if self._is_read_whole:
            if self._ended and not current:
                self._start_pass(speech.samples, final=True)
            return self._pass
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
        if self._speech.voiced_frames(phrase.start_samples, at_samples) < _MIN_SPEECH_FRAMES:
            return None
        turn, is_whole = self._turn, self._is_read_whole
        clip = Clip(
            self._speech.clip(phrase.start_samples, at_samples),
            language=phrase.language,
            remembered_language=turn.memory.language,
            prompt=prompt_for(turn, self._speech.voiced_frames(0, at_samples)),
            keywords=turn.keywords,
            context=turn.memory.recent_text if is_whole else "",
            temperature=turn.temperature,
            prefix=phrase.released,
            full_window=is_whole,
            aligned=final and (turn.wants_words or is_whole),
        )
        return await self._passes(clip, final=final)

    def _unreleased_text(self, done: _Pass) -> str:
        hypothesis = done.task.result()
        return self._new_text(hypothesis.tokens, hypothesis.language) if hypothesis else ""

    def _new_text(self, tokens: tuple[int, ...], language: str) -> str:
        text = self._tokenizer.decode(tokens[len(self._phrase.released) :])
        return tidy(text.replace(UNFINISHED_CHARACTER, ""), self._text, language, self._turn)

    def _went_wrong(self, done: _Pass) -> bool:
        """Whether a pass over the whole segment looped, or left out some of its speech."""
        hypothesis = done.task.result()
        if not hypothesis:
            return False
        if hypothesis.ran_on or not hypothesis.tokens:
            return True
        edges_s = [piece.end_s for piece in hypothesis.pieces]
        return self._speech.most_speech_between(edges_s) >= _SKIPPED_SPEECH_FRAMES

    def _settle(self, done: _Pass) -> Progress:
        """Release the rest of the phrase, with its details."""
        turn, text, heard = self._turn, self._unreleased_text(done), done.task.result()
        if not heard:
            return self._release(text, done.at_samples)
        if not heard.tokens:
            return self._release(text, done.at_samples, TranscriptDetails())
        if heard.is_language_sure:
            turn.memory.language = heard.language
        if turn.from_file:
            turn.memory.recent_text = "" if heard.loops else _tail(turn.memory.recent_text + text)
        details = TranscriptDetails(languages=(heard.language,), warnings=heard.warnings)
        if turn.from_file or turn.wants_words:
            pieces = heard.pieces if turn.wants_words else ()
            words = tuple(self._speech.place(pieces, self._phrase.start_samples, done.at_samples))
            details = replace(
                details,
                words=words,
                avg_logprob=heard.avg_logprob,
                no_speech_prob=heard.no_speech_prob,
            )
        return self._release(text, done.at_samples, details)

    def _release(
        self, text: str, at_samples: int, details: TranscriptDetails | None = None
    ) -> Progress:
        self._text += text
        self._answered_samples = at_samples
        self._reported_samples = max(self._reported_samples, at_samples)
        return Progress(text, self._reported_samples, details=details)

    def _close_phrase(self, done: _Pass) -> Progress:
        progress = self._settle(done)
        self._phrase = _Phrase(self._speech.phrase_ends.popleft(), self._turn.language)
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
            head, rest = map(self._tokenizer.decode, (later[:count], later[count:]))
            is_boundary = rest.startswith(" ") or rest >= _FIRST_UNSPACED_SCRIPT
            if is_boundary and UNFINISHED_CHARACTER not in head and not has_number_or_repeat(head):
                return later[:count]
        return ()


def _tail(text: str) -> str:
    """The last whole words that fit in the context."""
    tail = text[-_CONTEXT_CHARS:]
    return tail[max(0, tail.find(" ")) :]
