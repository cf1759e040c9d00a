"""`POST /v1/audio/transcriptions`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import BinaryIO

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from antiphon_engine.contract.priority import BACKGROUND
from antiphon_server.http.routes.common import KeyDep, ServiceDep, disconnection, error_response
from antiphon_server.runtime.admission.upload_queue import UploadQueue
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.uploads import answers
from antiphon_server.transports.uploads.form import Options, read_form
from antiphon_server.transports.uploads.upload import Upload

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def create_transcription(service: ServiceDep, key: KeyDep) -> Response:
    service.admission.check(key.name, BACKGROUND)
    return _Answer(service, key.name)


class _Answer(Response):
    """The response to an upload.

    Does the work as it answers, so that one scope owns the session even while it streams.
    """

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
    await upload.admit(file, options)
    events = answers.StreamEvents(upload.transcript, options)
    # Bounded by the transcript. None ends it.
    outbox: asyncio.Queue[Json | None] = asyncio.Queue()

    def on_progress(text: str) -> None:
        for event in events.progress(text):
            outbox.put_nowait(event)

    async def transcribe_into_outbox() -> None:
        try:
            await upload.transcribe(recording, file, on_progress)
            outbox.put_nowait(events.done())
        except Refused as refusal:
            outbox.put_nowait({"type": "error", **orjson.loads(error_response(refusal).body)})
        outbox.put_nowait(None)
        await asyncio.Future()  # The stream ends the race, once it has sent everything.

    with contextlib.closing(await upload.open_recording(options)) as recording:
        if options.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            stream = StreamingResponse(_lines(outbox), 200, headers, "text/event-stream")
            await race(transcribe_into_outbox(), stream.stream_response(send))
            return
        await upload.transcribe(recording, file, lambda _: None)
    whole = await asyncio.to_thread(answers.whole, upload.transcript, options)
    await whole(request.scope, request.receive, send)


async def _lines(outbox: asyncio.Queue[Json | None]) -> AsyncIterator[bytes]:
    while event := await outbox.get():
        yield b"data: " + orjson.dumps(event) + b"\n\n"
        if event["type"] == "transcript.text.done":
            yield b"data: [DONE]\n\n"
