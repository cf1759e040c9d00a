from collections.abc import Mapping
from typing import Any


class ClientError(Exception):
    """A session could not be opened or has been lost, or a file is not audio.

    `code` is the server's error code, or one of the client's own, which docs/python.md lists.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def error_in(holder: Mapping[str, Any]) -> ClientError:
    """The `error` object of an event or of a response's status details."""
    error = holder.get("error")
    if not isinstance(error, dict):
        return ClientError("server_error", str(error or "The server gave no cause."))
    return ClientError(str(error.get("code")), str(error.get("message")))
