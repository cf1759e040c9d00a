"""The ASGI application. Whoever hosts it starts, drains and closes its `Service`."""

from collections.abc import Awaitable, Callable, Sequence

from fastapi import Depends, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client.registry import Collector
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection

from antiphon_server.http.access import Access
from antiphon_server.http.azure import AzurePaths
from antiphon_server.http.routes import (
    calls,
    live,
    page,
    phone,
    realtime,
    records,
    scenarios,
    secrets,
    speech,
    status,
    transcriptions,
    unsupported,
)
from antiphon_server.http.routes.common import error_response
from antiphon_server.runtime.admission.speech_allowance import SpeechAllowance
from antiphon_server.runtime.admission.upload_queue import UploadQueue
from antiphon_server.runtime.observers.tracing import caller_trace_var
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.phone.switchboard import Switchboard
from antiphon_server.transports.webrtc.port_pool import PortPool


def create_app(
    service: Service,
    scrape: Callable[[], Awaitable[Collector]],
    webrtc_ports: PortPool | None,
    inner: Sequence[Middleware],
) -> FastAPI:
    """The application, with its routes.

    `scrape` gives the metrics of the whole server, which may have other processes.

    `inner` comes just before the routes, where it can pass a request to one of those processes.
    """
    dependencies = [Depends(_continue_trace)] if service.tracing else []
    dependencies += [Depends(records.note_opt_out)] if service.recording else []
    app = FastAPI(title="Antiphon", openapi_url=None, dependencies=dependencies, middleware=inner)
    app.state.service = service
    app.state.scrape = scrape
    app.state.uploads = UploadQueue(service.admission)
    app.state.speech_allowance = SpeechAllowance(service.admission)
    app.state.calls = CallDirectory(service)
    app.state.switchboard = Switchboard(service, app.state.calls)
    app.state.access = Access(service)
    app.state.webrtc_ports = webrtc_ports
    for routes in (calls, live, page, phone, realtime, secrets, speech, status, transcriptions):
        app.include_router(routes.router)
    app.include_router(records.router)
    app.include_router(scenarios.router)
    app.include_router(unsupported.router)

    @app.exception_handler(Refused)
    async def refuse(_: HTTPConnection, refusal: Refused) -> Response:
        """Answer a `Refused` as OpenAI's error.

        Also answers the handshake of a socket that has not been accepted.
        """
        return error_response(refusal)

    app.add_middleware(AzurePaths)
    if service.config.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.config.allow_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Location"],  # It names a WebRTC call.
        )
    return app


async def _continue_trace(request: HTTPConnection) -> None:
    """Note the trace that a request belongs to.

    A browser cannot set a socket's headers, so the query may hold the caller's trace instead.
    """
    source = request.headers if "traceparent" in request.headers else request.query_params
    caller_trace_var.set(
        {key: source[key] for key in ("traceparent", "tracestate") if key in source}
    )
