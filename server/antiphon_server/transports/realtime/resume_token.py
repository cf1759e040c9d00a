"""The secret that lets a caller take its session back."""

import hmac
import secrets

from antiphon_server.session.errors import Refused
from antiphon_server.transports.realtime.client_events import SessionResume


class ResumeToken:
    def __init__(self) -> None:
        self.value = secrets.token_urlsafe(32)
        self._unconfirmed: tuple[str, int] | None = None

    def check(self, request: SessionResume, *, connected: bool) -> None:
        """Refuse a request with the wrong token.

        A socket may drop before its new token arrives, so that one request may be repeated.
        """
        valid = [self.value]
        if self._unconfirmed and not connected:
            token, seq = self._unconfirmed
            valid += [token] if seq == request.last_received_server_event_seq else []
        offered = request.resume_token.encode()
        if not any(hmac.compare_digest(offered, token.encode()) for token in valid):
            raise Refused("invalid_resume_token", "The resume token is wrong.", "resume_token")

    def rotate(self, request: SessionResume) -> None:
        self._unconfirmed = (request.resume_token, request.last_received_server_event_seq)
        self.value = secrets.token_urlsafe(32)

    def confirm(self) -> None:
        """The client has spoken on its new socket, so it has the new token."""
        self._unconfirmed = None
