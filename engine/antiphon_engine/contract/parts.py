"""The three parts of a cascade: a recogniser, a language model and a voice.

A part raises `BackendError` when it fails, and puts a deadline on every call that leaves the
process. Closing one of its generators or contexts stops that work.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.engine import ModelInfo, ReplyRequest, Turn, Usage
from antiphon_engine.contract.priority import LIVE, Priority


class CascadePart(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    async def start(self) -> None:
        """Load and warm up, without blocking the event loop. Raises `StartupError`."""

    async def aclose(self) -> None:
        """Release everything, also after a failed or cancelled `start`."""


@dataclass(frozen=True, slots=True)
class Progress:
    text: str
    """New text, possibly empty. Never revised, and free of control tokens."""
    decoded_samples: int
    """How much of the segment's audio the model has been through."""
    words_end_samples: int | None = None
    """Where in that audio the words of `text` ended, if the model says."""
    details: TranscriptDetails | None = None
    """Of the audio since the last details, for which there will be no more text.

    Its `words` may be parts of words, and their times count from the start of the segment.
    """
    cache_is_full: bool = False
    """Segments are waiting their turn for the model's memory, so each should be kept short.

    Such an output carries nothing else.
    """


@dataclass(frozen=True, slots=True)
class SegmentDraft:
    text: str
    """The segment's whole text, if it were to end at a pause."""
    at_samples: int
    """How much audio had been fed before that pause."""


SegmentOutput: TypeAlias = Progress | SegmentDraft


class Segment(Protocol):
    """One request to the listening model, of at most `max_segment_samples` of audio."""

    def feed(self, samples: Pcm) -> None: ...

    def expect_pause(self) -> None:
        """A `pause` is likely to follow, so work on its draft may begin. It changes no output."""

    def pause(self, silent_samples: int = 0) -> None:
        """Ask for a `SegmentDraft`. A later `feed` or `end` may make it lapse."""

    def end(self) -> None:
        """No more audio: pad the tail once and flush."""

    def __aiter__(self) -> AsyncIterator[SegmentOutput]:
        """The model's output. Stops once the flush is done."""


class Recogniser(CascadePart, Protocol):
    @property
    def max_segment_samples(self) -> int: ...

    @property
    def max_streams(self) -> int:
        """How many sessions it can serve at once if their callers never stop speaking."""

    @property
    def max_conversations(self) -> int | None:
        """How many if their callers stop to hear replies, where that is more."""

    @property
    def kv_capacity_tokens(self) -> int | None: ...

    @property
    def text_lag_samples(self) -> int | None:
        """How much decoded speech may await its text before that counts as missing.

        None if it never falls silent, but gives text or a `Gap` for all speech.
        """

    @property
    def end_tokens(self) -> int:
        """How often the model has marked the end of its text while the audio went on."""

    @property
    def gives_drafts(self) -> bool:
        """Its segments answer `pause`."""

    @property
    def reads_windows(self) -> bool:
        """It encodes a window of fixed length, however short the audio is."""

    @property
    def reads_context(self) -> bool:
        """It reads a file's turn in the light of the one before, which must have finished."""

    @property
    def healthy(self) -> bool: ...

    @property
    def restarts(self) -> int: ...

    @property
    def strained(self) -> bool:
        """Another stream would make every turn late. False where that cannot be known."""

    async def wait_healthy(self) -> None:
        """Return when it can take segments again, after `RecogniserRestarting`."""

    def open_segment(
        self, turn: Turn, priority: Priority = LIVE
    ) -> AbstractAsyncContextManager[Segment]:
        """Begin a request for a turn's audio.

        If no slot is free, this or the segment's first output waits for one.
        """


@dataclass(frozen=True, slots=True)
class Generated:
    text: str
    usage: Usage
    """The reply's usage so far."""


@dataclass(frozen=True, slots=True)
class GeneratedCall:
    """More of a tool call's arguments. Calls never interleave."""

    call_id: str
    name: str
    arguments: str
    attachment: str = ""


@dataclass(frozen=True, slots=True)
class Finished:
    usage: Usage
    hit_limit: bool


ModelOutput: TypeAlias = Generated | GeneratedCall | Finished


class LanguageModel(CascadePart, Protocol):
    @property
    def calls_tools(self) -> bool: ...

    def generate(
        self, request: ReplyRequest, priority: Priority = LIVE
    ) -> AsyncGenerator[ModelOutput]:
        """Stream a reply to the whole of `request.history`, ending with `Finished`.

        Raises `ContextLengthExceeded` before the first output if the prompt leaves no position.
        """


class Voice(CascadePart, Protocol):
    @property
    def rate_hz(self) -> int: ...

    @property
    def restarts(self) -> int: ...

    @property
    def strained(self) -> bool:
        """Another session would make replies late. False where that cannot be known."""

    def speak(
        self, text: str, voice: str, speed: float, priority: Priority = LIVE
    ) -> AsyncGenerator[Pcm]:
        """Say one clause. Any voice name is accepted, and mapped to a voice that it has."""
