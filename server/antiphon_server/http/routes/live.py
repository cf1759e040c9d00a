"""`WS /v1/live/sessions`."""

from fastapi import APIRouter, WebSocket

from antiphon_server.http.routes.common import AccessDep, ServiceDep
from antiphon_server.http.routes.sockets import SocketLink, peek, serve_socket
from antiphon_server.http.session_choice import chosen_settings
from antiphon_server.transports.common.link import CloseFrame
from antiphon_server.transports.live.transport import LiveTransport

router = APIRouter()


@router.websocket("/v1/live/sessions")
async def live(socket: WebSocket, service: ServiceDep, access: AccessDep) -> None:
    caller = await access.check_socket(socket)

    async def converse(link: SocketLink) -> CloseFrame:
        start = await peek(link)
        await link.receive()
        session = start.get("session")
        model = session.get("model") if isinstance(session, dict) else None
        query = {**socket.query_params, "intent": ""}
        if isinstance(model, str) and model in service.agents.by_name:
            query["model"] = model
        defaults = chosen_settings(service, caller, query, {})
        return await LiveTransport(service, link, start, defaults, caller.key_name).released

    await serve_socket(socket, converse)
