"""Turns a stream's messages into passes of the model, and its tokens into messages."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from antiphon_engine.audio.framing import TOKEN_SAMPLES, Framing
from antiphon_engine.host.messages import HostKind, HostMessage
from antiphon_engine.host.process import GPU_POLL_S
from antiphon_engine.voxtral.decode.scheduler import CROWD_STREAMS, Pass, Scheduler
from antiphon_engine.voxtral.decode.stream import Stream
from antiphon_engine.voxtral.messages import SAMPLE_COUNT, STEP_SEPARATOR, Capacity, VoxtralKind

# A stream that is flushing or catching up reports this many steps at once, to spare the server.
_CATCH_UP_STEPS = 25
# In a crowd CPU time is the limit, and a delta costs the server as much as an append. So
# partial text waits until there are three steps of it. All of it then leaves at once, or this
# process would write to every worker after every pass. Drafts and finals never wait.
CROWD_HOLD_S = 0.24
_FULL_KV_USAGE = 0.9
_CACHE_NOTICE_S = 1.0
# If more audio than this comes with no pause, the caller has gone on.
_MOST_DEFERRED_BYTES = 2 * 2 * TOKEN_SAMPLES


class Vocabulary(NamedTuple):
    prompt: list[int]
    pieces: list[bytes]
    """Each token's bytes. Control tokens have none."""
    end_token: int
    pad_token: int


class PassRunner(Protocol):
    def start(self, planned: Pass) -> None:
        """Set a pass going, without waiting for it."""

    def outputs(self) -> list[int] | None:
        """The token after each position of the last pass's `decode`. None until it is done."""


@dataclass(slots=True)
class _OpenStream:
    stream: Stream
    reported_steps: int = 0
    ended: bool = False
    owes_draft: bool = False
    deferred: list[tuple[int, bytes]] = field(default_factory=list)
    """During a trial flush, the messages that have come since it began."""


class Decoder:
    """A `HostedModel`. A pause runs the real flush early and keeps its tokens back. They are the
    draft; the end of the stream releases them with no further pass; more audio takes them back.

    Where passes are shared, a trial flush starts as soon as a pause is expected. It is always taken
    back, and its tokens are the guesses of the real flush, which then needs few passes.
    """

    # A final waits for about eight passes, so at this pace it is near 500 ms. Taking turns on a
    # desktop card with a chat model and a voice makes passes of about half as long.
    strained_late_s = 0.06

    def __init__(
        self, scheduler: Scheduler, runner: PassRunner, vocabulary: Vocabulary, capacity: Capacity
    ) -> None:
        self.description: Mapping[str, Any] = capacity
        self.slots = capacity["slots"]
        self.counts: Counter[str] = Counter()
        self.scheduler = scheduler
        self.runner = runner
        self.vocabulary = vocabulary
        self._framing = Framing.with_delay(capacity["delay_ms"])
        self._streams: dict[int, _OpenStream] = {}
        self._touched: set[int] = set()
        self._held: set[int] = set()
        self._ending_trials: set[int] = set()
        self._held_until_s = 0.0
        self._under_way: Pass | None = None
        self._started_s = 0.0
        self._next_cache_notice_s = 0.0
        for planned in scheduler.silence_passes():
            runner.start(planned)

    def wait_s(self, now_s: float) -> float:
        if self._under_way:
            return GPU_POLL_S
        return min(self.scheduler.due_s, self._held_until_s if self._held else math.inf) - now_s

    def apply(self, kind: int, stream_id: int, payload: bytes = b"") -> None:
        if kind == HostKind.CLOSE:
            for stream_ids in (self._touched, self._held, self._ending_trials):
                stream_ids.discard(stream_id)
            if closed := self._streams.pop(stream_id, None):
                self.scheduler.close(closed.stream)
            return
        if (opened := self._streams.get(stream_id)) is None:
            stream = self.scheduler.open(stream_id, is_background=kind == VoxtralKind.BACKGROUND)
            opened = self._streams[stream_id] = _OpenStream(stream)
        if opened.stream.is_trial:
            opened.deferred.append((kind, payload))
            deferred_bytes = sum(len(pcm) for _, pcm in opened.deferred)
            if kind != VoxtralKind.AUDIO or deferred_bytes > _MOST_DEFERRED_BYTES:
                self._end_trial(stream_id)
            return
        audio = opened.stream.audio
        if kind == VoxtralKind.EXPECT_PAUSE:
            if not audio.flushing and self.scheduler.allows_trial(opened.stream):
                opened.stream.is_trial = audio.flushing = True
        elif kind == VoxtralKind.AUDIO:
            if audio.flushing:
                opened.owes_draft = False
                opened.stream.take_back_flush()
            audio.framing = self._framing
            audio.append(payload)
        elif kind == VoxtralKind.END:
            opened.ended = audio.flushing = True
            self._touched.add(stream_id)
        elif kind == VoxtralKind.PAUSE:
            audio.framing = self._framing.after_silence(*SAMPLE_COUNT.unpack(payload))
            opened.owes_draft = audio.flushing = True
            self._touched.add(stream_id)
        self.scheduler.update(opened.stream)

    def step(self, now_s: float) -> float | None:
        """Starts a pass or finishes one, never both: the next should have the newest audio."""
        if not self._under_way:
            if now_s >= self.scheduler.due_s and (planned := self.scheduler.plan(now_s)):
                self.runner.start(planned)
                self._under_way, self._started_s = planned, now_s
            return None
        if (outputs := self.runner.outputs()) is None:
            return None
        self._accept(self._under_way, outputs)
        self._under_way = None
        while self._ending_trials:
            self._end_trial(self._ending_trials.pop())
        # A cache that is nearly full will soon make turns wait, so it counts as lateness.
        is_full = self.scheduler.kv_usage > _FULL_KV_USAGE
        return math.inf if is_full else now_s - self._started_s

    def report(self, now_s: float) -> list[HostMessage]:
        news = self._cache_notices(now_s) if self._touched else []
        if not self._held:
            self._held_until_s = now_s + CROWD_HOLD_S
        crowded = len(self._streams) > CROWD_STREAMS
        for stream_id in self._touched:
            if crowded and not self._streams[stream_id].stream.audio.flushing:
                self._held.add(stream_id)
            else:
                self._add_news(stream_id, news)
        self._touched.clear()
        while self._held and now_s >= self._held_until_s:
            self._add_news(self._held.pop(), news, least_steps=1)
        if self.scheduler.preemptions:
            self.counts["preemptions"] += self.scheduler.preemptions
            self.scheduler.preemptions = 0
        return news

    def _cache_notices(self, now_s: float) -> list[HostMessage]:
        """While some wait for the cache and others progress. A file's wait concerns only files."""
        waiting = self.scheduler.waiting
        if not waiting or now_s < self._next_cache_notice_s:
            return []
        self._next_cache_notice_s = now_s + _CACHE_NOTICE_S
        is_for_all = not all(stream.is_background for stream in waiting)
        return [
            (VoxtralKind.CACHE_FULL, stream_id, b"")
            for stream_id, opened in self._streams.items()
            if is_for_all or opened.stream.is_background
        ]

    def _accept(self, done: Pass, outputs: list[int]) -> None:
        end = 0
        for stream, _, rows in done.decode:
            end += rows
            opened = self._streams.get(stream.stream_id)
            if opened and opened.stream is stream:
                stream.accept(outputs[end - rows : end], self.vocabulary.pad_token)
                self.scheduler.update(stream)
                self._touched.add(stream.stream_id)
                if stream.is_trial and stream.owed_tokens <= 0:
                    self._end_trial(stream.stream_id)

    def _end_trial(self, stream_id: int) -> None:
        """Take it back, and apply the messages that have waited. If a pass is under way, that is
        left until it is done, so that its tokens are not wasted."""
        if self._under_way:
            self._ending_trials.add(stream_id)
            return
        opened = self._streams[stream_id]
        messages, opened.deferred = opened.deferred, []
        opened.stream.take_back_flush()
        self.scheduler.update(opened.stream)
        for kind, payload in messages:
            self.apply(kind, stream_id, payload)

    def _add_news(
        self, stream_id: int, news: list[HostMessage], least_steps: int = _CATCH_UP_STEPS
    ) -> None:
        opened = self._streams[stream_id]
        audio, first, start = (
            opened.stream.audio,
            opened.reported_steps,
            len(self.vocabulary.prompt),
        )
        framing, samples, tokens = audio.framing, audio.samples, opened.stream.tokens
        done = len(tokens) - start
        due = framing.total_steps(samples) if opened.ended else framing.steps_ready(samples)
        steps = min(done, due)
        # A wrong guess leaves a live stream a step or two behind, and its text should not wait.
        is_current = not audio.flushing and due - steps < _CATCH_UP_STEPS
        if steps - first >= (1 if steps == due or is_current else least_steps):
            opened.reported_steps = steps
            fresh = tokens[start + first : start + steps]
            pieces = [self.vocabulary.pieces[token] for token in fresh]
            news.append((VoxtralKind.STEPS, stream_id, STEP_SEPARATOR.join(pieces)))
            if self.vocabulary.end_token in fresh:
                before_flush = fresh[: max(0, framing.steps_ready(samples) - first)]
                self.counts["end_tokens"] += before_flush.count(self.vocabulary.end_token)
        if opened.owes_draft and done == framing.total_steps(samples):
            opened.owes_draft = False
            text = b"".join(self.vocabulary.pieces[token] for token in tokens[start:])
            news.append((VoxtralKind.DRAFT, stream_id, SAMPLE_COUNT.pack(samples) + text))
