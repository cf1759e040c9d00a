"""How an HTTP request is refused."""

from antiphon_server.session.errors import Refused


class HttpRefused(Refused):
    """A refusal with a status of its own. The others get 400, or 503 if `Unavailable`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(code, message)
        self.status = status
