"""What a segment is on both back ends: a count of audio in, and of steps out."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from typing import Self

from antiphon_engine.audio.framing import LONGEST_WORD_TOKENS, TOKEN_SAMPLES, Framing
from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.parts import Progress, SegmentDraft, SegmentOutput


class VoxtralSegment(ABC):
    """One request to Voxtral, on any back end.

    The context bounds what waits for the reader: at most one `Progress` for each step.
    """

    def __init__(self, framing: Framing, max_model_len: int) -> None:
        self.fed_samples = 0
        self.steps = 0
        self._framing = framing
        self._max_samples = framing.max_segment_samples(max_model_len)
        self._ended = False
        self._reported_steps = 0
        self._unread: deque[Progress] = deque()
        self._marker_steps = 0
        """Up to the last step with no text, which before a word is its marker."""
        self._draft: SegmentDraft | None = None
        self._error: BackendError | None = None
        self._cache_is_full = False
        self._changed = asyncio.Event()

    @abstractmethod
    def _send_audio(self, pcm: bytes) -> None: ...

    @abstractmethod
    def expect_pause(self) -> None: ...

    @abstractmethod
    def pause(self, silent_samples: int = 0) -> None: ...

    @abstractmethod
    def _send_end(self) -> None: ...

    def feed(self, samples: Pcm) -> None:
        if self._ended or self.fed_samples + len(samples) > self._max_samples:
            raise ValueError("A segment takes no audio after its end or past its limit.")
        if len(samples):
            self.fed_samples += len(samples)
            self._draft = None
            self._framing = self._framing.after_silence(0)
            self._send_audio(samples.tobytes())

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._changed.set()
        if self.fed_samples:
            self._send_end()

    @property
    def flushed(self) -> bool:
        return self._ended and self.steps >= self._framing.total_steps(self.fed_samples)

    def take_step(self, text: str) -> None:
        self.steps += 1
        self._changed.set()
        if not text:
            self._marker_steps = self.steps
            return
        # A marker comes as its words end. Text that runs on without one cannot trail far.
        end_samples = max(self._marker_steps, self.steps - LONGEST_WORD_TOKENS) * TOKEN_SAMPLES
        if self._unread and self._reported_steps == self.steps - 1:
            text = self._unread.pop().text + text
        self._unread.append(self._progress(text, min(end_samples, self.fed_samples)))

    def offer_draft(self, at_samples: int, text: str) -> None:
        if at_samples == self.fed_samples and not self._ended:
            self._draft = SegmentDraft(text, at_samples)
            self._changed.set()

    def note_full_cache(self) -> None:
        self._cache_is_full = True
        self._changed.set()

    def fail(self, error: BackendError) -> None:
        if not self.flushed:
            self._error = self._error or error
            self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SegmentOutput:
        while True:
            if self._unread:
                return self._unread.popleft()
            if self.steps > self._reported_steps:
                return self._progress("", None)
            if self._error:
                raise self._error
            if self._draft:
                draft, self._draft = self._draft, None
                return draft
            if self.flushed:
                raise StopAsyncIteration
            if self._cache_is_full:
                self._cache_is_full = False
                return replace(self._progress("", None), cache_is_full=True)
            self._changed.clear()
            await self._changed.wait()

    def _progress(self, text: str, words_end_samples: int | None) -> Progress:
        self._reported_steps = self.steps
        decoded_samples = min(self.fed_samples, self._framing.samples_heard(self.steps))
        return Progress(text, decoded_samples, words_end_samples)
