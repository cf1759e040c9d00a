"""What a recogniser is to the server when its model runs in a host process."""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias

from antiphon_engine.contract.delays import STRAIN_MEMORY_S
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting
from antiphon_engine.contract.parts import Segment
from antiphon_engine.voxtral import DEFAULT_MODEL
from antiphon_engine.voxtral.link import Capacity, Command, Report
from antiphon_engine.voxtral.recogniser import VoxtralRecogniser
from antiphon_engine.voxtral.segment import VoxtralSegment

Send: TypeAlias = Callable[[Command, bytes], None]


class Reader(Protocol):
    """Takes what the host says of one stream."""

    def advance(self, steps: int, text: str) -> None: ...
    def offer_draft(self, at_samples: int, text: str) -> None: ...
    def fail(self, error: BackendError) -> None: ...


class _LinkedSegment(VoxtralSegment):
    send: Send

    def _send_audio(self, pcm: bytes) -> None:
        self.send(Command.AUDIO, pcm)

    def _send_pause(self) -> None:
        self.send(Command.PAUSE, b"")

    def _send_end(self) -> None:
        self.send(Command.END, b"")


class LinkedVoxtral(VoxtralRecogniser, ABC):
    gives_drafts = True

    def __init__(self, model: str | None, max_model_len: int | None) -> None:
        super().__init__(model or DEFAULT_MODEL, max_model_len)
        self.capacity = Capacity(max_streams=0, kv_streams=0, slots=0)
        self._readers: dict[int, Reader] = {}
        self._stream_ids = itertools.count()
        self._strained_until_s = 0.0

    @abstractmethod
    def open_stream(self, reader: Reader) -> AbstractAsyncContextManager[Send]:
        """Waits for a free slot. Raises `RecogniserRestarting`."""

    @property
    def max_streams(self) -> int:
        return self.capacity["max_streams"]

    @property
    def kv_capacity_tokens(self) -> int | None:
        return self.capacity["kv_streams"] * self._max_model_len

    @property
    def strained(self) -> bool:
        return time.monotonic() < self._strained_until_s

    @contextlib.asynccontextmanager
    async def open_segment(self, turn: Turn) -> AsyncIterator[Segment]:
        segment = _LinkedSegment(self.max_segment_samples)
        async with self.open_stream(segment) as segment.send:
            yield segment

    def _take(self, report: Report) -> None:
        for stream_id, steps, text in report.get("progress", ()):
            if reader := self._readers.get(stream_id):
                reader.advance(steps, text)
        for stream_id, at_samples, text in report.get("drafts", ()):
            if reader := self._readers.get(stream_id):
                reader.offer_draft(at_samples, text)
        if "strained" in report:
            self._strained_until_s = time.monotonic() + STRAIN_MEMORY_S
        if "ready" in report:
            self.capacity = report["ready"]
            self._healthy.set()
        if "fault" in report:
            self._healthy.clear()
            for reader in self._readers.values():
                reader.fail(restarting())


def restarting() -> RecogniserRestarting:
    return RecogniserRestarting("The speech recogniser has stopped and is restarting.")
