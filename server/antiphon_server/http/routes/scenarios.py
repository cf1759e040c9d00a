"""`GET /v1/calls/{id}/scenario`: a call's record as a test."""

import tempfile
from collections.abc import Iterator
from typing import IO

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from antiphon_server.http.routes.records import (
    PRIVATE_HEADERS,
    DetailDep,
    RecordDep,
    RecordingDep,
    read_disk,
)
from antiphon_server.records.scenario import write_scenario
from antiphon_server.transports.common.parsing import validate

router = APIRouter()

_CHUNK_BYTES = 1 << 18


class _Query(BaseModel):
    replies: bool = False


@router.get("/v1/calls/{call_id}/scenario")
async def call_scenario(
    request: Request, record: RecordDep, detail: DetailDep, recording: RecordingDep
) -> Response:
    query = validate(_Query, dict(request.query_params))

    def write() -> IO[bytes]:
        # On disk, since a long call's audio is hundreds of megabytes. Closing it deletes it.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            write_scenario(record, detail, file, checks_replies=query.replies)
        except BaseException:
            file.close()
            raise
        return file

    headers = PRIVATE_HEADERS | {"Content-Disposition": f'attachment; filename="{record.id}.zip"'}
    chunks = _chunks(await read_disk(recording, write))
    return StreamingResponse(chunks, 200, headers, "application/zip")


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
