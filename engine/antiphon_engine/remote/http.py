"""An OpenAI-compatible API, with a deadline on every wait."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx
import orjson

from antiphon_engine.contract.errors import BackendError, StartupError

_MAX_DOCUMENT_BYTES = 4 << 20
_MAX_QUOTED_CHARS = 300
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True, slots=True)
class HttpTimeouts:
    connect_s: float = 5.0
    first_output_s: float = 30.0
    between_outputs_s: float = 15.0


DEFAULT_TIMEOUTS = HttpTimeouts()


class HttpRefusal(BackendError):
    """The API answered with an error. `detail` is its own account, which may quote the request."""

    def __init__(self, flag: str, status: int, body: Any) -> None:
        self.status = status
        self.detail = _error_text(body)
        # An answer to a bad key tends to quote the key, and callers read this message.
        cause = f"Check --{flag}-api-key." if self.is_about_key else self.detail
        message = f"The server at --{flag}-url answered {status}. {cause[:_MAX_QUOTED_CHARS]}"
        super().__init__(f"{flag}_error", message.strip())

    @property
    def is_about_key(self) -> bool:
        return self.status in (401, 403)


def _error_text(body: Any) -> str:
    if isinstance(body, dict):
        inner = body.get("error") or body.get("message") or body.get("detail")
        return _error_text(inner) if inner else ""
    return " ".join(str(body).split())


class Answer:
    """A streamed response. Only `note_output` extends its deadline, so keep-alives do not."""

    def __init__(self, api: "Api", response: httpx.Response, due: float) -> None:
        self._api = api
        self._chunks = response.aiter_bytes()
        self._due = due
        self.content_type: str = response.headers.get("content-type", "").lower()

    def note_output(self) -> None:
        """Call once an output has been handed on, so that a slow reader is not held against it."""
        self._due = asyncio.get_running_loop().time() + self._api.timeouts.between_outputs_s

    async def read(self) -> bytes | None:
        with self._api.translating_errors():
            async with asyncio.timeout_at(self._due):
                return await anext(self._chunks, None)

    async def read_rest(self, max_bytes: int = _MAX_DOCUMENT_BYTES) -> bytes:
        body = bytearray()
        while (chunk := await self.read()) is not None:
            body += chunk
            if len(body) > max_bytes:
                raise self._api.fault(f"sent more than {max_bytes} bytes")
        return bytes(body)

    async def read_json(self) -> Any:
        """The body's text, if it is not JSON."""
        body = await self.read_rest()
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            return body.decode(errors="replace")


class Api:
    """`flag` is "llm" or "tts". Messages name the flag, because the URL may hold a secret."""

    def __init__(self, flag: str, url: str, api_key: str | None, timeouts: HttpTimeouts) -> None:
        self.flag = flag
        self.timeouts = timeouts
        self._url = url
        self._api_key = api_key
        self._client: httpx.AsyncClient | None = None
        self._discarding: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        try:
            parts = urlsplit(self._url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            self._base = httpx.URL(parts._replace(path=parts.path.rstrip("/") or "/v1").geturl())
        except (ValueError, httpx.InvalidURL):
            raise StartupError(
                f"--{self.flag}-url is not an HTTP address. Give one like http://localhost:8001/v1."
            ) from None
        key = (self._api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise StartupError(f"--{self.flag}-api-key has a character that no key has. Retype it.")
        # Building a client reads the certificate store. Sessions bound its connections.
        try:
            self._client = await asyncio.to_thread(
                httpx.AsyncClient,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(None, connect=self.timeouts.connect_s),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                # A proxy would take a loopback address for its own.
                trust_env=parts.hostname not in _LOOPBACK,
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise StartupError(
                f"--{self.flag}-url cannot use the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY. "
                "Give an HTTP proxy there, or unset the variable."
            ) from None

    async def aclose(self) -> None:
        await asyncio.gather(*self._discarding, return_exceptions=True)
        if self._client:
            await self._client.aclose()

    async def models(self) -> list[Mapping[str, Any]]:
        """The models that it lists, if it lists any. Raises `StartupError`."""
        try:
            async with self.request("GET", "models") as answer:
                listing = await answer.read_json()
        except HttpRefusal as refusal:
            if refusal.status in (404, 405, 501):
                return []
            remedy = "" if refusal.is_about_key else " Check that it is ready."
            raise StartupError(refusal.message + remedy) from refusal
        except BackendError as error:
            raise StartupError(f"{error.message} Start it first, or correct the URL.") from error
        entries = listing.get("data") if isinstance(listing, dict) else None
        if not isinstance(entries, list):
            return []
        return [e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]

    @asynccontextmanager
    async def request(
        self, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> AsyncIterator[Answer]:
        """Leaving the context closes the connection, which tells the server to stop."""
        assert self._client, "open() comes first"
        due = asyncio.get_running_loop().time() + self.timeouts.first_output_s
        request = self._client.build_request(
            method,
            self._base.copy_with(path=f"{self._base.path}/{path}"),
            content=orjson.dumps(body) if body else None,
            headers={"Content-Type": "application/json"} if body else None,
        )
        with self.translating_errors():
            async with asyncio.timeout_at(due):
                response = await self._send(self._client, request)
        try:
            answer = Answer(self, response, due)
            if not response.is_success:
                raise HttpRefusal(self.flag, response.status_code, await answer.read_json())
            yield answer
        finally:
            await asyncio.shield(response.aclose())

    async def _send(self, client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """httpx leaks a socket that is cancelled as it connects, so that step always finishes."""
        connected = asyncio.Event()

        async def trace(step: str, _: object) -> None:
            if step.endswith("send_request_headers.started"):
                connected.set()

        async def discard() -> None:
            await connected.wait()
            sending.cancel()
            [response] = await asyncio.gather(sending, return_exceptions=True)
            if isinstance(response, httpx.Response):
                await response.aclose()

        request.extensions["trace"] = trace
        sending = asyncio.create_task(client.send(request, stream=True))
        sending.add_done_callback(lambda _: connected.set())
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            discarding = asyncio.create_task(discard())
            self._discarding.add(discarding)
            discarding.add_done_callback(self._discarding.discard)
            raise

    def fault(self, what: str, kind: str = "error") -> BackendError:
        return BackendError(f"{self.flag}_{kind}", f"The server at --{self.flag}-url {what}.")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error) or "no answer"
            raise self.fault(f"cannot be reached ({cause})", "unavailable") from error
        except TimeoutError as error:
            raise self.fault("gave no output within its deadline", "timeout") from error
        except httpx.HTTPError as error:
            raise self.fault(f"broke off its answer ({type(error).__name__})") from error
