"""Lets a session continue its caller's trace."""

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from antiphon_server.runtime.tracing import caller_trace_var

_FIELDS = ("traceparent", "tracestate")


class CallerTrace:
    """A browser cannot set a socket's headers, so the query may hold them instead."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            request = HTTPConnection(scope)
            source = request.headers if _FIELDS[0] in request.headers else request.query_params
            caller_trace_var.set({name: source[name] for name in _FIELDS if name in source})
        await self._app(scope, receive, send)
