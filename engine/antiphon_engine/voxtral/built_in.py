"""Voxtral on a vLLM engine that the server starts, watches and restarts."""

import codecs
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator

from antiphon_engine.audio.framing import TOKEN_SAMPLES, Framing
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import RecogniserRestarting
from antiphon_engine.contract.parts import Segment
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.host.link import Send
from antiphon_engine.host.supervisor import ModelHosts, ModelProgram
from antiphon_engine.voxtral.messages import (
    SAMPLE_COUNT,
    STEP_SEPARATOR,
    VoxtralKind,
    VoxtralOptions,
)
from antiphon_engine.voxtral.recogniser import VoxtralRecogniser
from antiphon_engine.voxtral.segment import VoxtralSegment

logger = logging.getLogger(__name__)

_WARNINGS = {"preemptions": "The KV cache is full, so turns wait. Lower --max-sessions."}


class _HostedSegment(VoxtralSegment):
    send: Send

    def __init__(self, framing: Framing, max_model_len: int) -> None:
        super().__init__(framing, max_model_len)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
        self._paused_at_samples = 0

    def take(self, kind: int, payload: bytes) -> None:
        if kind == VoxtralKind.STEPS:
            for piece in payload.split(STEP_SEPARATOR):
                self.take_step(self._utf8.decode(piece) if piece else "")
        elif kind == VoxtralKind.CACHE_FULL:
            self.note_full_cache()
        else:
            (at_samples,) = SAMPLE_COUNT.unpack_from(payload)
            self.offer_draft(at_samples, payload[SAMPLE_COUNT.size :].decode(errors="ignore"))

    def lose(self) -> None:
        self.fail(RecogniserRestarting("The speech recogniser has stopped and is restarting."))

    def expect_pause(self) -> None:
        if self.fed_samples and not self._ended:
            self.send(VoxtralKind.EXPECT_PAUSE, b"")

    def pause(self, silent_samples: int = 0) -> None:
        if not self.fed_samples or self._ended:
            return
        # A flush that has begun cannot be made shorter, so the first pause here sets its length.
        if self.fed_samples > self._paused_at_samples:
            self._paused_at_samples = self.fed_samples
            self._framing = self._framing.after_silence(silent_samples)
        self.send(VoxtralKind.PAUSE, SAMPLE_COUNT.pack(self._framing.quiet_tokens * TOKEN_SAMPLES))

    def _send_audio(self, pcm: bytes) -> None:
        self.send(VoxtralKind.AUDIO, pcm)

    def _send_end(self) -> None:
        self.send(VoxtralKind.END, b"")


class BuiltInVoxtral(VoxtralRecogniser):
    """A `Recogniser`. vLLM and torch load only in the model's process, never in this one."""

    gives_drafts = True
    reads_windows = reads_context = False

    def __init__(self, options: VoxtralOptions, hosts: ModelHosts) -> None:
        program = ModelProgram(
            "vLLM", f"{__package__}.decode", dataclasses.asdict(options), _WARNINGS
        )
        self.link = hosts.link(program)
        self._is_quiet = hosts.in_worker
        self._asked_sessions = options.max_sessions or 0
        super().__init__(options.model, options.max_model_len, options.delay_ms, self.link.ready)

    @property
    def max_streams(self) -> int:
        return int(self.link.description.get("max_streams", 0))

    @property
    def max_conversations(self) -> int | None:
        return int(self.link.description.get("max_conversations", 0))

    @property
    def kv_capacity_tokens(self) -> int | None:
        return int(self.link.description.get("kv_streams", 0)) * self._max_model_len

    @property
    def strained(self) -> bool:
        return self.link.strained

    @property
    def restarts(self) -> int:
        return self.link.restarts

    @property
    def end_tokens(self) -> int:
        return self.link.counts["end_tokens"]

    async def start(self) -> None:
        if not self._is_quiet:
            logger.info("Loading %s into vLLM. A first start takes minutes.", self._model)
        await self.link.start()
        self._framing = Framing.with_delay(self.link.description["delay_ms"])
        kv_streams = self.link.description["kv_streams"]
        if self._asked_sessions > kv_streams and not self._is_quiet:
            logger.warning(
                "The KV cache holds %d turns of full length, and %d sessions are allowed. "
                "If many speak at length at once, their words will be late.",
                kv_streams,
                self.max_streams,
            )

    async def aclose(self) -> None:
        await self.link.aclose()

    @contextlib.asynccontextmanager
    async def open_segment(self, turn: Turn, priority: Priority = LIVE) -> AsyncIterator[Segment]:
        segment = _HostedSegment(self._framing, self._max_model_len)
        with self.link.open_stream(segment) as segment.send:
            if priority.is_background:
                segment.send(VoxtralKind.BACKGROUND, b"")
            yield segment
