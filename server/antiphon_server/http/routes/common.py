"""What the routes share: their dependencies, and errors in OpenAI's form."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from starlette.requests import HTTPConnection

from antiphon_server.http.access import Access
from antiphon_server.runtime.service import KeyFull, Service, Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.setup.keys import ApiKey
from antiphon_server.transports.errors import HttpRefused


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _access(connection: HTTPConnection) -> Access:
    access: Access = connection.app.state.access
    return access


ServiceDep = Annotated[Service, Depends(_service)]
AccessDep = Annotated[Access, Depends(_access)]


async def require_key(request: Request, service: ServiceDep, access: AccessDep) -> ApiKey:
    try:
        return access.check_request(request)
    except HttpRefused as refusal:
        service.metrics.refusals.labels(refusal.code).inc()
        raise


KeyDep = Annotated[ApiKey, Depends(require_key)]


def error_response(refusal: Refused) -> JSONResponse:
    status, kind, headers = 400, "invalid_request_error", {}
    if isinstance(refusal, HttpRefused):
        status = refusal.status
    elif isinstance(refusal, Unavailable):
        status = 429 if isinstance(refusal, KeyFull) else 503
        kind, headers = "server_error", {"Retry-After": "2"}
    error = {"type": kind, "code": refusal.code, "message": refusal.message, "param": refusal.param}
    return JSONResponse({"error": error}, status, headers)
