"""Kokoro as a `HostedModel`: it keeps every worker's phrases, and says the earliest due first."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from antiphon_engine.contract.priority import Priority
from antiphon_engine.host.messages import HostKind, HostMessage
from antiphon_engine.host.process import GPU_POLL_S
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.messages import Description, KokoroKind, Order
from antiphon_engine.kokoro.phrase import Lane, Phrase, PhraseRunner, Wave, finished

# Phrases cost less side by side, so one that is not yet needed waits a moment for others.
_GATHER_S = 0.15
_SAFE_LEAD_S = 0.3


class _Waiting(NamedTuple):
    priority: Priority
    phrase: Phrase
    start_by_s: float


class PhraseQueue:
    # A reply has one phrase here at a time, so the sessions bound the queue before this does.
    slots = 1 << 16

    def __init__(
        self, files: Files, runner: PhraseRunner, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.description: Mapping[str, Any] = Description(
            runner=runner.name,
            voices=list(files.styles),
            vocabulary=files.vocabulary,
            max_phonemes=runner.max_phonemes,
        )
        self.strained_late_s = runner.strained_s
        self.counts: Counter[str] = Counter()
        self._styles = files.styles
        self._free_lanes = list(runner.lanes)
        self._busy_lanes: dict[Lane, tuple[int, _Waiting]] = {}
        self._wanted: set[int] = set()
        self._clock = clock
        self._waiting: dict[int, _Waiting] = {}
        self._news: list[HostMessage] = []

    def wait_s(self, now_s: float) -> float:
        return GPU_POLL_S if self._busy_lanes else self._start_s() - now_s

    def apply(self, kind: int, stream_id: int, payload: bytes) -> None:
        if kind == HostKind.CLOSE:
            self._waiting.pop(stream_id, None)
            self._wanted.discard(stream_id)
            return
        order: Order = orjson.loads(payload)
        # A phrase that was asked for late, as for a caller who reads slowly, is not late here.
        now_s = self._clock()
        priority = Priority(order["is_background"], max(order["due_s"], now_s))
        phrase = Phrase.of(order["phonemes"], self._styles[order["voice"]], order["speed"])
        can_wait_s = (
            0 if priority.is_background else min(_GATHER_S, priority.due_s - now_s - _SAFE_LEAD_S)
        )
        self._waiting[stream_id] = _Waiting(priority, phrase, now_s + can_wait_s)
        self._wanted.add(stream_id)

    def step(self, now_s: float) -> float | None:
        # One phrase a step, so that a finished one never waits for several to be launched.
        if self._waiting and self._free_lanes and (self._busy_lanes or now_s >= self._start_s()):
            stream_id = min(self._waiting, key=lambda each: self._waiting[each].priority)
            lane, waiting = self._free_lanes.pop(), self._waiting.pop(stream_id)
            self._busy_lanes[lane] = stream_id, waiting
            lane.start(waiting.phrase)
        done = []
        for lane, (stream_id, waiting) in list(self._busy_lanes.items()):
            if (wave := lane.wave()) is not None:
                del self._busy_lanes[lane]
                self._free_lanes.append(lane)
                done.append(waiting)
                if stream_id in self._wanted:
                    self._news.append(_answer(stream_id, wave, waiting.phrase.speed))
        if not done:
            return None
        # Those still waiting count too, or a queue of starved replies would go unseen.
        first = min(waiting.priority for waiting in (*done, *self._waiting.values()))
        return 0 if first.is_background else max(0.0, self._clock() - first.due_s)

    def report(self, now_s: float) -> list[HostMessage]:
        news, self._news = self._news, []
        return news

    def _start_s(self) -> float:
        """When idle lanes should start: at once if there is a phrase for each."""
        if len(self._waiting) >= len(self._free_lanes):
            return -math.inf
        return min((waiting.start_by_s for waiting in self._waiting.values()), default=math.inf)


def _answer(stream_id: int, wave: Wave, speed: float) -> HostMessage:
    try:
        return KokoroKind.SAMPLES, stream_id, finished(wave, speed).tobytes()
    except FloatingPointError:
        return KokoroKind.FAILED, stream_id, b""
