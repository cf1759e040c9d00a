"""`WS /v1/realtime`."""

import asyncio
import contextlib
import logging

import orjson
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from antiphon_engine.contract.ids import new_id
from antiphon_server.http.access import Admission
from antiphon_server.http.routes.common import AccessDep, ServiceDep, error_response
from antiphon_server.runtime.service import Service, Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.transports.errors import HttpRefused
from antiphon_server.transports.parsing import Json, parse_object, validate
from antiphon_server.transports.realtime import link as codes
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.duplex import DuplexDialect
from antiphon_server.transports.realtime.link import CloseFrame, LinkClosed
from antiphon_server.transports.realtime.render import render_refusal
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings
from antiphon_server.transports.realtime.transport import RealtimeTransport, resume
from antiphon_server.transports.realtime.vllm import VllmOrOpenAi

log = logging.getLogger(__name__)
router = APIRouter()

_FIRST_EVENT_DEADLINE_S = 10
_CLOSE_DEADLINE_S = 5
_MAX_REASON_BYTES = 123
# Starlette and uvicorn raise all of these for a socket that has closed.
_GONE = (WebSocketDisconnect, RuntimeError, OSError)


class _SocketLink:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self.unread: str | bytes = ""
        self.has_waiting = False

    async def receive(self) -> str | bytes:
        if self.unread:
            unread, self.unread = self.unread, ""
            return unread
        try:
            message = await self._socket.receive()
        except _GONE:
            raise LinkClosed(on_purpose=False) from None
        if message["type"] != "websocket.receive":
            code = message.get("code")
            raise LinkClosed(on_purpose=code in (codes.CLOSE_NORMAL, codes.CLOSE_GOING_AWAY))
        self.has_waiting = message.get(codes.MORE_WAITING, False)
        return message.get("text") or message.get("bytes") or ""

    async def send(self, text: str) -> None:
        try:
            await self._socket.send({"type": "websocket.send", "text": text})
        except _GONE:
            raise LinkClosed(on_purpose=False) from None


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, service: ServiceDep, access: AccessDep) -> None:
    try:
        admission = await access.check_socket(socket, resuming=_flag(socket, "resume"))
    except HttpRefused as refusal:
        service.metrics.refusals.labels(refusal.code).inc()
        await socket.send_denial_response(error_response(refusal))
        return
    await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
    link = _SocketLink(socket)
    with contextlib.suppress(LinkClosed, TimeoutError, *_GONE):
        try:
            close = await _converse(socket, link, service, admission)
        except Refused as refusal:
            # After the handshake, because a browser cannot read a refused one's reason.
            close = await _turn_away(link, refusal)
        reason = close.reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
        async with asyncio.timeout(_CLOSE_DEADLINE_S):
            await socket.close(close.code, reason)


async def _converse(
    socket: WebSocket, link: _SocketLink, service: Service, admission: Admission
) -> CloseFrame:
    query, dialect = socket.query_params, _dialect(socket)
    key_name, grant = admission
    if "call_id" in query:
        raise Refused("unsupported_parameter", "WebRTC and SIP are not supported.", "call_id")
    resuming = _flag(socket, "resume")
    first = await _peek(link) if resuming or dialect.client_speaks_first else {}
    outcome: CloseFrame | SessionResume
    if first.get("type") == "session.resume":
        await link.receive()
        outcome = validate(SessionResume, first)
    elif resuming:
        raise Refused("invalid_session_resume", "With resume=1, send 'session.resume' first.")
    else:
        transcription = query.get("intent") == "transcription"
        model = query.get("model") or query.get("deployment")
        settings = initial_settings(service, model, transcription=transcription)
        _warn_of_beta(socket, key_name)
        for update in filter(None, (dialect.default_session, grant and grant.session)):
            settings = merge_settings(settings, update)
        outcome = await RealtimeTransport(service, settings, dialect, key_name).connect(link)
    if isinstance(outcome, SessionResume):
        return await resume(service, link, outcome, key_name)
    return outcome


def _warn_of_beta(socket: WebSocket, key_name: str) -> None:
    """Such a client gets no error: it waits for events under their old names, and plays nothing."""
    in_header = any("realtime=v1" in value for value in socket.headers.getlist("openai-beta"))
    if in_header or "openai-beta.realtime-v1" in socket.scope.get("subprotocols", ()):
        log.warning(
            "The client %r, with the key '%s', asks for the beta Realtime protocol. This server "
            "speaks only GA, so that client may play nothing. Move it to the GA API: in OpenAI's "
            "SDKs, use client.realtime in place of client.beta.realtime.",
            socket.headers.get("user-agent", "")[:200],
            key_name,
        )


async def _peek(link: _SocketLink) -> Json:
    try:
        async with asyncio.timeout(_FIRST_EVENT_DEADLINE_S):
            link.unread = await link.receive()
    except TimeoutError:
        message = f"The first event must come within {_FIRST_EVENT_DEADLINE_S} s."
        raise Refused("config_timeout", message) from None
    return parse_object(link.unread)


async def _turn_away(link: _SocketLink, refusal: Refused) -> CloseFrame:
    event = render_refusal(refusal)
    event["event_id"] = new_id("event")
    busy = isinstance(refusal, Unavailable)
    if busy:
        event["error"]["type"] = "server_error"
    await link.send(orjson.dumps(event).decode())
    return CloseFrame(codes.CLOSE_TRY_LATER if busy else codes.CLOSE_POLICY, refusal.message)


def _dialect(socket: WebSocket) -> Dialect:
    if _flag(socket, "duplex"):
        query = socket.query_params
        return DuplexDialect(autostart="model" in query and query.get("autostart") != "0")
    if _flag(socket, "extensions") or "intent" in socket.query_params:
        return Dialect(extensions=_flag(socket, "extensions"))
    return VllmOrOpenAi()


def _flag(socket: WebSocket, name: str) -> bool:
    return socket.query_params.get(name, "").lower() in ("1", "true")
