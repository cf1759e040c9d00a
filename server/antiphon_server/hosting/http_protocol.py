"""Uvicorn's HTTP protocol, which alone would wait for ever on a client and hold any header."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from antiphon_server.session.limits import MAX_HEADER_BYTES


class BoundedHttpProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with deadlines on the client.

    Whenever the next move is the client's, it has `deadline_s` to complete it.

    A route that reads a body sets that body's deadline itself.
    """

    def __init__(self, deadline_s: float, **options: Any) -> None:
        super().__init__(**options)
        self._deadline_s = deadline_s
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._review_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        # What the parser does not pass on as a body, it keeps.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's headers hold at most {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()
        self._review_deadline()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._review_deadline()

    def handle_websocket_upgrade(self) -> None:
        self._stop_timer()
        super().handle_websocket_upgrade()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()
        self._review_deadline()

    def _review_deadline(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if is_answering and not self.flow.write_paused:
            self._stop_timer()
        elif self._timer is None and self in self.connections:
            self._timer = self.loop.call_later(self._deadline_s, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
