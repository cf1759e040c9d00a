"""The ASGI application. Whoever hosts it starts, drains and closes its `Service`."""

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection

from antiphon_server.http.access import Access
from antiphon_server.http.azure import AzurePaths
from antiphon_server.http.caller_trace import CallerTrace
from antiphon_server.http.routes import (
    calls,
    live,
    page,
    realtime,
    secrets,
    speech,
    status,
    transcriptions,
)
from antiphon_server.http.routes.common import error_response
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.speech.allowance import Allowance
from antiphon_server.transports.uploads.queue import UploadQueue


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Antiphon", openapi_url=None)
    app.state.service = service
    app.state.uploads = UploadQueue(service)
    app.state.speech_allowance = Allowance(service)
    app.state.access = Access(service)
    app.state.serves_webrtc = True
    for routes in (calls, live, page, realtime, secrets, speech, status, transcriptions):
        app.include_router(routes.router)

    @app.exception_handler(Refused)
    async def refuse(_: HTTPConnection, refusal: Refused) -> Response:
        """Also answers the handshake of a socket that has not been accepted."""
        return error_response(refusal)

    app.add_middleware(AzurePaths)
    if service.tracing:
        app.add_middleware(CallerTrace)
    if service.config.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.config.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Location"],  # It names a WebRTC call.
        )
    return app
