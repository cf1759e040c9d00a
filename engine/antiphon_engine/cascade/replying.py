"""Produces one reply: the language model writes on while the voice says each clause."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.cascade.faults import Deadlines, deadline, failure
from antiphon_engine.cascade.truncation import Truncation
from antiphon_engine.cascade.voice_shares import VoiceShares
from antiphon_engine.contract.engine import (
    Emit,
    HistoryEntry,
    ReplyAudio,
    ReplyEnded,
    ReplyRequest,
    ReplyStarted,
    ReplyText,
    ToolCall,
    Usage,
)
from antiphon_engine.contract.errors import BackendError, ContextLengthExceeded
from antiphon_engine.contract.parts import (
    Finished,
    Generated,
    GeneratedCall,
    LanguageModel,
    ModelOutput,
    Voice,
)
from antiphon_engine.contract.priority import Priority
from antiphon_engine.contract.tracing import prompt_listener_var, traced
from antiphon_engine.text.clauses import ClauseSplitter, is_speakable
from antiphon_engine.text.reading.reader import Reader, ReplyReading, Utterance
from antiphon_engine.text.reasoning import ReasoningFilter
from antiphon_engine.text.tool_syntax import ToolSyntaxFilter

_CHUNKS_PER_SECOND = 5
# How far the model may run ahead of the voice, and the voice ahead of the caller. Together they
# bound what a speculative reply can waste.
_CLAUSES_AHEAD = 4
_PIECES_AHEAD = 4

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class _Accepted:
    """The model has taken the prompt."""

    usage: Usage
    request: ReplyRequest | None = None
    """Without any history that did not fit."""


@dataclass(frozen=True, slots=True)
class _Said:
    """A clause as it was written. Its audio follows, if it has any."""

    clause: Generated
    spoken_ends: tuple[int, ...] | None


_Piece: TypeAlias = _Accepted | _Said | ModelOutput | Pcm | Exception


@dataclass(slots=True)
class Speaker:
    """What the replies of one session share."""

    model: LanguageModel
    voice: Voice | None
    reader: Reader | None
    deadlines: Deadlines
    hurry_after_s: float
    priority: Priority
    voice_shares: VoiceShares
    dropped_history: list[HistoryEntry] = field(default_factory=list)


class ReplyPipeline:
    """Writes and speaks one reply.

    Starts work at once, and emits nothing until `deliver`, so it can be speculative.
    """

    def __init__(self, speaker: Speaker, request: ReplyRequest) -> None:
        self.request = request
        self.usage = Usage()
        """Counts what has been emitted, not what the model has written ahead."""
        self._speaker = speaker
        self._script: asyncio.Queue[ModelOutput] = asyncio.Queue(_CLAUSES_AHEAD)
        self._pieces: asyncio.Queue[_Piece] = asyncio.Queue(_PIECES_AHEAD)
        self._priority = speaker.priority
        self._is_stopped = False
        self.has_failed = False
        self.task = asyncio.create_task(self._produce())

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.task.cancel()
        if self._pieces.empty():
            self._pieces.put_nowait(Finished(self.usage, hit_limit=False))  # wakes `deliver`

    async def deliver(self, reply_id: str, emit: Emit) -> None:
        first: _Piece = _Accepted(Usage())
        with suppress(TimeoutError):
            async with asyncio.timeout(self._speaker.deadlines.announce_s):
                first = await self._pieces.get()
        piece = first
        while not self._is_stopped:
            match piece:
                case _Accepted():
                    self.usage = piece.usage
                    if piece.request and (listener := prompt_listener_var.get()):
                        listener(reply_id, piece.request)
                    if piece is first:
                        await emit(ReplyStarted(reply_id))
                case Generated():
                    self.usage = piece.usage
                    await emit(ReplyText(reply_id, piece.text))
                case _Said():
                    self.usage = piece.clause.usage
                    await emit(ReplyText(reply_id, piece.clause.text, piece.spoken_ends))
                case GeneratedCall():
                    await emit(ToolCall(reply_id, *astuple(piece)))
                case Finished():
                    self.usage = piece.usage
                    await emit(ReplyEnded(reply_id, piece.usage, piece.hit_limit))
                    return
                case Exception():
                    await emit(failure(piece, reply_id=reply_id))
                    return
                case _:
                    await emit(ReplyAudio(reply_id, piece))
            if not self._is_stopped:
                piece = await self._pieces.get()

    async def _produce(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._write())
                await self._perform()
        except Exception as error:
            self.has_failed = True
            await self._pieces.put(error)

    async def _write(self) -> None:
        """Fill the script: the words, a clause at a time if they are spoken, then the calls."""
        clauses = _Clauses(math.inf if self.request.recite else self._speaker.hurry_after_s)
        calls: list[GeneratedCall] = []
        async with aclosing(_filtered(self._generate(), self.request)) as outputs:
            async for output in outputs:
                if isinstance(output, Finished):
                    break
                if isinstance(output, GeneratedCall):
                    # Held to the end, because a model may put more words after a call.
                    calls.append(output)
                    for clause in clauses.flush():
                        await self._script.put(clause)
                elif self.request.spoken:
                    for clause in clauses.push(output):
                        await self._script.put(clause)
                elif output.text:
                    await self._script.put(output)
        ending: list[ModelOutput] = [*clauses.flush(), *calls, output]
        for line in ending:
            await self._script.put(line)

    async def _generate(self) -> AsyncGenerator[ModelOutput]:
        """The model's output, for as much of the history as fits."""
        speaker, request = self._speaker, self.request
        stall_s = speaker.deadlines.stall_s
        generate = _recite if request.recite else speaker.model.generate
        remembers = request.truncate_history and not (request.out_of_band or request.recite)
        truncation = Truncation(request, speaker.dropped_history if remembers else ())
        while True:
            outputs = traced("language model", generate(truncation.request, speaker.priority))
            async with aclosing(outputs):
                try:
                    # Reading a long prompt on a CPU takes a while.
                    output = await _next(outputs, 2 * stall_s, "language model")
                except ContextLengthExceeded as refusal:
                    if request.truncate_history and truncation.cut_more(refusal):
                        continue
                    raise
                if remembers:
                    speaker.dropped_history = truncation.dropped
                prompt_tokens = output.usage.input_tokens if isinstance(output, Generated) else 0
                await self._pieces.put(_Accepted(Usage(prompt_tokens), truncation.request))
                while output is not None:
                    yield output
                    output = await _next(outputs, stall_s, "language model")
                raise BackendError("reply_cut_short", "The language model stopped in mid-reply.")

    async def _perform(self) -> None:
        voice = self._speaker.voice if self.request.spoken else None
        reading = ReplyReading(self.request)
        while True:
            line = await self._script.get()
            if voice and isinstance(line, Generated):
                await self._say(voice, line, await self._read(reading, line.text))
            else:
                await self._pieces.put(line)
            if isinstance(line, Finished):
                return

    async def _read(self, reading: ReplyReading, written: str) -> Utterance:
        if reader := self._speaker.reader:
            return await reader.read(reading, written, self._priority)
        return Utterance(written.strip(), self.request.voice)

    async def _say(self, voice: Voice, clause: Generated, utterance: Utterance) -> None:
        said = _Said(clause, utterance.spoken_ends)
        if not is_speakable(utterance.text):
            await self._pieces.put(said)
            return
        chunk_samples = voice.rate_hz // _CHUNKS_PER_SECOND
        stall_s = self._speaker.deadlines.stall_s
        speak = partial(voice.speak, utterance.text, utterance.voice, self.request.speed)
        speech = self._speaker.voice_shares.speak(speak, self._priority)
        async with aclosing(traced("voice", speech)) as speech:
            # The words wait for their audio, so that a barge-in leaves none that were never said.
            samples = await _next(speech, stall_s, "voice")
            await self._pieces.put(said)
            while samples is not None:
                self._priority = self._priority.after(
                    len(samples) / voice.rate_hz, time.monotonic()
                )
                for start in range(0, len(samples), chunk_samples):
                    await self._pieces.put(samples[start : start + chunk_samples])
                samples = await _next(speech, stall_s, "voice")


class _Clauses:
    """Regroups tokens into clauses, each with the usage up to its own last token."""

    def __init__(self, hurry_after_s: float) -> None:
        self._splitter = ClauseSplitter()
        self._hurry_after_s = hurry_after_s
        self._began_s = math.inf
        self._tokens: deque[Generated] = deque()
        self._uncounted_chars = 0
        self._usage = Usage()

    def push(self, token: Generated) -> list[Generated]:
        now_s = asyncio.get_running_loop().time()
        if token.text:
            self._began_s = min(self._began_s, now_s)
        if now_s - self._began_s >= self._hurry_after_s:
            self._splitter.hurry()
        self._tokens.append(token)
        return [self._counted(text) for text in self._splitter.push(token.text)]

    def flush(self) -> list[Generated]:
        return [self._counted(text) for text in self._splitter.flush()]

    def _counted(self, text: str) -> Generated:
        self._uncounted_chars += len(text)
        while self._uncounted_chars > 0:
            token = self._tokens.popleft()
            self._uncounted_chars -= len(token.text)
            self._usage = token.usage
        return Generated(text, self._usage)


async def _recite(request: ReplyRequest, _priority: Priority) -> AsyncGenerator[ModelOutput]:
    """Stands in for the language model where a reply's text is already written."""
    yield Generated(request.recite, Usage())
    yield Finished(Usage(), hit_limit=False)


async def _filtered(
    outputs: AsyncGenerator[ModelOutput], request: ReplyRequest
) -> AsyncGenerator[ModelOutput]:
    """The output without reasoning, or tool syntax if it is spoken. A recital is left whole."""
    filters: list[ReasoningFilter | ToolSyntaxFilter] = []
    if not request.recite:
        filters.append(ReasoningFilter())
        if request.spoken:
            filters.append(ToolSyntaxFilter([tool.name for tool in request.tools]))
    async with aclosing(outputs):
        async for output in outputs:
            if isinstance(output, Generated):
                text = output.text
                for each in filters:
                    text = each.push(text)
                output = replace(output, text=text)
            elif isinstance(output, Finished):
                rest = ""
                for each in filters:
                    rest = each.push(rest) + each.flush()
                if rest:
                    yield Generated(rest, output.usage)
            yield output


async def _next(outputs: AsyncGenerator[_T], seconds: float, part: str) -> _T | None:
    async with deadline(seconds, "reply_timeout", f"The {part} gave no output for {seconds:g} s."):
        return await anext(outputs, None)
