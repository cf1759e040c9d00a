"""`POST /v1/audio/transcriptions`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, BinaryIO

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from antiphon_server.http.routes.common import KeyDep, ServiceDep, error_response
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.parsing import Json
from antiphon_server.transports.uploads.allowance import Allowance, Charge
from antiphon_server.transports.uploads.decoding import decode
from antiphon_server.transports.uploads.form import Options, read_form
from antiphon_server.transports.uploads.recording import Recording
from antiphon_server.transports.uploads.subtitles import TimedText, to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import Timeline, session_settings

router = APIRouter()

_allowance = Allowance()


@router.post("/v1/audio/transcriptions")
async def create_transcription(service: ServiceDep, key: KeyDep) -> Response:
    if fault := service.unhealthy():
        service.metrics.refusals.labels(fault.code).inc()
        raise fault
    return _Upload(service, key.name)


@router.post("/v1/audio/translations")
async def refuse_translation() -> None:
    message = "Translation is not supported. Use /v1/audio/transcriptions."
    raise Refused("unsupported_endpoint", message)


class _Upload(Response):
    """Does the work as it answers, so that one scope owns the session even while it streams."""

    def __init__(self, service: Service, key_name: str) -> None:
        super().__init__()
        self._key_name = key_name
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, stall_s = Request(scope, receive), self._service.config.timeouts.unread_s
        with contextlib.suppress(ClientDisconnect), _allowance.share() as charge:
            async with read_form(request, charge, stall_s) as (file, options):
                await _while_connected(receive, self._answer(request, file, options, charge, send))

    async def _answer(
        self, request: Request, file: BinaryIO, options: Options, charge: Charge, send: Send
    ) -> None:
        runner = self._service.open_session(session_settings(options), self._key_name)
        with contextlib.closing(Recording(runner)) as recording:
            samples = await decode(file)
            charge(samples.nbytes)
            deltas = recording.transcribe(samples)
            if options.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                stream = StreamingResponse(_events(deltas), 200, headers, "text/event-stream")
                await stream.stream_response(send)
                return
            async for _ in deltas:
                pass
        await _whole(recording.timeline, options)(request.scope, request.receive, send)


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = tasks = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait(tasks)
    if not working.cancelled():
        working.result()


async def _events(deltas: AsyncIterator[str]) -> AsyncIterator[bytes]:
    text = ""
    try:
        async for delta in deltas:
            text += delta
            yield _data(orjson.dumps({"type": "transcript.text.delta", "delta": delta}))
    except Refused as refusal:
        error = orjson.loads(error_response(refusal).body)
        yield _data(orjson.dumps({"type": "error", **error}))
        return
    yield _data(orjson.dumps({"type": "transcript.text.done", "text": text}))
    yield _data(b"[DONE]")


def _data(line: bytes) -> bytes:
    return b"data: " + line + b"\n\n"


def _whole(timeline: Timeline, options: Options) -> Response:
    usage = {"type": "duration", "seconds": timeline.duration_s}
    body: Json = {"text": timeline.text, "usage": usage}
    match options.response_format:
        case "text":
            return PlainTextResponse(f"{timeline.text}\n")
        case "srt":
            return PlainTextResponse(to_srt(timeline.segments))
        case "vtt":
            return PlainTextResponse(to_vtt(timeline.segments), media_type="text/vtt")
        case "verbose_json":
            body |= {
                "task": "transcribe",
                "language": options.language or "unknown",
                "duration": timeline.duration_s,
                "segments": [_segment(*pair) for pair in enumerate(timeline.segments)],
            }
    return JSONResponse(body)


def _segment(index: int, segment: TimedText) -> Json:
    """OpenAI's types require Whisper's statistics, which engines do not report. They are 0."""
    times = {"start": round(segment.start_s, 3), "end": round(segment.end_s, 3)}
    unknown = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    placeholders = {"seek": 0, "tokens": [], **dict.fromkeys(unknown, 0.0)}
    return {"id": index, **times, "text": segment.text, **placeholders}
