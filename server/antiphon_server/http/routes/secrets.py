"""`POST /v1/realtime/client_secrets`, and a plain refusal of WebRTC."""

import asyncio
import time
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.requests import ClientDisconnect

from antiphon_engine.contract.ids import new_id
from antiphon_server.http.client_secrets import Grant
from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MIB
from antiphon_server.session.settings import Frozen
from antiphon_server.transports.errors import HttpRefused
from antiphon_server.transports.parsing import Json, parse_object, validate
from antiphon_server.transports.realtime.session_object import (
    initial_settings,
    merge_settings,
    render_session,
)

router = APIRouter()

_MAX_BODY_BYTES = MIB


class _Expiry(Frozen):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class _SecretRequest(Frozen):
    expires_after: _Expiry | None = None
    session: dict[str, Any] | None = None


@router.post("/v1/realtime/client_secrets")
async def create_client_secret(
    request: Request, service: ServiceDep, access: AccessDep, key: KeyDep
) -> Json:
    body = await _read_body(request, service.config.timeouts.unread_s)
    wanted = validate(_SecretRequest, await parse_object(body.decode(errors="replace") or "{}"))
    expires_at_s = int(time.time()) + (wanted.expires_after or _Expiry()).seconds
    grant = Grant(expires_at_s, wanted.session or {})
    settings = merge_settings(initial_settings(service), grant.session)
    return {
        "value": (await access.secrets_of(key)).issue(grant),
        "expires_at": expires_at_s,
        "session": render_session(new_id("sess"), settings),
    }


async def _read_body(request: Request, deadline_s: float) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(deadline_s):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    raise Refused("request_too_large", "This request's body holds at most 1 MiB.")
    except (TimeoutError, ClientDisconnect):
        raise HttpRefused(
            408, "upload_stalled", f"The body did not come in {deadline_s:g} s."
        ) from None
    return body


@router.post("/v1/realtime/calls")
@router.post("/v1/realtime/calls/{call_id}/{action}")
@router.post("/v1/realtime")
async def refuse_webrtc() -> None:
    message = "WebRTC and SIP are not supported. Connect a WebSocket to /v1/realtime."
    raise Refused("unsupported_transport", message)
