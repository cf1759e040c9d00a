"""The HTTP client that the `mcp` SDK is given: it follows no redirect, and bounds each answer."""

from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

import httpx2
from yarl import URL

from antiphon_engine.http_client import proxy_for
from antiphon_server.session.limits import MAX_MCP_MESSAGE_BYTES, MIB
from antiphon_server.session.tools.mcp_tool import McpTool

# Making one takes tens of milliseconds, so all connections share it.
_TLS = httpx2.create_ssl_context()


@dataclass(slots=True)
class Exchange:
    """What HTTP said of one listing or call. The SDK's errors leave this out."""

    status: int = 0
    fault: str = ""


exchange_var: ContextVar[Exchange] = ContextVar("mcp_exchange")
"""The SDK sends each request in the context of the task that asked for it."""


def http_client(server: McpTool) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        # A compressed answer could be far larger than the bytes that were counted.
        headers={**server.request_headers(), "Accept-Encoding": "identity"},
        verify=_TLS,
        proxy=str(proxy) if (proxy := proxy_for(URL(server.server_url or ""))) else None,
        trust_env=False,
        timeout=None,  # Each listing and call has one deadline for all of its requests.
        max_redirects=0,  # The SDK follows redirects within an origin up to this count.
        event_hooks={"response": [_inspect]},
    )


async def _inspect(response: httpx2.Response) -> None:
    exchange = exchange_var.get(Exchange()) if response.request.method == "POST" else Exchange()
    exchange.status = response.status_code
    if response.is_redirect:
        exchange.fault = "answered with a redirect, which is not followed"
    elif response.headers.get("content-encoding", "identity") != "identity":
        exchange.fault = "compressed its answer, though it was asked not to"
    else:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _BoundedStream(response.stream, exchange)
        return
    raise httpx2.RemoteProtocolError(exchange.fault)


class _BoundedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, exchange: Exchange) -> None:
        self._stream = stream
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size_bytes = 0
        async for chunk in self._stream:
            size_bytes += len(chunk)
            if size_bytes > MAX_MCP_MESSAGE_BYTES:
                self._exchange.fault = f"sent more than {MAX_MCP_MESSAGE_BYTES // MIB} MiB"
                raise httpx2.ReadError(self._exchange.fault)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
