"""`WS /v1/live/sessions`."""

from fastapi import APIRouter, WebSocket

from antiphon_server.http.access import Admission
from antiphon_server.http.routes.common import AccessDep, ServiceDep, error_response
from antiphon_server.http.routes.sockets import SocketLink, peek, serve_socket
from antiphon_server.session.errors import Refused
from antiphon_server.transports.link import CloseFrame
from antiphon_server.transports.live.transport import LiveTransport
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

router = APIRouter()

_ONLY_THE_SOCKET = (
    "Live is served only as one WebSocket at /v1/live/sessions. Its WebRTC and SIP calls, "
    "sideband, forks and recordings are not supported."
)


@router.websocket("/v1/live/sessions")
async def live(socket: WebSocket, service: ServiceDep, access: AccessDep) -> None:
    async def converse(link: SocketLink, admission: Admission) -> CloseFrame:
        start = await peek(link)
        await link.receive()
        defaults = initial_settings(service)
        if admission.grant:
            defaults = merge_settings(defaults, admission.grant.session)
        return await LiveTransport(service, link, start, defaults, admission.key_name).released

    await serve_socket(socket, service, access, converse)


@router.websocket("/v1/live/sessions/{session_id}/{action}")
async def refuse_second_socket(socket: WebSocket) -> None:
    refusal = Refused("unsupported_endpoint", _ONLY_THE_SOCKET)
    await socket.send_denial_response(error_response(refusal))


@router.post("/v1/live/sessions")
@router.api_route("/v1/live/sessions/{session_id}/{action}", methods=["GET", "POST"])
async def refuse_request() -> None:
    raise Refused("unsupported_endpoint", _ONLY_THE_SOCKET)
