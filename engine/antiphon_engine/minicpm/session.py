"""The engine contract for one caller: each turn goes to the model and to the transcriber."""

import asyncio

import numpy as np

from antiphon_engine.contract.engine import (
    Emit,
    EngineSession,
    Failed,
    Message,
    ReplyRequest,
    SessionSetup,
    Turn,
    Usage,
)
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.turn_audio import TurnAudio, VideoFrames
from antiphon_engine.minicpm.dialogue import Dialogue
from antiphon_engine.minicpm.units import TurnUnits


class MiniCpmSession:
    def __init__(self, dialogue: Dialogue, transcriber: EngineSession, emit: Emit) -> None:
        self._dialogue = dialogue
        self._transcriber = transcriber
        self._emit = emit
        transcriber.configure(SessionSetup(wants_replies=False))

    def configure(self, setup: SessionSetup) -> None:
        self._dialogue.setup = setup
        self._dialogue.wake()

    async def listen(self, turn: Turn, audio: TurnAudio) -> None:
        if not self._dialogue.setup.wants_replies:
            await self._transcriber.listen(turn, audio)
            return
        units, copy = self._dialogue.open_turn(), TurnAudio()
        try:
            async with asyncio.TaskGroup() as tasks:
                transcribing = tasks.create_task(self._transcriber.listen(turn, copy))
                transcribing.add_done_callback(lambda _: copy.discard())
                await self._tee(audio, units, copy)
        finally:
            if not units.ended:
                units.clear()
                self._dialogue.wake()

    async def _tee(self, audio: TurnAudio, units: TurnUnits, copy: TurnAudio) -> None:
        units.awaits_input = True
        async for item in audio:
            if isinstance(item, VideoFrames):
                units.show(item.images)
                continue
            copy.put(item)
            if isinstance(item, np.ndarray):
                units.awaits_input = False
                units.push(item)
                self._dialogue.wake()
                await units.drain()
                await copy.drain()
                units.awaits_input = True
        units.commit()
        self._dialogue.wake()
        # The transcript is what lets further turns in, so it waits for the model to keep up.
        await self._dialogue.wait_for_room()
        copy.end()
        await units.drain(down_to=0)

    async def respond(self, reply_id: str, request: ReplyRequest) -> None:
        if error := self._dialogue.failure or self._refusal(request):
            await self._emit(Failed(error.code, error.message, reply_id=reply_id))
        else:
            await self._dialogue.answer(reply_id, spoken=request.spoken)

    def _refusal(self, request: ReplyRequest) -> BackendError | None:
        last = request.history[-1] if request.history else None
        if request.tools:
            reason = "cannot call tools"
        elif request.out_of_band:
            reason = "has one context, so it cannot answer outside the conversation"
        elif isinstance(last, Message) and last.typed and last.text:
            reason = "answers speech, and cannot read typed text"
        elif request.instructions and request.instructions != self._dialogue.setup.instructions:
            reason = "cannot take instructions for one response"
        else:
            return None
        return BackendError("unsupported_by_model", f"MiniCPM-o {reason}.")

    def speculate(self, request: ReplyRequest | None) -> None:
        """Does nothing. The model has the audio already, so there is nothing to start early."""

    def cancel(self, reply_id: str) -> Usage:
        return self._dialogue.cancel(reply_id)

    def heard(self, reply_id: str, samples: int) -> None:
        self._dialogue.heard(reply_id, samples)
