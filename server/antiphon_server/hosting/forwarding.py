"""Passes an HTTP request about a call to the server that holds the call, and its answer back.

It does for a request what the relay does for a socket: the server there runs its ordinary route,
with its own keys and limits.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from urllib.parse import quote

import httptools
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from antiphon_server.http.routes.common import error_response
from antiphon_server.runtime.admission.errors import Unavailable

_READ_BYTES = 1 << 16
# These describe one connection, and are not part of the request or of its answer.
_OF_ONE_HOP = (b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade")
_ADDED_BY_UVICORN = (b"date", b"server")
_UNANSWERED = Unavailable("call_failed", "The process that serves this call did not answer.")


async def forward(
    scope: Scope,
    receive: Receive,
    send: Send,
    connecting: Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]],
    deadline_s: float,
) -> int:
    """Returns the status that the caller got, which is 503 if the server gave no answer in time."""
    try:
        async with asyncio.timeout(deadline_s):
            answer = await _ask(scope, receive, *await connecting)
    except (OSError, EOFError, httptools.HttpParserError):
        answer = error_response(_UNANSWERED)
    await answer(scope, receive, send)
    return answer.status_code


async def _ask(
    scope: Scope, receive: Receive, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> Response:
    # Beside the reading, because a refusal can come before the body has been sent.
    sending = asyncio.create_task(_send_request(scope, receive, writer))
    try:
        return await _Answer().read(reader)
    finally:
        sending.cancel()
        writer.transport.abort()
        await asyncio.wait([sending])


async def _send_request(scope: Scope, receive: Receive, server: asyncio.StreamWriter) -> None:
    path = quote(scope["path"].removeprefix(scope.get("root_path", ""))).encode()
    lines = [b"%b %b?%b HTTP/1.1" % (scope["method"].encode(), path, scope["query_string"])]
    lines += [b"%b: %b" % header for header in scope["headers"] if header[0] not in _OF_ONE_HOP]
    data = b"\r\n".join([*lines, b"transfer-encoding: chunked", b"", b""])
    is_whole = False
    with contextlib.suppress(OSError):
        while not server.is_closing():
            server.write(data)
            await server.drain()
            if is_whole:
                return
            message = await receive()
            if message["type"] == "http.disconnect":
                server.transport.abort()
                return
            body, is_whole = message.get("body", b""), not message.get("more_body")
            data = (_chunk(body) if body else b"") + (_chunk(b"") if is_whole else b"")


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class _Answer:
    """Collects an answer from the parser's callbacks. Those about a call are all short."""

    def __init__(self) -> None:
        self._headers: list[tuple[bytes, bytes]] = []
        self._body = b""
        self._is_whole = False

    async def read(self, server: asyncio.StreamReader) -> Response:
        parser = httptools.HttpResponseParser(self)
        while not self._is_whole:
            if not (data := await server.read(_READ_BYTES)):
                raise EOFError
            parser.feed_data(data)
        answer = Response(self._body, parser.get_status_code())
        answer.raw_headers += self._headers
        return answer

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in (*_OF_ONE_HOP, *_ADDED_BY_UVICORN):
            self._headers.append((name.lower(), value))

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._is_whole = True
