"""The local recogniser: Whisper in 8 bits on onnxruntime."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import ModelInfo, Turn
from antiphon_engine.contract.parts import Segment
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.threads import (
    CancelToken,
    ModelThreads,
    detached,
    threads_per_call,
    usable_cores,
)
from antiphon_engine.onnx_kit.tokenizer import Tokenizer
from antiphon_engine.whisper.chinese_script import converters
from antiphon_engine.whisper.convert import convert_whisper
from antiphon_engine.whisper.file_segment import FileSegment
from antiphon_engine.whisper.model import (
    FULL_WINDOW_SAMPLES,
    PADDING_SAMPLES,
    Clip,
    Hypothesis,
    WhisperModel,
)
from antiphon_engine.whisper.reader import Reader
from antiphon_engine.whisper.segment import LiveSegment

DEFAULT_MODEL = "openai/whisper-base"
LONGEST_SEGMENT_SAMPLES = FULL_WINDOW_SAMPLES - PADDING_SAMPLES
_STREAMS_PER_CORE = 4
_CORES_PER_FILE_PASS = 4
_PARTIAL_NICENESS, _FILE_NICENESS = 5, 10


class WhisperRecogniser:
    """A `Recogniser` that runs Whisper on the CPU.

    Partials and files have models and threads of their own, at a lower priority.

    A live final therefore never queues behind either, and takes the CPU from one that is running. A
    file asks for one pass at a time, so in their queue files take turns.
    """

    max_conversations = None
    kv_capacity_tokens = None
    gives_drafts = reads_windows = reads_context = True
    restarts = end_tokens = 0
    text_lag_samples = None
    strained = False

    def __init__(
        self,
        model: str | None,
        detector: VoiceDetector,
        max_segment_samples: int = LONGEST_SEGMENT_SAMPLES,
        max_model_len: int | None = None,
    ) -> None:
        """`max_model_len` is only reported: it is the segment's length as clients know it."""
        self._name = model or DEFAULT_MODEL
        self._detector = detector
        self.info = ModelInfo(self._name, "listening", max_model_len)
        self.max_segment_samples = max_segment_samples
        self.max_streams = _STREAMS_PER_CORE * max(2, usable_cores())
        self.healthy = False
        # At least two, so that a final does not wait for a draft that has lapsed.
        final_count = max(2, usable_cores() // 4)
        self._final_threads = ModelThreads("recogniser", final_count)
        self._partial_threads = ModelThreads("recogniser", 1)
        file_count = max(1, usable_cores() // _CORES_PER_FILE_PASS)
        self._file_threads = ModelThreads("recogniser", file_count)

    async def start(self) -> None:
        folder = await detached(lambda: store.converted(self._name, "whisper", convert_whisper))
        await self._final_threads.run(lambda cancel: self._load(folder, cancel))
        self.healthy = True

    def _load(self, folder: Path, cancel: CancelToken) -> None:
        with store.loading(folder):
            self._tokenizer = tokenizer = Tokenizer(folder)
            build = partial(WhisperModel, folder, tokenizer)
            self._finals = build(threads_per_call())
            partial_threads = min(threads_per_call(), max(1, usable_cores() // 2))
            self._partials = build(partial_threads, _PARTIAL_NICENESS)
            self._files = build(min(_CORES_PER_FILE_PASS, usable_cores()), _FILE_NICENESS)
            converters()
            silence = Clip(np.zeros(LISTEN_RATE_HZ, np.int16))
            self._finals.transcribe(silence, cancel, final=False)

    async def aclose(self) -> None:
        self.healthy = False
        await self._file_threads.aclose()
        await self._partial_threads.aclose()
        await self._final_threads.aclose()

    async def wait_healthy(self) -> None:
        """Returns at once. It runs in this process, so it is never away restarting."""

    @asynccontextmanager
    async def open_segment(self, turn: Turn, priority: Priority = LIVE) -> AsyncIterator[Segment]:
        # A recording's full windows would hold up live finals, whatever session sent it.
        can_wait = priority.is_background or turn.from_file
        passes = self._transcribe_file if can_wait else self._transcribe
        kind = FileSegment if turn.from_file else LiveSegment
        segment = kind(Reader(turn, self._tokenizer, self._detector), passes)
        try:
            yield segment
        finally:
            await segment.aclose()

    async def _transcribe_file(self, clip: Clip, *, final: bool) -> Hypothesis:
        return await self._file_threads.run(partial(self._files.transcribe, clip, final=final))

    async def _transcribe(self, clip: Clip, *, final: bool) -> Hypothesis:
        threads = self._final_threads if final else self._partial_threads
        model = self._finals if final else self._partials
        return await threads.run(lambda cancel: model.transcribe(clip, cancel, final=final))
