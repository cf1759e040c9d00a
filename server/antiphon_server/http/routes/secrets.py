"""`POST /v1/realtime/client_secrets`."""

import time
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from antiphon_engine.contract.ids import new_id
from antiphon_server.agents.locks import CLIENTS_FIELDS
from antiphon_server.http.access import Caller
from antiphon_server.http.client_secrets import Grant
from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep, read_body
from antiphon_server.http.session_choice import chosen_settings
from antiphon_server.session.ignored import in_effect
from antiphon_server.session.settings import Frozen
from antiphon_server.session.tools.servers import check_addresses
from antiphon_server.transports.common.parsing import Json, parse_object, validate
from antiphon_server.transports.realtime.agent_choice import variables_in
from antiphon_server.transports.realtime.session_object import (
    render_session,
)

router = APIRouter()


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
    body = await read_body(request, service.config.timeouts.http_s)
    wanted = validate(_SecretRequest, await parse_object(body.decode(errors="replace") or "{}"))
    expires_at_s = int(time.time()) + (wanted.expires_after or _Expiry()).seconds
    session = wanted.session or {}
    settings = chosen_settings(service, Caller(key.name), {}, session)
    grant = Grant(expires_at_s, session)
    if settings.agent:
        # Only the values that were given, so that the others follow the file's defaults.
        kept = {name: session[name] for name in CLIENTS_FIELDS if name in session}
        grant = Grant(expires_at_s, kept, settings.agent.name, variables_in(session))
    check_addresses(settings, service.tool_policy.listed_urls, "session")
    if service.started:
        settings = in_effect(settings, service.engine.info)
    return {
        "value": (await access.secrets_of(key)).issue(grant),
        "expires_at": expires_at_s,
        "session": render_session(new_id("sess"), settings),
    }
