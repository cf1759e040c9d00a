"""`POST /v1/audio/speech`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

import orjson
import pybase64
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from antiphon_server.http.routes.common import (
    KeyDep,
    ServiceDep,
    disconnection,
    error_response,
    read_body,
)
from antiphon_server.runtime.racing import race
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.parsing import Json, parse_object
from antiphon_server.transports.speech.encoding import Encoder
from antiphon_server.transports.speech.transport import SpeechRequest, speak

log = logging.getLogger(__name__)
router = APIRouter()

# OpenAI's event requires these. No language model runs.
_NO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


@router.post("/v1/audio/speech")
async def create_speech(request: Request, service: ServiceDep, key: KeyDep) -> Response:
    body = await read_body(request, service.config.timeouts.http_s)
    wanted = SpeechRequest.parse(await parse_object(body.decode(errors="replace")))
    audio = speak(service, request.app.state.speech_allowance, wanted, key.name)
    return _Answer(audio, wanted, service.config.timeouts.http_s)


class _Answer(Response):
    """The response that streams the speech.

    Its status waits for the first audio, so that a voice that is down gives an error.
    """

    def __init__(self, audio: AsyncGenerator[bytes], wanted: SpeechRequest, stall_s: float) -> None:
        super().__init__()
        self._audio = audio
        self._format = wanted.response_format or "mp3"
        self._as_events = wanted.stream_format == "sse"
        self._stall_s = stall_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._audio):
            await race(self._answer(send), disconnection(receive))

    async def _answer(self, send: Send) -> None:
        first = await anext(self._audio, None)
        if first is None:
            raise Refused("invalid_value", "Invalid 'input': it has no words to say.", "input")
        encoder = await asyncio.to_thread(Encoder, self._format)
        media_type = "text/event-stream" if self._as_events else encoder.media_type
        headers = [(b"content-type", media_type.encode()), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # With no last chunk, a client can tell that the audio was cut short.
        try:
            async for body in self._bodies(encoder, first):
                async with asyncio.timeout(self._stall_s):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Refused as refusal:
            log.warning("Speech was cut short by %s", refusal.code)
        except TimeoutError:
            log.warning("A client read no speech for %g s", self._stall_s)
        else:
            await send({"type": "http.response.body"})

    async def _bodies(self, encoder: Encoder, first: bytes) -> AsyncGenerator[bytes]:
        audio: bytes | None = first
        try:
            while audio is not None:
                yield self._wrap(await asyncio.to_thread(encoder.push, audio))
                audio = await anext(self._audio, None)
        except Refused as refusal:
            if not self._as_events:
                raise
            yield _event({"type": "error", **orjson.loads(error_response(refusal).body)})
            return
        yield self._wrap(await asyncio.to_thread(encoder.finish))
        if self._as_events:
            yield _event({"type": "speech.audio.done", "usage": _NO_TOKENS})

    def _wrap(self, data: bytes) -> bytes:
        if not (self._as_events and data):
            return data
        return _event({"type": "speech.audio.delta", "audio": pybase64.b64encode_as_string(data)})


def _event(event: Json) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"
