"""One caller's dialogue with the model: units go up, and replies come back as engine events."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.engine import (
    Emit,
    Failed,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    SessionSetup,
    Usage,
)
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.ids import new_id
from antiphon_engine.minicpm import media
from antiphon_engine.minicpm.context import ContextWindow
from antiphon_engine.minicpm.unit_scheduler import UnitScheduler
from antiphon_engine.minicpm.units import MAX_WAITING_UNITS, TurnUnits, Unit
from antiphon_engine.minicpm.upstream import (
    OUTPUT_RATE_HZ,
    Address,
    Listened,
    SpeechBegan,
    SpeechEnded,
    Spoke,
    Upstream,
    UpstreamEvent,
)

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 15.0
# The speech stages of a server that has just started compile their kernels in the first reply.
_FIRST_REPLY_TIMEOUTS = 4
_TICK_S = 0.1
_MAX_ACKABLE_REPLIES = 64


@dataclass(frozen=True, slots=True)
class ServedModel:
    address: Address
    name: str
    max_model_len: int
    default_voice: media.ReferenceVoice


@dataclass(frozen=True, slots=True)
class _Request:
    spoken: bool
    resolved: asyncio.Event


class Dialogue:
    """One session's exchange with MiniCPM-o.

    `run` does all the I/O and emits every event. The other methods leave it notes.
    """

    def __init__(self, model: ServedModel, emit: Emit, on_context_loss: Callable[[], None]) -> None:
        self._model = model
        self._emit = emit
        self._on_context_loss = on_context_loss
        self._pacer = UnitScheduler()
        self._changed = asyncio.Event()
        self.setup = SessionSetup()
        self.failure: BackendError | None = None
        self._requests: dict[str, _Request] = {}
        self._reply_id: str | None = None
        self._acks: dict[str, int] = {}
        self._checked_still: tuple[str | None, tuple[str, ...]] = (None, ())
        self._frames_refused = False
        self._has_spoken = False
        # The rest belongs to one upstream session.
        self._upstream: Upstream | None = None
        self._window: ContextWindow
        self._known_setup = self.setup
        self._led_turn: TurnUnits | None = None
        self._has_answered = False
        self._counted_slides = 0
        self._response_ids: dict[str, str] = {}

    @property
    def waiting_units(self) -> int:
        return sum(len(turn.waiting) for turn in self._pacer.turns)

    def wake(self) -> None:
        self._changed.set()

    def open_turn(self) -> TurnUnits:
        turn = TurnUnits()
        if self.failure is None:
            self._pacer.add(turn)
        else:
            turn.clear()
        return turn

    async def wait_for_room(self) -> None:
        while self.waiting_units > MAX_WAITING_UNITS:
            turn = next(turn for turn in self._pacer.turns if turn.waiting)
            await turn.drain(down_to=len(turn.waiting) - 1)

    async def answer(self, reply_id: str, *, spoken: bool) -> None:
        """Give this id to the model's next reply, or to its choice of silence, and await that."""
        request = self._requests[reply_id] = _Request(spoken, asyncio.Event())
        self._pacer.renew_request()
        self.wake()
        try:
            await request.resolved.wait()
        finally:
            self.cancel(reply_id)

    def cancel(self, reply_id: str) -> Usage:
        if request := self._requests.pop(reply_id, None):
            request.resolved.set()
        self.wake()
        if reply_id == self._reply_id:
            self._reply_id, self._pacer.muted = None, True
            return self._window.usage
        if request:
            self._pacer.withdraw_request()
        return Usage()

    def heard(self, reply_id: str, samples: int) -> None:
        if reply_id in self._response_ids:
            self._acks[self._response_ids[reply_id]] = samples
            self.wake()

    async def run(self) -> None:
        """Exchange audio and events with the model.

        Returns only when the dialogue has failed for good.
        """
        try:
            while True:
                self._changed.clear()
                await self._step()
                busy = self._pacer.expecting or self._requests
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S if busy else None):
                        await self._changed.wait()
        except BackendError as error:
            log.warning("A session lost its model: %s", error.code)
            await self._end(error)
        except Exception:
            log.exception("A dialogue with the model failed")
            await self._end(BackendError("internal_error", "The MiniCPM-o engine failed."))
        finally:
            await self._close_upstream()

    async def _step(self) -> None:
        while self._upstream is not None and (event := self._upstream.poll()):
            await self._on_event(event)
        now_s = asyncio.get_running_loop().time()
        timeout_s = ANSWER_TIMEOUT_S * (1 if self._has_spoken else _FIRST_REPLY_TIMEOUTS)
        if self._pacer.silent_for_s(now_s) > timeout_s:
            await self._start_over(timeout_s)
        if self._upstream is None and any(len(turn.upcoming) for turn in self._pacer.turns):
            await self._open_upstream()
        await self._feed()
        if self._upstream is not None:
            while self._acks:
                await self._upstream.acknowledge(*self._acks.popitem())
            await self._report_changes()
        while self._requests and self._pacer.settled:
            reply_id = next(iter(self._requests))
            await self._finish(ReplyDeclined(reply_id), reply_id)

    async def _feed(self) -> None:
        unit = self._pacer.next_unit(asyncio.get_running_loop().time(), asked=bool(self._requests))
        if self._upstream is None:
            return
        if self._pacer.mid_turn is not self._led_turn:
            await self._upstream.take_back()
        if unit is not None:
            unit = replace(unit, images=await self._usable_images(unit))
            self._window.add_unit(unit)
            await self._upstream.send_unit(unit)
        self._led_turn = self._pacer.mid_turn
        await self._upstream.send_ahead(self._pacer.lead_in)

    async def _open_upstream(self) -> None:
        setup = self._known_setup = self.setup
        voice = self._model.default_voice
        if setup.ref_audio is not None:
            try:
                voice = await asyncio.to_thread(media.read_voice, setup.ref_audio)
            except BackendError as error:
                await self._emit(Failed(error.code, f"{error.message} The default voice is used."))
        self._window = ContextWindow(self._model.max_model_len, setup.instructions, voice.samples)
        self._has_answered, self._counted_slides = False, 0
        self._upstream = Upstream(self._model.address, self.wake)
        await self._upstream.open(self._model.name, setup.instructions, voice, self._window)

    async def _close_upstream(self) -> None:
        self._response_ids.clear()
        self._acks.clear()
        if self._upstream is not None:
            await self._upstream.aclose()
            self._upstream = None

    async def _usable_images(self, unit: Unit) -> tuple[str, ...]:
        """The unit's video frames, or else the still image."""
        if unit.images:
            fault = await asyncio.to_thread(media.image_fault, unit.images)
            # A camera that is set up wrongly is reported once, and not every second.
            if fault and not self._frames_refused:
                await self._emit(Failed("invalid_image", fault))
            self._frames_refused = fault is not None
            return () if fault else unit.images
        still = self.setup.still_image
        if still is None:
            return ()
        if still != self._checked_still[0]:
            fault = await asyncio.to_thread(media.image_fault, (still,))
            self._checked_still = (still, () if fault else (still,))
            if fault:
                await self._emit(Failed("invalid_image", fault))
        return self._checked_still[1]

    async def _on_event(self, event: UpstreamEvent) -> None:
        self._has_answered = True
        now_s = asyncio.get_running_loop().time()
        match event:
            case Listened(ends_turn):
                self._pacer.listened(ends_turn=ends_turn)
            case SpeechBegan(response_id):
                self._pacer.began_reply(now_s)
                self._window.begin_reply()
                if not self._pacer.muted:
                    await self._start_reply(response_id)
            case Spoke(text, samples):
                self._has_spoken = True
                self._window.add_speech(text, len(samples) / OUTPUT_RATE_HZ)
                await self._say(text, samples)
                # Time spent waiting for a slow caller is not the model's silence.
                self._pacer.spoke(asyncio.get_running_loop().time())
            case SpeechEnded(hit_limit):
                self._pacer.ended_reply()
                if reply_id := self._reply_id:
                    self._reply_id = None
                    ended = ReplyEnded(reply_id, self._window.usage, hit_limit)
                    await self._finish(ended, reply_id)

    async def _start_reply(self, response_id: str) -> None:
        self._reply_id = next(iter(self._requests), None) or new_id("resp")
        self._response_ids[self._reply_id] = response_id
        if len(self._response_ids) > _MAX_ACKABLE_REPLIES:
            del self._response_ids[next(iter(self._response_ids))]
        await self._emit(ReplyStarted(self._reply_id))

    async def _say(self, text: str, samples: Pcm) -> None:
        if self._reply_id and text:
            await self._emit(ReplyText(self._reply_id, text))
        if self._reply_id and len(samples):
            request = self._requests.get(self._reply_id)
            if request is None or request.spoken:
                await self._emit(ReplyAudio(self._reply_id, samples))

    async def _finish(self, event: ReplyEnded | ReplyDeclined | Failed, reply_id: str) -> None:
        if request := self._requests.pop(reply_id, None):
            request.resolved.set()
        await self._emit(event)

    async def _report_changes(self) -> None:
        known, self._known_setup = self._known_setup, self.setup
        for field in ("instructions", "ref_audio"):
            if getattr(known, field) != getattr(self._known_setup, field):
                message = (
                    f"MiniCPM-o takes its {field} before the first audio, and cannot change that. "
                    "Open a new session to use the new value."
                )
                await self._emit(Failed(f"{field}_update_unsupported", message))
        while self._counted_slides < self._window.slides:
            self._counted_slides += 1
            self._on_context_loss()
            if self._counted_slides == 1:
                message = (
                    f"The conversation has filled the context of {self._model.max_model_len} "
                    "tokens. It goes on, but from now on the model forgets its oldest parts."
                )
                await self._emit(Failed("context_truncated", message))

    async def _start_over(self, waited_s: float) -> None:
        """Begin a new upstream session after the context has overflowed.

        Upstream answers an overflow with nothing at all, and then goes on with no context.
        """
        waited = f"vLLM-Omni gave no answer for {waited_s:g} s"
        if not self._has_answered:
            raise BackendError("upstream_timeout", f"{waited}.")
        error = BackendError(
            "context_lost",
            f"{waited}, as happens when its context overflows. "
            "The model has forgotten the conversation so far.",
        )
        self._on_context_loss()
        self._pacer.restart()
        await self._close_upstream()
        await self._fail_replies(error)
        await self._emit(Failed(error.code, error.message))

    async def _end(self, error: BackendError) -> None:
        self.failure = error
        # First, because the news ends the session, and that would cut the close short.
        await self._close_upstream()
        while self._pacer.turns:
            self._pacer.turns.pop().clear()
        await self._fail_replies(error)
        await self._emit(Failed(error.code, error.message, fatal=True))

    async def _fail_replies(self, error: BackendError) -> None:
        while reply_id := self._reply_id or next(iter(self._requests), None):
            self._reply_id = None
            await self._finish(Failed(error.code, error.message, reply_id=reply_id), reply_id)
