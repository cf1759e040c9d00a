"""Reads a segment of a recording once it is whole, in as few of Whisper's windows as will do.

A window has one language, so a segment is divided where its language changes. If Whisper loops or
skips speech in a window, that window is read again phrase by phrase.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import groupby, pairwise

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.parts import Progress
from antiphon_engine.whisper.model import Hypothesis
from antiphon_engine.whisper.reader import HEARTBEAT_S, Passes, Reader

# Enough to carry on a sentence. Each token of it costs time.
_CONTEXT_CHARS = 80


class FileSegment:
    def __init__(self, reader: Reader, passes: Passes) -> None:
        self._reader = reader
        self._speech = reader.speech
        self._passes = passes
        self._ended = asyncio.Event()
        self._outputs: list[Progress] = []
        """Bounded by the segment's phrases."""
        self._task = asyncio.create_task(self._read())

    def feed(self, samples: Pcm) -> None:
        self._speech.add(samples)

    def expect_pause(self) -> None:
        """Does nothing."""

    def pause(self, silent_samples: int = 0) -> None:
        """Does nothing. No reply waits on a recording, so it gives no drafts."""

    def end(self) -> None:
        self._ended.set()

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def __aiter__(self) -> AsyncIterator[Progress]:
        # A file gives way to other work, so waiting is not a stall.
        while not (await asyncio.wait([self._task], timeout=HEARTBEAT_S))[0]:
            yield Progress("", 0)
        self._task.result()
        for output in self._outputs:
            yield output

    async def _read(self) -> None:
        await self._ended.wait()
        await self._speech.score()
        await self._read_window(0, self._speech.samples, self._reader.turn.language)

    async def _read_window(self, start: int, end: int, language: str | None) -> None:
        speech, edges = self._speech, self._speech.stretch_edges(start, end)
        if not (clip := self._reader.clip(start, end, language)):
            self._outputs.append(Progress("", end))
            return
        clip = replace(
            clip,
            context=self._reader.turn.memory.recent_text,
            full_window=True,
            aligned=True,
            stretch_edges=tuple(speech.in_clip(start, end, edge) for edge in edges),
        )
        heard = await self._passes(clip, final=True)
        if heard.stretch_languages:
            stretches = zip(heard.stretch_languages, pairwise(edges), strict=True)
            for spoken, run in groupby(stretches, lambda stretch: stretch[0]):
                places = [place for _, stretch in run for place in stretch]
                await self._read_window(places[0], places[-1], spoken)
        elif len(edges) > 2 and self._went_wrong(heard, start, end):
            phrase_ends = [place for place in speech.phrase_ends if start < place < end]
            # Every stretch was found to be in the window's language.
            spoken = heard.language if heard.is_language_sure else language
            for phrase in pairwise([start, *phrase_ends, end] if phrase_ends else edges):
                await self._read_phrase(*phrase, spoken)
        else:
            self._settle(heard, start, end)

    async def _read_phrase(self, start: int, end: int, language: str | None) -> None:
        if clip := self._reader.clip(start, end, language):
            self._settle(await self._passes(replace(clip, aligned=True), final=True), start, end)

    def _went_wrong(self, heard: Hypothesis, start: int, end: int) -> bool:
        skipped = self._speech.unread(start, end, heard.pieces)
        return heard.ran_on or not heard.tokens or bool(skipped)

    def _settle(self, heard: Hypothesis, start: int, end: int) -> None:
        reader, memory = self._reader, self._reader.turn.memory
        text = reader.next_text(heard.tokens, heard.language)
        reader.text += text
        if text:
            earlier = memory.recent_text if memory.language in (None, heard.language) else ""
            memory.recent_text = "" if heard.loops else _tail(earlier + text)
        self._outputs.append(Progress(text, end, details=reader.settle(heard, start, end)))


def _tail(text: str) -> str:
    """The last whole words that fit in the context."""
    tail = text[-_CONTEXT_CHARS:]
    return tail[max(0, tail.find(" ")) :]
