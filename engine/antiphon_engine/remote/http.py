"""An OpenAI-compatible API, with pooled connections and a deadline on every wait."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import orjson

from antiphon_engine.contract.errors import BackendError, StartupError, for_log
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.contract.tracing import trace_headers
from antiphon_engine.http_client import authorization, http_url, proxy_for

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0
FIRST_OUTPUT_TIMEOUT_S = 30.0
NEXT_OUTPUT_TIMEOUT_S = 15.0
_MAX_DOCUMENT_BYTES = 4 << 20
# Longer than the pause between a caller's turns, so that a reply seldom waits for a handshake.
_KEEP_ALIVE_S = 60
_END_OF_BODY_S = 0.1
# A gateway answers 404 for a moment while the server behind it is replaced.
_PASSING_STATUSES = (404, 408, 429, 500, 502, 503, 504, 529)
_RETRY_WAIT_S = (0.05, 0.25)
_MAX_RETRY_WAIT_S = 2.0
_WHERE_THE_REASON_IS = "The log has its reason at --log-level debug."

_T = TypeVar("_T")


class HttpRefusal(BackendError):
    """The API answered with an error.

    `account` is its own words, which may quote a key or the conversation. `reason` is the same
    without keys and exact quotations. Only `detail` is fit for the log at its default level.
    """

    def __init__(self, flag: str, status: int, body: Any, retry_after_s: float | None = None):
        self.status = status
        self.account = _error_text(body)
        self.reason = ""
        self.retry_after_s = retry_after_s
        remedy = f"Check --{flag}-api-key." if self.is_about_key else _WHERE_THE_REASON_IS
        super().__init__(f"{flag}_error", f"The server at --{flag}-url answered {status}. {remedy}")

    @property
    def is_about_key(self) -> bool:
        return self.status in (401, 403)


class AnswerLost(BackendError):
    """The connection failed, or the answer stopped short."""


def _error_text(body: Any) -> str:
    if isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        return _error_text(inner)
    return str(body)


class Answer:
    """A streamed response. Only `note_output` extends its deadline, so keep-alives do not."""

    def __init__(self, api: "Api", response: aiohttp.ClientResponse, due_s: float) -> None:
        self._api = api
        self._body = response.content
        self._due_s = due_s
        self.content_type = response.headers.get("content-type", "").lower()

    def note_output(self) -> None:
        """Extend the deadline.

        Call once an output has been handed on, so that a slow reader is not held against it.
        """
        self._due_s = asyncio.get_running_loop().time() + NEXT_OUTPUT_TIMEOUT_S

    async def read(self) -> bytes:
        """The next bytes of the body. Empty at the end."""
        with self._api.translating_errors():
            async with asyncio.timeout_at(self._due_s):
                return await self._body.readany()

    async def read_rest(self, max_bytes: int = _MAX_DOCUMENT_BYTES) -> bytes:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > max_bytes:
                raise self._api.fault(f"sent more than {max_bytes} bytes")
        return bytes(body)

    async def read_json(self) -> Any:
        """The whole body as JSON, or as text if it is not JSON."""
        body = await self.read_rest()
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            return body.decode(errors="replace")

    async def skip_rest(self) -> None:
        """Read and drop the rest of the body.

        A connection can be used again only once its answer has been read to the end.
        """
        self._due_s = asyncio.get_running_loop().time() + _END_OF_BODY_S
        with suppress(BackendError):
            await self.read_rest()


class Api:
    """The client of one OpenAI-compatible server.

    `flag` is "llm" or "tts". Messages name the flag, because the URL may hold a secret.
    """

    def __init__(self, flag: str, url: str, api_key: str | None) -> None:
        self.flag = flag
        self._url = url
        self._api_key = (api_key or "").strip()
        self._client: aiohttp.ClientSession | None = None

    async def open(self) -> None:
        try:
            self._base = base = http_url(self._url)
        except ValueError:
            raise StartupError(
                f"--{self.flag}-url is not an HTTP address. Give one like http://localhost:8001/v1."
            ) from None
        key = self._api_key
        if not (key.isascii() and key.isprintable()):
            raise StartupError(f"--{self.flag}-api-key has a character that no key has. Retype it.")
        try:
            proxy = proxy_for(base)
        except ValueError:
            raise StartupError(
                f"--{self.flag}-url cannot use the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY. "
                "Give an HTTP proxy there, or unset the variable."
            ) from None
        self._client = aiohttp.ClientSession(
            # Sessions bound the connections.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers=authorization(base, key),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
            proxy=proxy,
        )

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    async def models(self) -> list[Mapping[str, Any]]:
        """The models that it lists, if it lists any. Raises `StartupError`."""
        try:
            async with self._request("models", None, self._first_output_due_s()) as answer:
                listing = await answer.read_json()
        except HttpRefusal as refusal:
            if refusal.status in (404, 405, 501):
                return []
            if refusal.is_about_key:
                raise StartupError(refusal.message) from None
            fault = self.fault(f"answered {refusal.status} ({refusal.reason})")
            raise StartupError(f"{fault.message} Check that it is ready.") from None
        except BackendError as error:
            cause = error.message.removesuffix(".") + (error.detail and f" ({error.detail})")
            raise StartupError(f"{cause}. Start it first, or correct the URL.") from None
        entries = listing.get("data") if isinstance(listing, dict) else None
        if not isinstance(entries, list):
            return []
        return [e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]

    async def stream(
        self,
        path: str,
        body: Mapping[str, Any],
        read: Callable[[Answer], AsyncGenerator[_T]],
        priority: Priority = LIVE,
    ) -> AsyncGenerator[_T]:
        """Post `body`, and give what `read` makes of the answer.

        A passing fault before the first output gets one more try, within the same deadline.
        Closing the stream early closes its connection, which tells the server to stop.
        """
        due_s = self._first_output_due_s()
        may_retry = True
        while True:
            try:
                async with (
                    self._request(path, body, due_s, priority) as answer,
                    aclosing(read(answer)) as outputs,
                ):
                    async for output in outputs:
                        may_retry = False
                        yield output
                return
            except BackendError as error:
                wait_s = _retry_wait_s(error) if may_retry else None
                if wait_s is None or asyncio.get_running_loop().time() + wait_s >= due_s:
                    raise
                logger.warning("Trying again: %s %s", error.message, error.detail)
            may_retry = False
            await asyncio.sleep(wait_s)

    def _first_output_due_s(self) -> float:
        return asyncio.get_running_loop().time() + FIRST_OUTPUT_TIMEOUT_S

    @asynccontextmanager
    async def _request(
        self, path: str, body: Mapping[str, Any] | None, due_s: float, priority: Priority = LIVE
    ) -> AsyncIterator[Answer]:
        with self.translating_errors():
            async with asyncio.timeout_at(due_s):
                try:
                    response = await self._send(path, body, priority)
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                    # No fault: a server may close a kept connection, and llama.cpp always does.
                    response = await self._send(path, body, priority)
        try:
            answer = Answer(self, response, due_s)
            if response.status >= 300:
                account = await answer.read_json()
                raise HttpRefusal(self.flag, response.status, account, _retry_after_s(response))
            yield answer
        except HttpRefusal as refusal:
            refusal.reason = self.for_log(refusal.account, *_words_in(body or {}))
            # A quotation that is cut short or reworded cannot be found, so none of it is safe.
            logger.debug("--%s-url answered %d: %s", self.flag, refusal.status, refusal.reason)
            raise
        finally:
            response.release()  # Closes the connection, unless the whole answer has come.

    async def _send(
        self, path: str, body: Mapping[str, Any] | None, priority: Priority
    ) -> aiohttp.ClientResponse:
        assert self._client, "open() comes first"
        # vLLM reads this header or a field of the body, but other servers refuse an unknown field.
        rank = {"X-Vllm-Priority": "1"} if priority.is_background else {}
        root = self._base.path.rstrip("/") or "/v1"
        return await self._client.request(
            "POST" if body else "GET",
            self._base.with_path(f"{root}/{path}", keep_query=True),
            data=orjson.dumps(body) if body else None,
            headers={"Content-Type": "application/json", **trace_headers(), **rank},
            allow_redirects=False,
        )

    def for_log(self, text: str, *private: str) -> str:
        base = self._base
        return for_log(text, self._api_key, base.password, *base.query.values(), *private)

    def fault(self, what: str, kind: str = "error", detail: str = "") -> BackendError:
        message = f"The server at --{self.flag}-url {what}."
        return BackendError(f"{self.flag}_{kind}", message, self.for_log(detail))

    def lost(self, what: str, kind: str = "error", detail: str = "") -> AnswerLost:
        fault = self.fault(what, kind, detail)
        return AnswerLost(fault.code, fault.message, fault.detail)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ConnectionTimeoutError:
            raise self.fault("cannot be reached", "unavailable", "no answer") from None
        except aiohttp.ClientConnectorError as error:
            raise self.lost("cannot be reached", "unavailable", str(error.os_error)) from None
        except TimeoutError:
            raise self.fault("gave no output within its deadline", "timeout") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise self.lost("broke off its answer", detail=type(error).__name__) from None


def _words_in(body: Mapping[str, Any]) -> list[str]:
    """What was said in the conversation. A server may quote the request that it refuses."""
    return [body.get("input", ""), *(message["content"] for message in body.get("messages", ()))]


def _retry_after_s(response: aiohttp.ClientResponse) -> float | None:
    for header, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(response.headers[header]) * unit_s
    return None


def _retry_wait_s(error: BackendError) -> float | None:
    """How long to wait before the next try.

    None if another try is no use, or would keep the caller waiting too long.
    """
    if isinstance(error, HttpRefusal) and error.status in _PASSING_STATUSES:
        if (asked_s := error.retry_after_s) is not None:
            return asked_s if asked_s <= _MAX_RETRY_WAIT_S else None
    elif not isinstance(error, AnswerLost):
        return None
    return random.uniform(*_RETRY_WAIT_S)
