"""`WS /v1/live/sessions`."""

from fastapi import APIRouter, WebSocket

from antiphon_server.http.routes.common import AccessDep, ServiceDep
from antiphon_server.http.routes.sockets import SocketLink, peek, serve_socket
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.link import CloseFrame
from antiphon_server.transports.live.transport import LiveTransport
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

router = APIRouter()

_ONLY_THE_SOCKET = (
    "Live is served only as one WebSocket at /v1/live/sessions. Its WebRTC and SIP calls, "
    "sideband, forks and recordings are not supported."
)


@router.websocket("/v1/live/sessions")
async def live(socket: WebSocket, service: ServiceDep, access: AccessDep) -> None:
    key_name, grant = await access.check_socket(socket)

    async def converse(link: SocketLink) -> CloseFrame:
        start = await peek(link)
        await link.receive()
        defaults = initial_settings(service)
        if grant:
            defaults = merge_settings(defaults, grant.session)
        return await LiveTransport(service, link, start, defaults, key_name).released

    await serve_socket(socket, converse)


@router.websocket("/v1/live/sessions/{session_id}/{action}")
@router.post("/v1/live/sessions")
@router.api_route("/v1/live/sessions/{session_id}/{action}", methods=["GET", "POST"])
async def refuse_request() -> None:
    raise Refused("unsupported_endpoint", _ONLY_THE_SOCKET)
