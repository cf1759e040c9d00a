"""Reads an upload's multipart form, within limits."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import BinaryIO, Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from antiphon_server.session import limits
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import unknown_fields
from antiphon_server.session.settings import Transcription
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.parsing import Json, missing, validate

_MAX_FIELDS = 256
_FIELDS_BYTES = 2 * limits.MIB
_LISTS = ("keywords", "languages", "timestamp_granularities")
_UNSUPPORTED = {
    "include": "Log probabilities are not supported.",
    "known_speaker_names": "Speakers cannot be known by their voices.",
    "known_speaker_references": "Speakers cannot be known by their voices.",
}


class Options(Transcription):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt", "diarized_json"] = "json"
    stream: bool = False
    timestamp_granularities: tuple[str, ...] = ()
    ignored: dict[str, str] = Field(default={}, exclude=True)

    @property
    def is_timed(self) -> bool:
        return self.response_format in ("verbose_json", "srt", "vtt")


@contextlib.asynccontextmanager
async def read_form(
    request: Request, charge: Callable[[int], None], stall_s: float
) -> AsyncIterator[tuple[BinaryIO, Options]]:
    """The uploaded file, which lasts as long as the context, and what is wanted of it."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        message = "Send the audio as the field 'file' of a multipart/form-data body."
        raise Refused("invalid_content_type", message)
    _check_size(int(request.headers.get("content-length", 0)) - _FIELDS_BYTES)
    body = _body(request, charge, stall_s)
    try:
        form = await MultiPartParser(
            request.headers, body, max_files=1, max_fields=_MAX_FIELDS
        ).parse()
    except MultiPartException as error:
        raise Refused("invalid_form", f"The form cannot be read: {error.message}") from None
    try:
        file = form.get("file")
        if file is None:
            raise missing("file")
        if not isinstance(file, UploadFile):
            message = "'file' must be a file with a name, as in curl -F file=@speech.wav."
            raise Refused("invalid_type", message, "file")
        _check_size(file.size or 0)
        yield file.file, _options(form)
    finally:
        await form.close()


async def _body(
    request: Request, charge: Callable[[int], None], stall_s: float
) -> AsyncGenerator[bytes]:
    """The request's body, within the limits on size and time.

    A chunked body does not say how long it is, so it is counted as it comes.
    """
    chunks, size_bytes = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(stall_s):
                chunk = await anext(chunks)
        except TimeoutError:
            raise HttpRefused(408, "upload_stalled", f"No data came for {stall_s:g} s.") from None
        if not chunk:
            return
        size_bytes += len(chunk)
        _check_size(size_bytes - _FIELDS_BYTES)
        charge(len(chunk))
        yield chunk


def _check_size(file_bytes: int) -> None:
    if file_bytes > limits.MAX_UPLOAD_BYTES:
        message = f"An upload holds at most {limits.MAX_UPLOAD_BYTES / limits.MIB:g} MiB."
        raise HttpRefused(413, "upload_too_large", message)


def _options(form: FormData) -> Options:
    fields: Json = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if value and name in _UNSUPPORTED:
            raise Refused("unsupported_parameter", _UNSUPPORTED[name], name)
        if value and isinstance(value, str):
            fields[name] = [*fields.get(name, ()), value] if name in _LISTS else value
    if set(fields.get("timestamp_granularities", ())) - {"segment", "word"}:
        message = "Only 'segment' and 'word' timestamps are supported."
        raise Refused("unsupported_parameter", message, "timestamp_granularities")
    options = validate(Options, fields)
    if options.stream and options.is_timed:
        message = "With 'stream', the 'response_format' must be 'json', 'text' or 'diarized_json'."
        raise Refused("unsupported_parameter", message, "stream")
    if "word" in options.timestamp_granularities and not options.is_timed:
        message = "For 'word' timestamps, set 'response_format' to 'verbose_json'."
        raise Refused("unsupported_parameter", message, "timestamp_granularities")
    return options.model_copy(update={"ignored": unknown_fields(fields, options)})
