"""Turns a stream's messages into a vLLM request, and its tokens into messages."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from antiphon_engine.audio.framing import Framing
from antiphon_engine.host.messages import HostKind, HostMessage
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS, StreamAudio
from antiphon_engine.voxtral.messages import SAMPLE_COUNT, STEP_SEPARATOR, Capacity, VoxtralKind

# A stream that is flushing or catching up reports this many steps at once, to spare the server.
_CATCH_UP_STEPS = 25
# In a crowd CPU time is the limit, and a delta costs the server as much as an append. So
# partial text waits until there are three steps of it. All of it then leaves at once, or this
# process would write to every worker after every step. Drafts and finals never wait.
CROWD_STREAMS = 192
CROWD_HOLD_S = 0.24
_FULL_KV_USAGE = 0.9


class Vocabulary(NamedTuple):
    prompt: list[int]
    pieces: list[bytes]
    """Each token's bytes. Control tokens have none."""
    end_token: int


@dataclass(slots=True)
class _OpenStream:
    audio: StreamAudio
    request: Any = None
    reported_steps: int = 0
    ended: bool = False
    owes_draft: bool = False


class Decoder:
    """A `HostedModel`. A pause runs the real flush early and keeps its tokens back. They are the
    draft; the end of the stream releases them with no further step; more audio takes them back."""

    # A final waits for 17 steps and two under way, so at this pace it is near 500 ms. Taking turns
    # on the card with a chat model and a voice makes steps of 21 ms, well short of capacity.
    strained_step_s = 0.024

    def __init__(self, engine: Any, vocabulary: Vocabulary, capacity: Capacity) -> None:
        self.engine = engine
        self.description: Mapping[str, Any] = capacity
        self.slots = capacity["slots"]
        self.counts: Counter[str] = Counter()
        self._scheduler = engine.scheduler
        self._vocabulary = vocabulary
        self._framing = Framing.with_delay(capacity["delay_ms"])
        self._streams: dict[int, _OpenStream] = {}
        self._touched: set[int] = set()
        self._held: set[int] = set()
        self._held_until_s = 0.0
        self._scheduler.open_silence(vocabulary.prompt, self._framing)
        while self.busy:
            self.step()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self.engine.batch_queue)

    @property
    def late_s(self) -> float:
        """A cache that is nearly full will soon make turns wait, so it counts as lateness."""
        return 2 * self.strained_step_s if self._scheduler.kv_usage > _FULL_KV_USAGE else 0

    @property
    def holds_output(self) -> bool:
        return bool(self._held)

    def apply(self, kind: int, stream_id: int, payload: bytes = b"") -> None:
        if kind == HostKind.CLOSE:
            self._touched.discard(stream_id)
            self._held.discard(stream_id)
            if (closed := self._streams.pop(stream_id, None)) and closed.request:
                self._scheduler.close(closed.request)
            return
        if (stream := self._streams.get(stream_id)) is None:
            stream = self._streams[stream_id] = _OpenStream(StreamAudio(self._framing))
        if kind == VoxtralKind.AUDIO:
            self._append(stream, payload)
        elif kind == VoxtralKind.END:
            stream.ended = stream.audio.flushing = True
            self._touched.add(stream_id)
        else:
            stream.audio.framing = self._framing.after_silence(*SAMPLE_COUNT.unpack(payload))
            if stream.request and self._can_flush_early(stream):
                stream.owes_draft = stream.audio.flushing = True
                self._touched.add(stream_id)
        if stream.request:
            self._scheduler.gate(stream.request)
        elif stream.audio.ready_tokens > SILENT_TOKENS:
            stream.request = self._scheduler.open(
                str(stream_id), self._vocabulary.prompt, stream.audio
            )

    def step(self) -> bool:
        """Run the model once. False if it could do nothing, as when the KV cache is full."""
        outputs, executed = self.engine.step_fn()
        for batch in (outputs or {}).values():
            self._touched.update([int(output.request_id) for output in batch.outputs])
        return bool(executed or outputs)

    def report(self, now_s: float) -> list[HostMessage]:
        news: list[HostMessage] = []
        if not self._held:
            self._held_until_s = now_s + CROWD_HOLD_S
        crowded = len(self._streams) > CROWD_STREAMS
        for stream_id in self._touched:
            if crowded and not self._streams[stream_id].audio.flushing:
                self._held.add(stream_id)
            else:
                self._add_news(stream_id, news)
        self._touched.clear()
        while self._held and now_s >= self._held_until_s:
            self._add_news(self._held.pop(), news, least_steps=1)
        if self._scheduler.preemptions:
            self.counts["preemptions"] += self._scheduler.preemptions
            self._scheduler.preemptions = 0
        return news

    def _add_news(
        self, stream_id: int, news: list[HostMessage], least_steps: int = _CATCH_UP_STEPS
    ) -> None:
        stream = self._streams[stream_id]
        framing, samples, first = stream.audio.framing, stream.audio.samples, stream.reported_steps
        done = self._scheduler.sound_tokens(stream.request) - framing.prompt_tokens
        due = framing.total_steps(samples) if stream.ended else framing.steps_ready(samples)
        steps = min(done, due)
        if steps - first >= (1 if steps == due else least_steps):
            stream.reported_steps = steps
            tokens = self._tokens(stream, first, steps)
            pieces = [self._vocabulary.pieces[token] for token in tokens]
            news.append((VoxtralKind.STEPS, stream_id, STEP_SEPARATOR.join(pieces)))
            if self._vocabulary.end_token in tokens:
                before_flush = tokens[: max(0, framing.steps_ready(samples) - first)]
                self.counts["end_tokens"] += before_flush.count(self._vocabulary.end_token)
        if stream.owes_draft and done == framing.total_steps(samples):
            stream.owes_draft = False
            pieces = [self._vocabulary.pieces[token] for token in self._tokens(stream, 0, done)]
            news.append(
                (VoxtralKind.DRAFT, stream_id, SAMPLE_COUNT.pack(samples) + b"".join(pieces))
            )

    def _append(self, stream: _OpenStream, pcm: bytes) -> None:
        if stream.audio.flushing:
            stream.owes_draft = stream.audio.flushing = False
            self._scheduler.rewind(stream.request, stream.audio.heard_tokens)
        stream.audio.framing = self._framing
        stream.audio.append(pcm)

    def _can_flush_early(self, stream: _OpenStream) -> bool:
        """vLLM finishes a request that fills its context, and that cannot be taken back."""
        flushed_tokens = stream.audio.heard_tokens + self._framing.flush_tokens
        return bool(flushed_tokens + 1 < self._scheduler.max_model_len)

    def _tokens(self, stream: _OpenStream, first_step: int, end_step: int) -> list[int]:
        start = self._framing.prompt_tokens
        return list(stream.request.all_token_ids[start + first_step : start + end_step])
