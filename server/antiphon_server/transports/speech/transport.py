"""Says one text in a session of its own, which gives it usage, draining and revocation."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, Literal, Self

from pydantic import Field

from antiphon_engine.contract.priority import BACKGROUND
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.admission.speech_allowance import SpeechAllowance
from antiphon_server.runtime.service import Service
from antiphon_server.session import events
from antiphon_server.session.commands import CreateResponse
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import unknown_fields
from antiphon_server.session.response import Response, ResponseOptions
from antiphon_server.session.settings import Audio, AudioOutput, Frozen, Name, SessionSettings
from antiphon_server.transports.common.parsing import Json, validate
from antiphon_server.transports.speech.encoding import RATE_HZ, FormatName

MAX_INPUT_CHARS = 4096
# The voice makes a first sentence before any audio can be counted.
_FIRST_SENTENCE_S = 2


class _CustomVoice(Frozen):
    id: Name


class SpeechRequest(Frozen):
    input: str = Field(min_length=1, max_length=MAX_INPUT_CHARS)
    voice: Name | _CustomVoice | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    response_format: FormatName | None = None
    stream_format: Literal["audio", "sse"] | None = None
    model: object = None
    """Any name stands for the voice that is running."""
    ignored: dict[str, str] = Field(default={}, exclude=True)

    @classmethod
    def parse(cls, body: Json) -> Self:
        request = validate(cls, body)
        return request.model_copy(update={"ignored": unknown_fields(body, request)})

    def to_settings(self, default_voice: str | None) -> SessionSettings:
        named = self.voice.id if isinstance(self.voice, _CustomVoice) else self.voice
        output = AudioOutput()
        # A copy is not validated, and this route allows a higher speed than a conversation does.
        chosen = {"voice": named or default_voice or output.voice, "speed": self.speed or 1.0}
        audio = Audio(output=output.model_copy(update=chosen))
        return SessionSettings(audio=audio, ignored=self.ignored)


async def speak(
    service: Service, allowance: SpeechAllowance, request: SpeechRequest, key_name: str
) -> AsyncGenerator[bytes]:
    """PCM at `RATE_HZ`, made no faster than it is taken. Raises `Refused`."""
    with allowance.slot(key_name):
        engine = service.engine.info
        if not any(model.role == "voice" for model in engine.models):
            message = f"This server's {engine.name} engine has no voice that can read a text."
            raise Refused("no_voice", message)
        await allowance.spend(key_name, _FIRST_SENTENCE_S)
        settings = request.to_settings(service.config.tts_voice)
        runner = service.open_session(settings, key_name, BACKGROUND)
        options = ResponseOptions(settings, out_of_band=True, recite=request.input)
        transport = _SpeechTransport(lambda: runner.submit(CreateResponse(options, input=())))
        runner.attach(transport)
        try:
            while isinstance(chunk := await transport.chunks.get(), bytes):
                yield chunk
                await allowance.spend(key_name, len(chunk) / (2 * RATE_HZ))
                transport.chunks.task_done()
            if failure := chunk:
                raise failure
        finally:
            runner.end(events.SessionEnded("caller_left"))


class _SpeechTransport:
    """Asks for the one reply, and queues its audio."""

    quiet_since_s = None

    def __init__(self, ask: Callable[[], Awaitable[None]]) -> None:
        self.chunks: asyncio.Queue[bytes | Unavailable | None] = asyncio.Queue()
        """Audio, bounded by `wait_for_room`, and then a failure or None."""
        self._ask = ask
        self._ended = asyncio.Event()

    async def run(self) -> None:
        await self._ask()
        await self._ended.wait()

    def on_event(self, event: events.SessionEvent) -> None:
        match event:
            case events.AudioDelta(_, audio):
                self.chunks.put_nowait(audio)
            case events.ResponseDone(Response(failure=failure)) if failure:
                self.chunks.put_nowait(Unavailable(failure.code, failure.message))
            case events.ResponseDone():
                self.chunks.put_nowait(None)
            case events.SessionEnded(_, reason):
                self.chunks.put_nowait(Unavailable("session_closed", reason))
                self._ended.set()

    async def wait_for_room(self, *, for_reply: bool) -> None:
        if for_reply:
            await self.chunks.join()
