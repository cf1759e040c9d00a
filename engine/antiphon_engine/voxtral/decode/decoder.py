"""Turns commands into vLLM requests, and their tokens into reports."""

import codecs
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from antiphon_engine.audio import framing
from antiphon_engine.audio.framing import FLUSH_TOKENS, PROMPT_TOKENS
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS, StreamAudio
from antiphon_engine.voxtral.link import Command, Report

# A stream that is flushing or catching up reports this many steps at once, to spare the server.
_CATCH_UP_STEPS = 25
# In a crowd CPU time is the limit, and a delta costs the server as much as an append. So
# partial text waits until there are three steps of it. Drafts and finals never wait.
CROWD_STREAMS = 192
CROWD_HOLD_S = 0.2


def _utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("ignore")


@dataclass(slots=True)
class _Stream:
    audio: StreamAudio = field(default_factory=StreamAudio)
    utf8: codecs.IncrementalDecoder = field(default_factory=_utf8_decoder)
    request: Any = None
    reported_steps: int = 0
    ended: bool = False
    owes_draft: bool = False


class Decoder:
    """A pause runs the real flush early and keeps its tokens back. They are the draft; the end
    of the stream releases them with no further step; more audio takes them back."""

    def __init__(self, engine: Any, prompt: list[int], pieces: list[bytes]) -> None:
        self.engine = engine
        self._scheduler = engine.scheduler
        self._prompt = prompt
        self._pieces = pieces
        self._streams: dict[int, _Stream] = {}
        self._touched: set[int] = set()
        self._held_until_s: dict[int, float] = {}
        self._scheduler.open_silence(prompt)
        while self.busy:
            self.step()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self.engine.batch_queue)

    @property
    def holds_text(self) -> bool:
        return bool(self._held_until_s)

    def apply(self, command: int, stream_id: int, payload: bytes | bytearray = b"") -> None:
        if command == Command.CLOSE:
            self._touched.discard(stream_id)
            self._held_until_s.pop(stream_id, None)
            if (closed := self._streams.pop(stream_id, None)) and closed.request:
                self._scheduler.close(closed.request)
            return
        stream = self._streams.get(stream_id) or self._streams.setdefault(stream_id, _Stream())
        if command == Command.AUDIO:
            self._append(stream, payload)
        elif command == Command.END:
            stream.ended = stream.audio.flushing = True
            self._touched.add(stream_id)
        elif stream.request and self._can_flush_early(stream):
            stream.owes_draft = stream.audio.flushing = True
            self._touched.add(stream_id)
        if stream.request:
            self._scheduler.gate(stream.request)
        elif stream.audio.ready_tokens > SILENT_TOKENS:
            stream.request = self._scheduler.open(str(stream_id), self._prompt, stream.audio)

    def step(self) -> bool:
        """Run the model once. False if it could do nothing, as when the KV cache is full."""
        outputs, executed = self.engine.step_fn()
        for batch in (outputs or {}).values():
            self._touched.update([int(output.request_id) for output in batch.outputs])
        return bool(executed or outputs)

    def report(self, now_s: float) -> Report:
        report: Report = {}
        crowded = len(self._streams) > CROWD_STREAMS
        for stream_id in self._touched:
            if crowded and not self._streams[stream_id].audio.flushing:
                self._held_until_s.setdefault(stream_id, now_s + CROWD_HOLD_S)
            else:
                self._add_news(stream_id, report)
        self._touched.clear()
        for stream_id, _ in list(takewhile(lambda h: h[1] <= now_s, self._held_until_s.items())):
            del self._held_until_s[stream_id]
            self._add_news(stream_id, report, least_steps=1)
        if self._scheduler.preemptions:
            report["preempted"], self._scheduler.preemptions = self._scheduler.preemptions, 0
        return report

    def _add_news(self, stream_id: int, report: Report, least_steps: int = _CATCH_UP_STEPS) -> None:
        stream = self._streams[stream_id]
        samples = stream.audio.samples
        done = self._scheduler.sound_tokens(stream.request) - PROMPT_TOKENS
        due = framing.total_steps(samples) if stream.ended else framing.steps_ready(samples)
        steps = min(done, due)
        if steps - stream.reported_steps >= (1 if steps == due else least_steps):
            text = stream.utf8.decode(self._spell(stream, stream.reported_steps, steps))
            stream.reported_steps = steps
            report.setdefault("progress", []).append((stream_id, steps, text))
        if stream.owes_draft and done == framing.total_steps(samples):
            stream.owes_draft = False
            text = self._spell(stream, 0, done).decode(errors="ignore")
            report.setdefault("drafts", []).append((stream_id, samples, text))

    def _append(self, stream: _Stream, pcm: bytes | bytearray) -> None:
        if stream.audio.flushing:
            stream.owes_draft = stream.audio.flushing = False
            self._scheduler.rewind(stream.request, stream.audio.heard_tokens)
        stream.audio.append(pcm)

    def _can_flush_early(self, stream: _Stream) -> bool:
        """vLLM finishes a request that fills its context, and that cannot be taken back."""
        return bool(stream.audio.heard_tokens + FLUSH_TOKENS + 1 < self._scheduler.max_model_len)

    def _spell(self, stream: _Stream, first_step: int, end_step: int) -> bytes:
        tokens = stream.request.all_token_ids[PROMPT_TOKENS + first_step : PROMPT_TOKENS + end_step]
        return b"".join([self._pieces[token] for token in tokens])
