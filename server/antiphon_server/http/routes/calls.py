"""`POST /v1/realtime/calls`, hanging up, and the sideband socket."""

import asyncio
import importlib
from collections.abc import AsyncGenerator, Mapping

from fastapi import APIRouter, Request, Response, WebSocket
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import HTTPConnection

from antiphon_server.http.access import Access, Caller
from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep, read_body
from antiphon_server.http.routes.sockets import SocketLink, serve_socket
from antiphon_server.http.session_choice import chosen_settings
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded
from antiphon_server.session.settings import AudioFormat, SessionSettings
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.link import CloseFrame
from antiphon_server.transports.common.parsing import Json, missing, parse_object
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.realtime.session_object import merge_settings
from antiphon_server.transports.webrtc.channel import EventChannel, without_formats

router = APIRouter()

_CALLS = "/v1/realtime/calls"
_MAX_OFFER_CHARS = 64_000


@router.post(_CALLS)
async def create_call(request: Request, service: ServiceDep, access: AccessDep) -> Response:
    caller = await access.check_socket(request)
    if (ports := request.app.state.webrtc_ports) is None:
        message = "WebRTC is not served behind Ray. Connect a WebSocket to /v1/realtime."
        raise Refused("unsupported_transport", message)
    offer, session = await _read_offer(request, service.config.timeouts.http_s)
    query = request.query_params
    settings, key_name = _for_call(service, caller, query, session), caller.key_name
    # aiortc takes a few tenths of a second to load, which a server with no calls need not spend.
    await asyncio.to_thread(importlib.import_module, "antiphon_server.transports.webrtc.call")
    from antiphon_server.transports.webrtc.call import Call

    reached_at = request.scope["server"][0]
    extensions = query.get("extensions", "").lower() in ("1", "true")
    call = Call(
        service,
        _calls(request),
        settings,
        key_name,
        offer,
        reached_at,
        ports=ports,
        extensions=extensions,
    )
    location = f"{request.scope.get('root_path', '')}{_CALLS}/{call.id}"
    return Response(await call.answer, 201, {"Location": location}, "application/sdp")


@router.post(f"{_CALLS}/{{call_id}}/hangup")
async def hang_up(call_id: str, request: Request, key: KeyDep) -> Response:
    if telephone_call := request.app.state.switchboard.find(call_id, key.name):
        telephone_call.hang_up()  # It may still be ringing, and have no session.
    else:
        _calls(request).find(call_id, key.name).end(SessionEnded("closed", "The call was hung up."))
    return Response()


@router.post("/v1/realtime")
async def refuse_beta_offer() -> None:
    message = f"This is the beta API's path for WebRTC. Post the offer to {_CALLS}."
    raise Refused("unsupported_transport", message)


async def serve_sideband(socket: WebSocket, service: Service, access: Access) -> None:
    """It takes a key. A client secret would let one browser listen to another's call."""
    call_id, key = socket.query_params["call_id"], access.check_request(socket)
    try:
        _calls(socket).find(call_id, key.name)
    except HttpRefused as refusal:
        raise service.admission.counted(refusal) from None

    async def join(link: SocketLink) -> CloseFrame:
        runner = _calls(socket).find(call_id, key.name)
        async with access.while_valid(key):
            closing = await EventChannel(service, runner).connect(link)
        assert isinstance(closing, CloseFrame)  # A call cannot resume.
        return closing

    await serve_socket(socket, join)


def _for_call(
    service: Service, caller: Caller, query: Mapping[str, str], session: Json
) -> SessionSettings:
    """The offer settles a call's codec, so the formats that anyone has named do not count."""
    without_formats(session)
    settings = chosen_settings(service, caller, query, session)
    linear = {"format": AudioFormat().model_dump()}
    return merge_settings(settings, {"audio": {"input": linear, "output": linear}})


def _calls(connection: HTTPConnection) -> CallDirectory:
    calls: CallDirectory = connection.app.state.calls
    return calls


async def _read_offer(request: Request, deadline_s: float) -> tuple[str, Json]:
    """The offer, and the session that came with it."""
    body = bytes(await read_body(request, deadline_s))
    fields = {"sdp": body.decode(errors="replace")}
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        fields = await _read_form(request.headers, body)
    if not (offer := fields.get("sdp")):
        raise missing("sdp")
    if len(offer) > _MAX_OFFER_CHARS:
        message = f"An offer holds at most {_MAX_OFFER_CHARS} characters."
        raise Refused("invalid_offer", message, "sdp")
    try:
        return offer, await parse_object(fields.get("session") or "{}")
    except Refused as refusal:
        raise Refused(refusal.code, f"Invalid 'session'. {refusal.message}", "session") from None


async def _read_form(headers: Headers, body: bytes) -> dict[str, str]:
    async def chunks() -> AsyncGenerator[bytes]:
        yield body

    try:
        form = await MultiPartParser(headers, chunks(), max_files=8, max_fields=8).parse()
    except (MultiPartException, ValueError) as error:
        raise Refused("invalid_form", f"The form cannot be read: {error}") from None
    try:
        return {
            name: part if isinstance(part, str) else (await part.read()).decode(errors="replace")
            for name, part in form.items()
        }
    finally:
        await form.close()
