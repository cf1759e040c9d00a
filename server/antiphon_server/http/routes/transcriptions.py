"""`POST /v1/audio/transcriptions`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import BinaryIO

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from antiphon_server.http.routes.common import KeyDep, ServiceDep, disconnection, error_response
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.uploads.form import Options, read_form
from antiphon_server.transports.uploads.formats import segment_json, words_json
from antiphon_server.transports.uploads.queue import UploadQueue
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import Timeline
from antiphon_server.transports.uploads.upload import Upload

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def create_transcription(service: ServiceDep, key: KeyDep) -> Response:
    service.admit(key.name, upload=True)
    return _Answer(service, key.name)


class _Answer(Response):
    """Does the work as it answers, so that one scope owns the session even while it streams."""

    def __init__(self, service: Service, key_name: str) -> None:
        super().__init__()
        self._service = service
        self._key_name = key_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        queue: UploadQueue = request.app.state.uploads
        stall_s = self._service.config.timeouts.http_s

        async def read_and_answer() -> None:
            charge = functools.partial(queue.charge, ticket)
            async with read_form(request, charge, stall_s) as (file, options):
                await race(_answer(upload, file, options, request, send), disconnection(receive))

        with contextlib.suppress(ClientDisconnect), queue.ticket(self._key_name) as ticket:
            upload = Upload(self._service, queue, ticket)
            await race(read_and_answer(), upload.fail_at_shutdown())


async def _answer(
    upload: Upload, file: BinaryIO, options: Options, request: Request, send: Send
) -> None:
    await upload.admit(file)
    # Bounded by the transcript. None ends it.
    news: asyncio.Queue[str | Refused | None] = asyncio.Queue()

    async def transcribe_into_news() -> None:
        try:
            await upload.transcribe(recording, file, news.put_nowait)
            news.put_nowait(None)
        except Refused as refusal:
            news.put_nowait(refusal)
        await asyncio.Future()  # The stream ends the race, once it has told all.

    with contextlib.closing(upload.open_recording(options)) as recording:
        if options.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            stream = StreamingResponse(_events(news), 200, headers, "text/event-stream")
            await race(transcribe_into_news(), stream.stream_response(send))
            return
        await upload.transcribe(recording, file, lambda _: None)
    whole = await asyncio.to_thread(_whole, upload.timeline, options)
    await whole(request.scope, request.receive, send)


async def _events(news: asyncio.Queue[str | Refused | None]) -> AsyncIterator[bytes]:
    text = ""
    while (delta := await news.get()) is not None:
        if isinstance(delta, Refused):
            error = orjson.loads(error_response(delta).body)
            yield _data(orjson.dumps({"type": "error", **error}))
            return
        text += delta
        yield _data(orjson.dumps({"type": "transcript.text.delta", "delta": delta}))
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
            # OpenAI's types require these three, which describe Whisper's own decoding loop.
            decoding = {"seek": 0, "tokens": [], "temperature": 0.0}
            body |= {
                "task": "transcribe",
                "language": options.language or timeline.language or "unknown",
                "duration": timeline.duration_s,
                "segments": [
                    {"id": index, **segment_json(segment), **decoding}
                    for index, segment in enumerate(timeline.segments)
                ],
            }
            if "word" in options.timestamp_granularities:
                body["words"] = words_json(timeline.segments)
    return Response(orjson.dumps(body), media_type="application/json")
