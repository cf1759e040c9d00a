"""`WS /v1/live/sessions`."""

from fastapi import APIRouter, WebSocket

from antiphon_server.http.routes.common import AccessDep, ServiceDep
from antiphon_server.http.routes.sockets import SocketLink, peek, serve_socket
from antiphon_server.transports.common.link import CloseFrame
from antiphon_server.transports.live.transport import LiveTransport
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

router = APIRouter()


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
