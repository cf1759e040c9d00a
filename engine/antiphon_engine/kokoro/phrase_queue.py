"""Kokoro as a `HostedModel`: it keeps every worker's phrases, and says the earliest due first."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from antiphon_engine.contract.priority import Priority
from antiphon_engine.host.messages import HostKind, HostMessage
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.messages import Description, KokoroKind, Order
from antiphon_engine.kokoro.phrase import Phrase, PhraseRunner, finished

# Phrases cost less together, so one that is not yet needed waits a moment for company.
_GATHER_S = 0.15
_SAFE_LEAD_S = 0.3


class _Waiting(NamedTuple):
    need: Priority
    phrase: Phrase
    start_by_s: float


class PhraseQueue:
    # A reply has one phrase here at a time, so the sessions bound the queue before this does.
    slots = 1 << 16
    holds_output = False

    def __init__(
        self, files: Files, runner: PhraseRunner, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.description: Mapping[str, Any] = Description(
            runner=runner.name,
            voices=list(files.styles),
            vocabulary=files.vocabulary,
            max_phonemes=runner.max_phonemes,
        )
        self.strained_step_s = runner.strained_s
        self.late_s = 0.0
        self.counts: Counter[str] = Counter()
        self._styles = files.styles
        self._runner = runner
        self._clock = clock
        self._waiting: dict[int, _Waiting] = {}
        self._news: list[HostMessage] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def apply(self, kind: int, stream_id: int, payload: bytes) -> None:
        if kind == HostKind.CLOSE:
            self._waiting.pop(stream_id, None)
            return
        order: Order = orjson.loads(payload)
        # A phrase that was asked for late, as for a caller who reads slowly, is not late here.
        now_s = self._clock()
        need = Priority(order["is_background"], max(order["due_s"], now_s))
        phrase = Phrase.of(order["phonemes"], self._styles[order["voice"]], order["speed"])
        can_wait_s = 0 if need.is_background else min(_GATHER_S, need.due_s - now_s - _SAFE_LEAD_S)
        self._waiting[stream_id] = _Waiting(need, phrase, now_s + can_wait_s)

    def step(self) -> bool:
        if self._can_gather():
            return False
        group = {stream_id: self._waiting.pop(stream_id) for stream_id in self._most_urgent()}
        phrases = [waiting.phrase for waiting in group.values()]
        for stream_id, phrase, wave in zip(group, phrases, self._runner.say(phrases), strict=True):
            try:
                samples = finished(wave, phrase.speed)
            except FloatingPointError:
                self._news.append((KokoroKind.FAILED, stream_id, b""))
            else:
                self._news.append((KokoroKind.SAMPLES, stream_id, samples.tobytes()))
        # Those still waiting count too, or a queue of starved replies would go unseen.
        needs = [waiting.need for waiting in (*group.values(), *self._waiting.values())]
        now_s = self._clock()
        dues_s = (need.due_s for need in needs if not need.is_background)
        self.late_s = max(0.0, now_s - min(dues_s, default=now_s))
        return True

    def report(self, now_s: float) -> list[HostMessage]:
        news, self._news = self._news, []
        return news

    def _can_gather(self) -> bool:
        waiting, now_s = self._waiting.values(), self._clock()
        has_room = sum(len(each.phrase.ids) for each in waiting) < self._runner.group_phonemes
        return has_room and all(now_s < each.start_by_s for each in waiting)

    def _most_urgent(self) -> list[int]:
        """All come out together, so one that is due never shares a step with one that can wait."""
        now_s = self._clock()

        def rank(need: Priority) -> tuple[bool, bool]:
            return need.is_background, need.due_s > now_s

        first, *others = sorted(self._waiting, key=lambda stream_id: self._waiting[stream_id].need)
        need, phrase, _ = self._waiting[first]
        group, room = [first], self._runner.group_phonemes - len(phrase.ids)
        for stream_id in others:
            other = self._waiting[stream_id]
            room -= len(other.phrase.ids)
            if room < 0 or rank(other.need) != rank(need):
                break
            group.append(stream_id)
        return group
