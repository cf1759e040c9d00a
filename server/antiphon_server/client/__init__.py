"""An async client for an Antiphon server. docs/python.md has examples."""

from antiphon_server.client._session import Session, connect
from antiphon_server.client_socket.endpoint import Event
from antiphon_server.client_socket.errors import ClientError

__all__ = ["ClientError", "Event", "Session", "connect"]
