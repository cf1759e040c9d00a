"""Opens one socket to a server, and says plainly why when that fails."""

import os
from collections.abc import AsyncGenerator
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, urlencode, urlsplit

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from antiphon_server.client_socket.errors import ClientError, error_in
from antiphon_server.session.limits import MAX_MESSAGE_BYTES

Event: TypeAlias = dict[str, Any]
"""An OpenAI Realtime event, or one of Antiphon's extensions, as JSON."""

GREETING_DEADLINE_S = 20
_STALL_S = 60
_SCHEMES = {"http": "ws", "ws": "ws", "https": "wss", "wss": "wss"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Endpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            if parts.scheme not in _SCHEMES or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            message = f"{url!r} is not a URL such as http://127.0.0.1:8000."
            raise ClientError("invalid_url", message) from None
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ClientError("invalid_api_key", "An API key holds only printable ASCII.")
        root = parts.path.rstrip("/").removesuffix("/realtime").removesuffix("/v1")
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{root}"
        """For messages: it holds no password and no query."""
        self._root = f"{_SCHEMES[parts.scheme]}://{parts.netloc}{root}/v1"
        self._query = dict(parse_qsl(parts.query))
        self._key = key
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._is_loopback = parts.hostname in _LOOPBACK

    async def open(self, **query: str) -> ClientConnection:
        try:
            return await connect(
                f"{self._root}/realtime?{urlencode(self._query | query)}",
                additional_headers=self._headers,
                compression=None,
                proxy=None if self._is_loopback else True,
                max_size=MAX_MESSAGE_BYTES,
                open_timeout=GREETING_DEADLINE_S,
                close_timeout=2,
            )
        except InvalidStatus as error:
            raise self._refusal(error.response.status_code, bytes(error.response.body)) from None
        except (OSError, EOFError, ValueError, ImportError, WebSocketException) as error:
            message = f"Cannot connect to {self.name}: {_cause(error)}. Is the server running?"
            raise ClientError("connection_failed", message) from error

    async def first_model(self) -> dict[str, Any]:
        from antiphon_engine import http_client  # aiohttp is slow to import

        url = f"http{self._root.removeprefix('ws')}/models"
        try:
            page = await http_client.get(url, GREETING_DEADLINE_S, self._key, use_proxy=True)
            if page.status == 200:
                return dict(orjson.loads(page.body)["data"][0])
        except (OSError, ValueError, LookupError, TypeError) as error:
            message = (
                f"{self.name} did not list its models: {_cause(error)}. Is the server running?"
            )
            raise ClientError("connection_failed", message) from error
        raise self._refusal(page.status, page.body)

    async def request(self, method: str, path: str, **query: str) -> AsyncGenerator[bytes]:
        """The answer of a route under /v1, as it comes. Raises `ClientError`."""
        from antiphon_engine import http_client

        url = f"http{self._root.removeprefix('ws')}/{path}?{urlencode(query)}"
        try:
            async with http_client.stream(method, url, _STALL_S, self._key) as response:
                if response.status != 200:
                    raise self._refusal(
                        response.status, (await http_client.read_page(response)).body
                    )
                async for chunk in response.content.iter_any():
                    yield chunk
        except OSError as error:
            message = f"Cannot reach {self.name}: {_cause(error)}. Is the server running?"
            raise ClientError("connection_failed", message) from error

    def _refusal(self, status: int, body: bytes) -> ClientError:
        if status == 401:
            fault = "refused the API key" if self._headers else "needs an API key"
            return ClientError("invalid_api_key", f"{self.name} {fault}.")
        try:
            return error_in({"error": orjson.loads(body)["error"]})
        except (ValueError, KeyError, TypeError):
            message = f"{self.name} answered HTTP {status}. Is that an Antiphon server's address?"
            return ClientError("connection_failed", message)


def _cause(error: Exception) -> str:
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error).rstrip(".") or "no answer"


def parse_event(message: str | bytes) -> Event:
    try:
        event = orjson.loads(message)
    except ValueError:
        event = None
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        raise ClientError("protocol_error", "The server sent something that is not an event.")
    return event


async def read_greeting(socket: ClientConnection, kind: str) -> Event:
    event = parse_event(await socket.recv())
    if event["type"] == "error":
        raise error_in(event)
    if event["type"] != kind or "resume_token" not in event:
        raise ClientError("protocol_error", "The server at that address is not Antiphon.")
    return event


def close_error(closed: ConnectionClosed) -> ClientError:
    if closed.rcvd is None:
        return ClientError("connection_lost", "The connection to the server was lost.")
    reason = closed.rcvd.reason or f"close code {closed.rcvd.code}."
    return ClientError("session_closed", f"The server ended the session: {reason}")
