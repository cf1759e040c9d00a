"""What every HTTP request to another server shares: its address, its proxy, a GET and a POST."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_MAX_PAGE_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Page:
    """The answer to a request."""

    status: int
    body: bytes


def http_url(text: str) -> URL:
    """Parse an address. Raises `ValueError` unless the text is an HTTP address."""
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.port == 0:
        raise ValueError("this is not an HTTP address")
    return url


def proxy_for(url: URL) -> URL | None:
    """The environment's proxy. aiohttp's own `trust_env` starts threads for each request."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    # A proxy would take a loopback address for its own.
    if not proxy or url.host in _LOOPBACK or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return http_url(proxy if "://" in proxy else f"http://{proxy}")


def authorization(url: URL, api_key: str | None) -> dict[str, str]:
    """The header for a key. A user name in the URL takes its place."""
    return {"Authorization": f"Bearer {api_key}"} if api_key and not url.user else {}


async def get(
    address: str, timeout_s: float, api_key: str | None = None, *, use_proxy: bool = False
) -> Page:
    """Fetch a short page. Raises `OSError`, with a message that does not quote the address."""
    return await _request("GET", address, timeout_s, api_key=api_key, use_proxy=use_proxy)


async def post(address: str, body: bytes, headers: dict[str, str], timeout_s: float) -> Page:
    """Like `get`, through the environment's proxy."""
    return await _request("POST", address, timeout_s, data=body, headers=headers, use_proxy=True)


async def _request(
    method: str,
    address: str,
    timeout_s: float,
    *,
    use_proxy: bool,
    api_key: str | None = None,
    data: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> Page:
    timeout = aiohttp.ClientTimeout(total=timeout_s)
    async with _opened(method, address, timeout, use_proxy, api_key, data, headers) as response:
        return await read_page(response)


def stream(
    method: str, address: str, stall_s: float, api_key: str | None
) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
    """For an answer of any length, through the environment's proxy. It raises as `get` does."""
    timeout = aiohttp.ClientTimeout(connect=stall_s, sock_read=stall_s)
    return _opened(method, address, timeout, True, api_key)


async def read_page(response: aiohttp.ClientResponse) -> Page:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_PAGE_BYTES:
            raise OSError("the answer is too long")
    return Page(response.status, bytes(body))


@asynccontextmanager
async def _opened(
    method: str,
    address: str,
    deadlines: aiohttp.ClientTimeout,
    use_proxy: bool,
    api_key: str | None,
    data: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        url = http_url(address)
        async with aiohttp.request(
            method,
            url,
            data=data,
            headers=authorization(url, api_key) | (headers or {}),
            proxy=proxy_for(url) if use_proxy else None,
            timeout=deadlines,
            allow_redirects=False,
        ) as response:
            yield response
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except TimeoutError:
        raise TimeoutError("no answer") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise OSError(type(error).__name__) from error
