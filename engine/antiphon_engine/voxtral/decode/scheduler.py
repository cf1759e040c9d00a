"""Decides when the model runs, and which positions of which streams each pass computes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from antiphon_engine.audio.framing import TOKEN_MS, Framing
from antiphon_engine.voxtral.decode.blocks import SILENCE_SLOT, BlockCopy, BlockPool
from antiphon_engine.voxtral.decode.stream import Span, Stream
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS, StreamAudio

# A pass of so many rows takes little longer than one of a single row, as both wait for the weights.
CHEAP_ROWS = 128
# Every pass reads all the weights, so streams that are not flushing wait to share one. The wait
# grows with the crowd: a lone caller has none, and nobody waits for more than a token's time.
TICK_S = TOKEN_MS / 1000
_TICK_S_PER_STREAM = 0.01
# A stream that is further behind than this does not wait for the tick.
_BACKLOG_TOKENS = 4
# With more streams than this, a pass's time goes to each stream's KV and bookkeeping, and no longer
# to the weights. So a stream that is not flushing waits until two tokens can share those.
CROWD_STREAMS = 192


class Pass(NamedTuple):
    """One run of the model, in this order."""

    copies: list[BlockCopy]
    encode: list[Span]
    decode: list[Span]


def longest_span(framing: Framing) -> int:
    """The most positions that a stream has in a pass: a flush, and what the tick held back."""
    return framing.flush_tokens + 2


def _rank(stream: Stream) -> tuple[bool, bool, bool, int]:
    """Sort key for KV blocks: live before background, then flushes, then the oldest. Last of all
    is a stream that has flushed, which needs its blocks again only if its caller goes on."""
    is_flushing = stream.audio.flushing
    has_flushed = is_flushing and stream.owed_tokens <= 0
    return has_flushed, stream.is_background, not is_flushing, stream.age


def _fair_shares(wanted: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`, in which what one does not want goes to the others."""
    if sum(wanted) <= total:
        return list(wanted)
    shares = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], total // (len(wanted) - served))
        total -= shares[index]
    return shares


class Scheduler:
    """Has no clock and no I/O. One pass is under way at a time."""

    def __init__(self, pool: BlockPool, prompt: list[int], framing: Framing, max_rows: int) -> None:
        self.preemptions = 0
        self.waiting: set[Stream] = set()
        """Those for which the last pass found no room in the KV cache."""
        self.span_tokens = longest_span(framing)
        self._pool = pool
        self._prompt = prompt
        self._framing = framing
        self._max_rows = max_rows
        self._free_slots = list(range(len(pool.tables[0]) - 1, SILENCE_SLOT, -1))
        self._ages = itertools.count()
        self._live_streams = 0
        self._runnable: set[Stream] = set()
        self._started: set[Stream] = set()
        self._last_tick_s = -math.inf
        self._has_news = self._is_urgent = self._must_encode = False

    @property
    def kv_usage(self) -> float:
        return self._pool.usage

    def silence_passes(self) -> Iterable[Pass]:
        """These compute the leading silence, once, before any stream opens."""
        silence = Stream(-1, StreamAudio(self._framing), self._prompt, SILENCE_SLOT, -1)
        for start in range(0, SILENT_TOKENS, self.span_tokens):
            silence.decoded = start
            span = Span(silence, start, min(self.span_tokens, SILENT_TOKENS - start))
            yield Pass([], [span], [span])

    def open(self, stream_id: int, *, is_background: bool = False) -> Stream:
        audio, slot = StreamAudio(self._framing), self._free_slots.pop()
        self._live_streams += not is_background
        return Stream(stream_id, audio, list(self._prompt), slot, next(self._ages), is_background)

    def close(self, stream: Stream) -> None:
        for streams in (self._runnable, self._started, self.waiting):
            streams.discard(stream)
        self._pool.release(stream.slot)
        self._free_slots.append(stream.slot)
        self._live_streams -= not stream.is_background
        self._has_news = bool(self._runnable)

    def update(self, stream: Stream) -> None:
        """Call it whenever a stream's audio or tokens have changed."""
        owed_tokens, is_flushing = stream.owed_tokens, stream.audio.flushing
        is_encoded = stream.encoded > stream.decoded
        waits_for_pair = self._live_streams > CROWD_STREAMS and not (is_flushing or is_encoded)
        if owed_tokens >= (2 if waits_for_pair else 1):
            self._runnable.add(stream)
            is_behind = owed_tokens > _BACKLOG_TOKENS and stream not in self.waiting
            if (is_flushing or is_behind) and not stream.is_background:
                self._is_urgent = True
                is_whole = stream in self._started and stream.encoded >= stream.audio.ready_tokens
                self._must_encode |= not is_whole
        else:
            self._runnable.discard(stream)
        self._has_news = bool(self._runnable)

    @property
    def due_s(self) -> float:
        """When the next pass should start, which is never if it could do nothing."""
        if not self._has_news:
            return math.inf
        return self._last_tick_s if self._is_urgent else self._next_tick_s

    @property
    def _next_tick_s(self) -> float:
        others = max(0, self._live_streams - 1)
        return self._last_tick_s + min(TICK_S, others * _TICK_S_PER_STREAM)

    def allows_trial(self, stream: Stream) -> bool:
        """Whether it may flush before its pause is certain. That holds up its partial text, so a
        lone caller does not, and it takes KV blocks, so nobody does while others wait for them."""
        return self._live_streams > 1 and not (stream.is_background or self.waiting)

    def plan(self, now_s: float) -> Pass | None:
        """The next pass, or None if no stream has work and room.

        The encoder is a fifth of a pass, so between ticks it runs only for a stream that cannot
        wait. Then every stream's new audio goes with it.
        """
        encodes = self._must_encode or self.waiting or now_s >= self._next_tick_s
        self._has_news, self._is_urgent, self._must_encode = not encodes, False, False
        if encodes:
            return self._plan_with_encoder(now_s)
        encoded = [s for s in self._runnable & self._started if s.encoded > s.decoded]
        return Pass([], [], self._decoder_spans(encoded)) if encoded else None

    def _plan_with_encoder(self, now_s: float) -> Pass | None:
        self.waiting.clear()
        copies: list[BlockCopy] = []
        streams, ends = [], []
        for stream in sorted(self._runnable, key=_rank):
            if not (stream in self._started or self._start(stream, copies)):
                self.waiting.add(stream)
                continue
            end = min(stream.audio.ready_tokens, stream.decoded + self.span_tokens)
            if end <= self._pool.reserved_tokens(stream.slot) or self._extend(stream, end):
                streams.append(stream)
                ends.append(end)
            else:
                self.waiting.add(stream)
        if not streams:
            return None
        self._last_tick_s = now_s
        spare_rows = self._max_rows - len(streams)
        unencoded = (
            Span(s, s.encoded, end - s.encoded) for s, end in zip(streams, ends, strict=True)
        )
        encode = self._fit([span for span in unencoded if span.rows > 0], spare_rows)
        for stream, _, rows in encode:
            stream.encoded += rows
        return Pass(copies, encode, self._decoder_spans(streams))

    def _decoder_spans(self, streams: list[Stream]) -> list[Span]:
        # A wrong guess is wasted work, so guesses may only be cheap, or double a large pass.
        guess_rows = min(self._max_rows - len(streams), max(CHEAP_ROWS, len(streams)))
        return self._fit([Span(s, s.decoded, s.encoded - s.decoded) for s in streams], guess_rows)

    def _fit(self, spans: list[Span], spare_rows: int) -> list[Span]:
        """Each keeps one row, and they share the spare ones. Live streams choose first, and beside
        them background streams get only rows that are cheap."""
        fitted = [span for span in spans if span.rows == 1]
        for is_background in (False, True):
            longer = [s for s in spans if s.rows > 1 and s.stream.is_background == is_background]
            if is_background and self._live_streams:
                taken_rows = sum(span.rows for span in fitted) + len(longer)
                spare_rows = max(0, min(spare_rows, CHEAP_ROWS - taken_rows))
            shares = _fair_shares([span.rows - 1 for span in longer], spare_rows)
            spare_rows -= sum(shares)
            fitted += [s._replace(rows=1 + share) for s, share in zip(longer, shares, strict=True)]
        return fitted

    def _start(self, stream: Stream, copies: list[BlockCopy]) -> bool:
        """It needs room for all its audio, or it would soon be preempted again. Nobody overtakes
        a stream that waits."""
        blocks = self._pool.blocks_to_start(stream.audio.ready_tokens, self.span_tokens)
        if self.waiting or not self._make_room(stream, blocks):
            return False
        copies += self._pool.start(stream.slot)
        stream.encoded = stream.decoded = SILENT_TOKENS
        self._started.add(stream)
        return True

    def _extend(self, stream: Stream, end: int) -> bool:
        # A flush that is taken back resumes at the last position that it had heard.
        self._pool.slide(stream.slot, min(stream.decoded, stream.audio.heard_tokens))
        if not self._make_room(stream, self._pool.blocks_to_extend(stream.slot, end)):
            return False
        self._pool.extend(stream.slot, end)
        return True

    def _make_room(self, stream: Stream, blocks: int) -> bool:
        """Preempt streams that rank after this one, if that frees enough. They keep their audio
        and their tokens, from which their KV is later computed again."""
        pool = self._pool
        if blocks <= pool.free_blocks:
            return True
        rank = _rank(stream)
        others = sorted((other for other in self._started if _rank(other) > rank), key=_rank)
        if blocks > pool.free_blocks + sum(pool.held_blocks(other.slot) for other in others):
            return False
        while blocks > pool.free_blocks:
            preempted = others.pop()
            self._started.remove(preempted)
            pool.release(preempted.slot)
            self.preemptions += 1
        return True
