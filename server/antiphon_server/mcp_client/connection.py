"""One session's connection to one MCP server, over Streamable HTTP."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from importlib.metadata import version
from typing import Any, TypeAlias, TypeVar

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from yarl import URL

from antiphon_server.mcp_client.http import Exchange, exchange_var, http_client
from antiphon_server.session.items import ListedTool, ToolError
from antiphon_server.session.limits import MAX_MCP_MESSAGE_BYTES, MAX_MCP_TOOLS, MIB
from antiphon_server.session.tools.mcp_tool import McpTool

log = logging.getLogger(__name__)
# Their lines quote addresses and answers, which may hold credentials.
for _library in ("mcp", "httpx2", "httpcore2"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)

_T = TypeVar("_T")
Spawn: TypeAlias = Callable[[Coroutine[None, None, None]], asyncio.Task[None]]

_CLOSE_S = 1.0
_MAX_PAGES = 32
_UNSURE = "It is not known whether the tool has acted."
_IDENTITY = types.Implementation(name="antiphon", version=version("antiphon"))


class _Link:
    """One MCP session. The SDK must be entered and left in one task, so it has its own."""

    def __init__(self, server: McpTool, spawn: Spawn) -> None:
        self.users = 0
        self._is_retired = False
        self._opened: asyncio.Future[Client | Exception] = asyncio.Future()
        self._closing = asyncio.Event()
        self._task = spawn(self._hold(server))

    @property
    def is_usable(self) -> bool:
        return not (self._is_retired or self._task.done())

    async def client(self) -> Client:
        opened = await asyncio.shield(self._opened)
        if isinstance(opened, Exception):
            raise opened
        return opened

    def retire(self) -> None:
        self._is_retired = True
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if self._is_retired and not self.users and not self._closing.is_set():
            self._closing.set()
            # Saying goodbye to a frozen server would never end.
            timer = asyncio.get_running_loop().call_later(_CLOSE_S, self._task.cancel)
            self._task.add_done_callback(lambda _: timer.cancel())

    async def _hold(self, server: McpTool) -> None:
        try:
            async with http_client(server) as http:
                transport = streamable_http_client(
                    server.server_url or "", http_client=http, keep_open_on_network_error=True
                )
                # Checking results would run the server's own patterns on the event loop.
                async with Client(
                    transport, client_info=_IDENTITY, cache=None, validate_tool_results=False
                ) as client:
                    self._opened.set_result(client)
                    await self._closing.wait()
        except Exception as error:
            if not self._opened.done():
                self._opened.set_result(error)


class McpConnection:
    """Connects when first used, and again after a fault. Failures are returned, not raised."""

    def __init__(
        self, server: McpTool, spawn: Spawn, *, timeout_s: float, max_result_chars: int
    ) -> None:
        self._server = server
        self._spawn = spawn
        self._timeout_s = timeout_s
        self._max_result_chars = max_result_chars
        self._link: _Link | None = None
        self._last_cause = ""

    async def list_tools(self) -> tuple[ListedTool, ...] | ToolError:
        """Those that `allowed_tools` lets through."""
        return await self._attempt(self._list_pages)

    async def call(self, name: str, arguments: dict[str, Any]) -> str | ToolError:
        result = await self._attempt(lambda client: client.call_tool(name, arguments))
        if isinstance(result, ToolError):
            # Otherwise a model says that nothing was booked, or books it again.
            is_unsure = result.type == "http_error" and result.code in (500, 502, 504)
            return replace(result, message=f"{result.message} {_UNSURE}") if is_unsure else result
        text = self._fit(_text_of(result))
        return ToolError("tool_execution_error", text) if result.is_error else text

    def close(self) -> None:
        """The connection ends once its calls have."""
        if self._link:
            self._link.retire()

    async def _attempt(self, work: Callable[[Client], Awaitable[_T]]) -> _T | ToolError:
        exchange = Exchange()
        exchange_var.set(exchange)
        try:
            async with asyncio.timeout(self._timeout_s):
                try:
                    return await self._use_link(work)
                except SessionNotFoundError:
                    # The server has restarted, and ran nothing. No other fault is safe to repeat.
                    return await self._use_link(work)
        except Exception as error:
            failure = _describe(error, exchange, self._timeout_s)
            # The server's own message may quote the caller's words.
            coded = f"The MCP server gave error {failure.code}."
            self._warn(failure.message if failure.type == "http_error" else coded)
            return replace(failure, message=self._fit(failure.message))

    async def _use_link(self, work: Callable[[Client], Awaitable[_T]]) -> _T:
        if not (self._link and self._link.is_usable):
            self._link = _Link(self._server, self._spawn)
        link, client = self._link, None
        link.users += 1
        try:
            client = await link.client()
            result = await work(client)
            self._last_cause = self._last_cause if isinstance(result, ToolError) else ""
            return result
        except BaseException as error:
            if client is None or isinstance(error, SessionNotFoundError):
                link.retire()
            raise
        finally:
            link.users -= 1
            link.close_if_unused()

    async def _list_pages(self, client: Client) -> tuple[ListedTool, ...] | ToolError:
        tools: list[ListedTool] = []
        cursor, size_bytes = None, 0
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            size_bytes += len(page.model_dump_json(exclude_none=True))
            listed = map(_listed, page.tools)
            tools += (tool for tool in listed if self._server.allows(tool.name, tool.is_read_only))
            if len(tools) > MAX_MCP_TOOLS:
                return self._bad_listing(f"over {MAX_MCP_TOOLS} tools, so set allowed_tools")
            if size_bytes > MAX_MCP_MESSAGE_BYTES:
                return self._bad_listing(f"over {MAX_MCP_MESSAGE_BYTES // MIB} MiB of tools")
            if not (cursor := page.next_cursor):
                return tuple(tools)
        return self._bad_listing(f"over {_MAX_PAGES} pages of tools")

    def _bad_listing(self, what: str) -> ToolError:
        message = f"The MCP server lists {what}."
        self._warn(message)
        return ToolError("protocol_error", message, types.INTERNAL_ERROR)

    def _warn(self, cause: str) -> None:
        """Once for a run of the same failure, since every session keeps trying a dead server."""
        if cause != self._last_cause:
            origin = URL(self._server.server_url or "").origin()
            log.warning("A request to %s failed. %s", origin, cause)
        self._last_cause = cause

    def _fit(self, text: str) -> str:
        """A server's text without the credentials that it may have echoed, and within the bound."""
        for secret in self._server.secrets():
            text = text.replace(secret, "[hidden]")
        if (extra_chars := len(text) - self._max_result_chars) > 0:
            return f"{text[:-extra_chars]}\n(Cut short: {extra_chars} more characters followed.)"
        return text


def _listed(tool: types.Tool) -> ListedTool:
    notes = tool.annotations
    annotations = notes.model_dump(by_alias=True, exclude_none=True) if notes else None
    return ListedTool(tool.name, tool.description, tool.input_schema, annotations)


def _text_of(result: types.CallToolResult) -> str:
    texts = []
    for block in result.content:
        match block:
            case (
                types.TextContent(text=text)
                | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
            ):
                texts.append(text)
            case types.ResourceLink():
                texts.append(f"{block.name}: {block.uri}")
            case _:
                texts.append(f"(The {block.type} here is left out, because it is not text.)")
    if not texts and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(texts)


def _describe(error: BaseException, exchange: Exchange, timeout_s: float) -> ToolError:
    """An `http_error` is in our own words. Where no status came, it has a gateway's."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    status = exchange.status
    if exchange.fault:
        code = status if status >= 300 else 502
        return ToolError("http_error", f"The MCP server {exchange.fault}.", code)
    if isinstance(error, TimeoutError):
        return ToolError("http_error", f"The MCP server gave no answer in {timeout_s:g} s.", 504)
    if isinstance(error.__cause__, httpx2.ConnectError):
        message = "The MCP server cannot be reached: it is down, or its name or certificate is bad."
        return ToolError("http_error", message, 503)
    if isinstance(error, ConnectionClosedError):
        return ToolError("http_error", "The connection to the MCP server broke.", 502)
    if status > 400:
        return ToolError("http_error", f"The MCP server answered with HTTP {status}.", status)
    if isinstance(error, MCPError):
        return ToolError("protocol_error", error.message, error.code)
    message = f"The MCP server's answer could not be used ({type(error).__name__})."
    return ToolError("protocol_error", message, types.PARSE_ERROR)
