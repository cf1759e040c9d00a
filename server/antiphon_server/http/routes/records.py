"""`/v1/calls`: the records of a key's calls."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Annotated, TypeVar

import orjson
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import HTTPConnection

from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep
from antiphon_server.records.agent_privacy import without_agents_parts
from antiphon_server.records.audio_file import PEAK_MS, Side, WavSlice
from antiphon_server.records.layout import Json
from antiphon_server.records.model_input import read_model_input
from antiphon_server.records.record import Record
from antiphon_server.records.recording import Recording, opted_out_var
from antiphon_server.records.store import LATEST_MS, CallFilter
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.parsing import validate

router = APIRouter(prefix="/v1/calls")

_T = TypeVar("_T")
_Milliseconds = Annotated[int, Field(ge=0, le=LATEST_MS)]
_UnixSeconds = Annotated[float, Field(ge=0, le=LATEST_MS // 1000)]
_RANGE = re.compile(r"bytes=([0-9]{0,15})-([0-9]{0,15})")
# A record is what callers said, so no browser or proxy may keep a copy or guess at its type.
PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_LINES_AT_ONCE = 500


class _Query(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _ListQuery(_Query):
    limit: int = Field(default=20, ge=1, le=100)
    after: str | None = None
    since: _UnixSeconds = 0
    until: _UnixSeconds = LATEST_MS // 1000
    q: str = Field(default="", max_length=500)
    errors: bool = False
    slower_than_ms: _Milliseconds | None = None


class _SliceQuery(_Query):
    from_ms: _Milliseconds = 0
    to_ms: _Milliseconds | None = None
    count: int = Field(default=2000, ge=1, le=200_000)


async def note_opt_out(request: HTTPConnection) -> None:
    opted_out_var.set(request.query_params.get("record", "").lower() in ("0", "false"))


async def _recording(service: ServiceDep, _: KeyDep) -> Recording:
    if service.recording is None:
        message = "This server keeps no records of calls. Start it with --record FOLDER."
        raise HttpRefused(404, "recording_off", message)
    return service.recording


RecordingDep = Annotated[Recording, Depends(_recording)]


async def read_disk(recording: Recording, read: Callable[[], _T]) -> _T:
    """Raises `HttpRefused`."""
    try:
        return await recording.read(read)
    except FileNotFoundError:
        raise _not_found() from None
    except OSError as error:
        message = f"The records cannot be read: {error.strerror or 'the disk gives no answer'}."
        raise HttpRefused(503, "records_unavailable", message) from None


async def _record(call_id: str, recording: RecordingDep, key: KeyDep) -> Record:
    await recording.catch_up(call_id)
    record = await read_disk(recording, lambda: recording.store.find(key.name, call_id))
    if record is None:
        raise _not_found()
    return record


RecordDep = Annotated[Record, Depends(_record)]


async def _detail(
    record: RecordDep, recording: RecordingDep, access: AccessDep, key: KeyDep
) -> Json:
    detail = await read_disk(recording, record.detail)
    if detail["agent"] and not access.is_operator(key):
        return without_agents_parts(detail)
    return detail | {"withheld": False}


DetailDep = Annotated[Json, Depends(_detail)]
"""As much of the call as its key may see."""


async def _events(
    record: RecordDep, recording: RecordingDep, access: AccessDep, key: KeyDep
) -> Iterator[Json]:
    """Reading them blocks. They would show an agent's instructions."""
    is_operator = access.is_operator(key)
    if not is_operator and (await read_disk(recording, record.summary))["agent"]:
        message = "This is an agent's call, so only the operator's key may read this part."
        raise HttpRefused(403, "agent_is_private", message)
    return record.events(until_agent=not is_operator)


_EventsDep = Annotated[Iterator[Json], Depends(_events)]


@router.get("")
async def list_calls(request: Request, recording: RecordingDep, key: KeyDep) -> Response:
    query, store = validate(_ListQuery, _given(request)), recording.store
    since_ms, until_ms = math.ceil(query.since * 1000), math.floor(query.until * 1000)
    wanted = CallFilter(since_ms, until_ms, query.q, query.errors, query.slower_than_ms)
    await recording.catch_up()
    after = None
    if (text := query.after) is not None:
        after = await read_disk(recording, lambda: store.cursor_of(key.name, text))
        if after is None:
            raise Refused(
                "invalid_value", "'after' must be a page's `next` or a call's id.", "after"
            )
    data, cursor = await read_disk(
        recording, lambda: store.page(key.name, wanted, query.limit, after)
    )
    return _json({"object": "list", "data": data, "has_more": bool(cursor), "next": cursor})


@router.get("/{call_id}")
async def show_call(detail: DetailDep) -> Response:
    return _json(detail)


@router.delete("/{call_id}")
async def delete_call(record: RecordDep, recording: RecordingDep) -> Response:
    await read_disk(recording, record.delete)
    return _json({"id": record.id, "object": "call.deleted", "deleted": True})


@router.get("/{call_id}/audio")
async def call_audio(request: Request, record: RecordDep, recording: RecordingDep) -> Response:
    query = validate(_SliceQuery, _given(request))
    audio = await read_disk(recording, record.audio)
    wav = WavSlice(audio, audio.frames_of(query.from_ms, query.to_ms))
    status, part = 200, range(wav.size_bytes)
    headers = PRIVATE_HEADERS | {"Accept-Ranges": "bytes"}
    if (asked := _RANGE.fullmatch(request.headers.get("range", ""))) and any(asked.groups()):
        first, last = asked.groups()
        part = part[int(first) : int(last) + 1 if last else None] if first else part[-int(last) :]
        if not part:
            return Response(None, 416, {"Content-Range": f"bytes */{wav.size_bytes}"})
        status, headers["Content-Range"] = 206, f"bytes {part[0]}-{part[-1]}/{wav.size_bytes}"
    headers["Content-Length"] = str(len(part))
    return StreamingResponse(wav.read(part), status, headers, "audio/wav")


@router.get("/{call_id}/peaks")
async def call_peaks(request: Request, record: RecordDep, recording: RecordingDep) -> Response:
    query = validate(_SliceQuery, _given(request))
    audio = await read_disk(recording, record.audio)
    to_ms = audio.duration_ms if query.to_ms is None else min(query.to_ms, audio.duration_ms)
    from_ms = min(query.from_ms, to_ms) // PEAK_MS * PEAK_MS
    peaks = await read_disk(recording, lambda: audio.peaks(from_ms, to_ms, query.count))
    sides = {side.name.lower(): peaks[:, side].tolist() for side in Side}
    return _json({"from_ms": from_ms, "to_ms": to_ms, **sides})


@router.get("/{call_id}/events")
async def call_events(events: _EventsDep) -> Response:
    def lines() -> Iterator[bytes]:
        while batch := list(islice(events, _LINES_AT_ONCE)):
            yield b"".join(orjson.dumps(e, option=orjson.OPT_APPEND_NEWLINE) for e in batch)

    return StreamingResponse(lines(), 200, PRIVATE_HEADERS, "application/x-ndjson")


@router.get("/{call_id}/model_input/{response_id}")
async def call_model_input(
    response_id: str, events: _EventsDep, recording: RecordingDep
) -> Response:
    given = await read_disk(recording, lambda: read_model_input(events, response_id))
    if given is None:
        message = "No model was asked for a response with that id in this call."
        raise HttpRefused(404, "response_not_found", message)
    return _json(given)


def _given(request: Request) -> Json:
    """A form sends the filters that were left blank too."""
    return {name: value for name, value in request.query_params.items() if value}


def _json(body: Json) -> Response:
    return Response(orjson.dumps(body), 200, PRIVATE_HEADERS, "application/json")


def _not_found() -> HttpRefused:
    message = "This key has no record of that call. It may have expired or been deleted."
    return HttpRefused(404, "call_not_found", message)
