"""What the routes share: their dependencies, and errors in OpenAI's form."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Receive

from antiphon_server.http.access import Access
from antiphon_server.runtime.admission.errors import KeyFull, Unavailable
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MIB
from antiphon_server.setup.keys import ApiKey
from antiphon_server.transports.common.errors import HttpRefused


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _access(connection: HTTPConnection) -> Access:
    access: Access = connection.app.state.access
    return access


ServiceDep = Annotated[Service, Depends(_service)]
AccessDep = Annotated[Access, Depends(_access)]


async def require_key(request: Request, access: AccessDep) -> ApiKey:
    return access.check_request(request)


KeyDep = Annotated[ApiKey, Depends(require_key)]


async def read_body(request: Request, deadline_s: float) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(deadline_s):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MIB:
                    raise Refused("request_too_large", "This request's body holds at most 1 MiB.")
    except (TimeoutError, ClientDisconnect):
        raise HttpRefused(
            408, "upload_stalled", f"The body did not come in {deadline_s:g} s."
        ) from None
    return body


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def error_response(refusal: Refused) -> JSONResponse:
    status, kind, headers = 400, "invalid_request_error", {}
    if isinstance(refusal, HttpRefused):
        status = refusal.status
    elif isinstance(refusal, Unavailable):
        status = 429 if isinstance(refusal, KeyFull) else 503
        kind, headers = "server_error", {"Retry-After": "2"}
    error = {"type": kind, "code": refusal.code, "message": refusal.message, "param": refusal.param}
    return JSONResponse({"error": error}, status, headers)
