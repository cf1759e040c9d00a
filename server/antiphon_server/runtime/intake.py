"""Takes a client's events in order, at the pace that the engine and the client can bear."""

import asyncio
import time
from collections.abc import Callable

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import VadStream, VoiceDetector
from antiphon_server.runtime.engine_calls import EngineCalls
from antiphon_server.session.core import Session
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_APPEND_BYTES, MIB, OUTBOX_HIGH_WATER_BYTES
from antiphon_server.transports.realtime.dispatch import dispatch
from antiphon_server.transports.realtime.item_input import to_video_frames
from antiphon_server.transports.realtime.outbox import Outbox
from antiphon_server.transports.realtime.parsing import Json, decode_base64
from antiphon_server.transports.realtime.session_object import merge_settings

APPEND = "input_audio_buffer.append"
# A long append is taken in slices, so that it holds up no other session.
_SLICE_BYTES = 32_000
# Past this, turn detection goes on without knowing whether the sentence was finished.
_VERDICT_DEADLINE_S = 10


class Intake:
    def __init__(
        self,
        session: Session,
        engine: EngineCalls,
        outbox: Outbox,
        detector: VoiceDetector,
        settle: Callable[[], None],
    ) -> None:
        self._session = session
        self._engine = engine
        self._outbox = outbox
        self._detector = detector
        self._settle = settle
        self._vad_stream = VadStream()
        self._gathered = b""
        self.progressed = asyncio.Event()
        """Set when the engine has said something, which may be what the intake waits for."""
        self.audio_bytes = 0

    async def take(self, event: Json) -> None:
        """Apply one GA event. An append may wait for `catch_up`. Raises `Refused`."""
        kind = event.get("type")
        if kind == APPEND:
            await self._append(event)
            return
        await self.catch_up(then_wait=True)
        session = self._session
        session.context.now_s = time.monotonic()
        if kind == "session.update":
            settings = merge_settings(session.context.settings, event.get("session"))
            await self._digest(session.update(settings))
        else:
            dispatch(session, event)
            self._settle()

    async def catch_up(self, *, then_wait: bool = False) -> None:
        """Apply the appends taken so far as one, which costs a busy server less than each alone."""
        data, self._gathered = self._gathered, b""
        for start in range(0, len(data), _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)
                await self.wait_for_room()
            self._session.context.now_s = time.monotonic()
            await self._digest(self._session.input.append(data[start : start + _SLICE_BYTES]))
        if data and then_wait:
            await self.wait_for_room()

    async def wait_for_room(self) -> None:
        """Not reading on is the back-pressure: the client's sends wait, and nothing is lost."""
        while audio := self._engine.backlog():
            await audio.drain()
        while not self._session.takes_input:
            self.progressed.clear()
            try:
                async with asyncio.timeout(_VERDICT_DEADLINE_S):
                    await self.progressed.wait()
            except TimeoutError:
                self._session.input.judge(finished=False)
                self._settle()
        if self._outbox.unsent_bytes > OUTBOX_HIGH_WATER_BYTES:
            await self._outbox.wait_for_room(OUTBOX_HIGH_WATER_BYTES)

    async def _append(self, event: Json) -> None:
        data = decode_base64(event.get("audio"), "audio")
        if len(data) > MAX_APPEND_BYTES:
            message = f"One append holds at most {MAX_APPEND_BYTES // MIB} MiB of audio."
            raise Refused("audio_too_large", message, "audio")
        self.audio_bytes += len(data)
        refusal = None
        if frames := event.get("video_frames"):
            await self.catch_up(then_wait=True)
            refusal = self._show(frames)
        self._gathered += data
        if len(self._gathered) >= _SLICE_BYTES:
            await self.catch_up()
        if refusal:
            raise refusal

    def _show(self, frames: object) -> Refused | None:
        """Returns a refusal instead of raising it, because bad frames must not cost the audio."""
        try:
            self._session.show(to_video_frames(frames))
        except Refused as refusal:
            return refusal
        return None

    async def _digest(self, frames: Pcm) -> None:
        if len(frames):
            probabilities = await self._detector.score(self._vad_stream, frames)
            self._session.context.now_s = time.monotonic()
            self._session.input.add_scores(probabilities)
        self._settle()
