"""A recogniser with Voxtral's framing, delay and flush, and a GPU's batched steps."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from antiphon_engine.audio import framing
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.engine import ModelInfo, Turn
from antiphon_engine.contract.errors import BackendError, RecogniserRestarting, StartupError
from antiphon_engine.contract.parts import Progress, Segment, SegmentDraft, SegmentOutput
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.sim.options import SimOptions
from antiphon_engine.sim.words import Word, WordFinder

DEFAULT_MODEL_LEN = 2048
# As made up as the words, so that a client which reads these figures can be tested.
_CONFIDENCE = TranscriptDetails(avg_logprob=-0.25, no_speech_prob=0.01)
_MAX_STREAMS = 512
# When steps take no time, this many are run between two turns of the event loop.
_INSTANT_STEPS = 128
# A GPU does not wait for a busy event loop, so steps that are this late are made up for.
_CATCH_UP_S = 0.05


class _SimSegment:
    def __init__(
        self, limit_samples: int, on_ready: Callable[["_SimSegment"], None], gives_drafts: bool
    ) -> None:
        self._gives_drafts = gives_drafts
        self._limit_samples = limit_samples
        self._on_ready = on_ready
        self._finder = WordFinder()
        self._unheard: list[Pcm] = []
        self._heard_samples = 0
        self._fed_samples = 0
        self._words: deque[Word] = deque()
        self._text = ""
        self._steps_ready = 0
        self._is_ended = False
        self._wants_draft = False
        self._changed = asyncio.Event()
        self._error: BackendError | None = None
        self.steps_done = 0
        self.fault: str | None = None

    @property
    def steps_due(self) -> int:
        return self._steps_ready - self.steps_done

    def feed(self, samples: Pcm) -> None:
        self._fed_samples += len(samples)
        if self._fed_samples > self._limit_samples:
            raise BackendError("context_length_exceeded", "The audio overran the model's context.")
        self._unheard.append(samples)
        self._wants_draft = False
        self._set_steps_ready(framing.VOXTRAL_DEFAULT_FRAMING.steps_ready(self._fed_samples))

    def expect_pause(self) -> None:
        """Does nothing."""

    def pause(self, silent_samples: int = 0) -> None:
        self._wants_draft = self._gives_drafts
        self._changed.set()

    def end(self) -> None:
        self._is_ended = True
        self._wants_draft = False
        self._set_steps_ready(framing.VOXTRAL_DEFAULT_FRAMING.total_steps(self._fed_samples))
        self._changed.set()

    def advance(self, steps: int) -> None:
        self.steps_done += steps
        self._changed.set()

    def fail(self, error: BackendError) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[SegmentOutput]:
        reported = 0
        while True:
            if self._error:
                raise self._error
            if reported < self.steps_done:
                reported = self.steps_done
                for output in self._outputs(reported):
                    yield output
            elif self._is_ended and not self.steps_due and self.fault != "no_final":
                return
            elif self._wants_draft and not self.steps_due:
                self._wants_draft = False
                yield self._draft()
            else:
                self._changed.clear()
                await self._changed.wait()

    def _set_steps_ready(self, steps: int) -> None:
        if steps > self._steps_ready:
            self._steps_ready = steps
            self._on_ready(self)

    def _outputs(self, steps: int) -> list[Progress]:
        """Step k says the words that ended in frame k, having read the delay's frames beyond it."""
        said_samples = steps * framing.TOKEN_SAMPLES
        if said_samples > self._heard_samples:
            self._hear()
        outputs = []
        while self._words and self._words[0].end_samples <= said_samples:
            word = self._words.popleft()
            if self.fault != "blanks":
                self._text += f" {word.text}"
                step = -(-word.end_samples // framing.TOKEN_SAMPLES)
                samples = self._decoded_samples(step)
                outputs.append(Progress(f" {word.text}", samples, word.end_samples, _CONFIDENCE))
        decoded_samples = self._decoded_samples(steps)
        if not outputs or outputs[-1].decoded_samples < decoded_samples:
            outputs.append(Progress("", decoded_samples))
        return outputs

    def _decoded_samples(self, steps: int) -> int:
        return min(framing.VOXTRAL_DEFAULT_FRAMING.samples_heard(steps), self._fed_samples)

    def _hear(self) -> None:
        self._words += self._finder.push(join(self._unheard))
        self._unheard.clear()
        self._heard_samples = self._fed_samples
        if self._is_ended:
            self._words += self._finder.ending()
            self._heard_samples = self._steps_ready * framing.TOKEN_SAMPLES

    def _draft(self) -> SegmentDraft:
        self._hear()
        words = [] if self.fault == "blanks" else [*self._words, *self._finder.ending()]
        rest = "".join(f" {word.text}" for word in words)
        return SegmentDraft(self._text + rest, self._fed_samples)


class SimRecogniser:
    max_streams = _MAX_STREAMS
    max_conversations = None
    kv_capacity_tokens = None
    end_tokens = 0
    reads_windows = reads_context = False
    text_lag_samples = framing.VOXTRAL_DEFAULT_FRAMING.delay_tokens * framing.TOKEN_SAMPLES

    def __init__(self, max_model_len: int | None, options: SimOptions) -> None:
        max_model_len = DEFAULT_MODEL_LEN if max_model_len is None else max_model_len
        if max_model_len < framing.MIN_MODEL_LEN:
            raise StartupError(f"--max-model-len must be at least {framing.MIN_MODEL_LEN}.")
        self.info = ModelInfo("sim-listener", "listening", max_model_len)
        self.max_segment_samples = framing.VOXTRAL_DEFAULT_FRAMING.max_segment_samples(
            max_model_len
        )
        self.gives_drafts = options.drafts
        self.restarts = 0
        self.strained = False
        self.steps = 0
        self._options = options
        self._fault_step = int(options.fault_after_s * LISTEN_RATE_HZ) // framing.TOKEN_SAMPLES
        self._faults = 0
        self._open: set[_SimSegment] = set()
        # A dict for its order, which decides who meets a fault first.
        self._ready: dict[_SimSegment, None] = {}
        self._has_work = asyncio.Event()
        self._alive = asyncio.Event()
        self._stepping: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return self._alive.is_set()

    async def wait_healthy(self) -> None:
        await self._alive.wait()

    async def start(self) -> None:
        self._stepping = asyncio.create_task(self._run())
        self._alive.set()

    async def aclose(self) -> None:
        self._alive.clear()
        if self._stepping:
            self._stepping.cancel()
            await asyncio.wait([self._stepping])

    @asynccontextmanager
    async def open_segment(self, turn: Turn, priority: Priority = LIVE) -> AsyncIterator[Segment]:
        if not self.healthy:
            raise RecogniserRestarting("The simulated engine is restarting.")
        segment = _SimSegment(self.max_segment_samples, self._schedule, self.gives_drafts)
        self._open.add(segment)
        try:
            yield segment
        finally:
            self._open.discard(segment)
            self._ready.pop(segment, None)

    def _schedule(self, segment: _SimSegment) -> None:
        if segment.fault != "stall" and segment in self._open:
            self._ready[segment] = None
            self._has_work.set()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        options = self._options
        free_at = loop.time()
        while True:
            if not self._ready:
                self._has_work.clear()
                await self._has_work.wait()
                free_at = loop.time()
            batch = list(self._ready)
            if options.step_ms:
                step_s = (options.step_ms + options.step_ms_per_stream * len(batch)) / 1000
                free_at = max(free_at, loop.time() - _CATCH_UP_S) + step_s
                if free_at > loop.time():
                    await asyncio.sleep(free_at - loop.time())
            else:
                await asyncio.sleep(0)
            for segment in batch:
                if segment in self._ready:
                    self._step(segment)
            if not self.healthy:
                await asyncio.sleep(options.restart_s)
                self.restarts += 1
                self._alive.set()

    def _step(self, segment: _SimSegment) -> None:
        options = self._options
        steps = 1 if options.step_ms else min(segment.steps_due, _INSTANT_STEPS)
        has_faults_left = options.fault_count is None or self._faults < options.fault_count
        if options.fault and has_faults_left and not segment.fault:
            steps = min(steps, self._fault_step - segment.steps_done)
            if steps <= 0:
                self._strike(segment)
                return
        self.steps += steps
        segment.advance(steps)
        if not segment.steps_due:
            del self._ready[segment]

    def _strike(self, segment: _SimSegment) -> None:
        self._faults += 1
        segment.fault = self._options.fault
        if segment.fault == "stall":
            del self._ready[segment]
        elif segment.fault == "die":
            self._alive.clear()
            self._ready.clear()
            while self._open:
                self._open.pop().fail(RecogniserRestarting("The simulated engine died."))
