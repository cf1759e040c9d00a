"""`WS /v1/realtime`."""

import functools
import logging

from fastapi import APIRouter, WebSocket

from antiphon_server.http.access import Caller
from antiphon_server.http.routes.calls import serve_sideband
from antiphon_server.http.routes.common import AccessDep, ServiceDep
from antiphon_server.http.routes.sockets import SocketLink, peek, serve_socket
from antiphon_server.http.session_choice import chosen_settings
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.link import CloseFrame
from antiphon_server.transports.common.parsing import validate
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.duplex import DuplexDialect
from antiphon_server.transports.realtime.transport import RealtimeTransport, resume
from antiphon_server.transports.realtime.vllm import VllmOrOpenAi

log = logging.getLogger(__name__)
router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, service: ServiceDep, access: AccessDep) -> None:
    if "call_id" in socket.query_params:
        await serve_sideband(socket, service, access)
        return
    caller = await access.check_socket(socket, resuming=_flag(socket, "resume"))
    await serve_socket(socket, functools.partial(_converse, socket, service, caller))


async def _converse(
    socket: WebSocket, service: Service, caller: Caller, link: SocketLink
) -> CloseFrame:
    query, dialect = socket.query_params, _dialect(socket)
    key_name = caller.key_name
    resuming = _flag(socket, "resume")
    first = await peek(link) if resuming or dialect.client_speaks_first else {}
    outcome: CloseFrame | SessionResume
    if first.get("type") == "session.resume":
        await link.receive()
        outcome = validate(SessionResume, first)
    elif resuming:
        raise Refused("invalid_session_resume", "With resume=1, send 'session.resume' first.")
    else:
        settings = chosen_settings(service, caller, query, {}, defaults=dialect.default_session)
        _warn_of_beta(socket, key_name)
        transport = RealtimeTransport(
            service, settings, dialect, key_name, has_key=not caller.grant
        )
        outcome = await transport.connect(link)
    if isinstance(outcome, SessionResume):
        return await resume(service, link, outcome, key_name)
    return outcome


def _warn_of_beta(socket: WebSocket, key_name: str) -> None:
    """Log a client that asks for the beta API.

    Such a client gets no error: it waits for events under their old names, and plays nothing.
    """
    in_header = any("realtime=v1" in value for value in socket.headers.getlist("openai-beta"))
    if in_header or "openai-beta.realtime-v1" in socket.scope.get("subprotocols", ()):
        log.warning(
            "The client %r, with the key '%s', asks for the beta Realtime protocol. This server "
            "speaks only GA, so that client may play nothing. Move it to the GA API: in OpenAI's "
            "SDKs, use client.realtime in place of client.beta.realtime.",
            socket.headers.get("user-agent", "")[:200],
            key_name,
        )


def _dialect(socket: WebSocket) -> Dialect:
    if _flag(socket, "duplex"):
        query = socket.query_params
        return DuplexDialect(autostart="model" in query and query.get("autostart") != "0")
    if _flag(socket, "extensions") or "intent" in socket.query_params:
        return Dialect(extensions=_flag(socket, "extensions"))
    return VllmOrOpenAi()


def _flag(socket: WebSocket, name: str) -> bool:
    return socket.query_params.get(name, "").lower() in ("1", "true")
