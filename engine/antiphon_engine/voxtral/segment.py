"""What a segment is on both back ends: a count of audio in, and of steps out."""

import asyncio
from abc import ABC, abstractmethod
from typing import Self

from antiphon_engine.audio import framing
from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.parts import Progress, SegmentDraft, SegmentOutput


class VoxtralSegment(ABC):
    """Steps that arrive while the reader is busy merge into one `Progress`, so nothing queues."""

    def __init__(self, max_samples: int) -> None:
        self.fed_samples = 0
        self.steps = 0
        self._max_samples = max_samples
        self._ended = False
        self._read_steps = 0
        self._unread_text = ""
        self._draft: SegmentDraft | None = None
        self._error: BackendError | None = None
        self._changed = asyncio.Event()

    @abstractmethod
    def _send_audio(self, pcm: bytes) -> None: ...

    @abstractmethod
    def _send_pause(self) -> None: ...

    @abstractmethod
    def _send_end(self) -> None: ...

    def feed(self, samples: Pcm) -> None:
        if self._ended or self.fed_samples + len(samples) > self._max_samples:
            raise ValueError("A segment takes no audio after its end or past its limit.")
        if len(samples):
            self.fed_samples += len(samples)
            self._draft = None
            self._send_audio(samples.tobytes())

    def pause(self) -> None:
        if self.fed_samples and not self._ended:
            self._send_pause()

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._changed.set()
        if self.fed_samples:
            self._send_end()

    @property
    def flushed(self) -> bool:
        return self._ended and self.steps >= framing.total_steps(self.fed_samples)

    def advance(self, steps: int, text: str) -> None:
        self.steps = steps
        self._unread_text += text
        self._changed.set()

    def offer_draft(self, at_samples: int, text: str) -> None:
        if at_samples == self.fed_samples and not self._ended:
            self._draft = SegmentDraft(text, at_samples)
            self._changed.set()

    def fail(self, error: BackendError) -> None:
        if not self.flushed:
            self._error = self._error or error
            self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SegmentOutput:
        while True:
            if self.steps > self._read_steps:
                self._read_steps = self.steps
                text, self._unread_text = self._unread_text, ""
                return Progress(text, min(self.fed_samples, _samples_heard(self.steps)))
            if self._error:
                raise self._error
            if self._draft:
                draft, self._draft = self._draft, None
                return draft
            if self.flushed:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()


def _samples_heard(steps: int) -> int:
    return (steps + framing.DELAY_TOKENS) * framing.TOKEN_SAMPLES + framing.LOOK_AHEAD_SAMPLES
