"""A real MCP server, from the official SDK, on loopback and in the test's own event loop."""

import asyncio
import contextlib
import json
import socket

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response


class _Uvicorn(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


class Clinic:
    """`book` waits for `may_book`. `answer` replaces every response, while it is set."""

    def __init__(self, *, is_legacy=False, json_response=False, extra_tools=0):
        self.requests, self.booked, self.cancelled = [], [], []
        self.booking, self.may_book = asyncio.Event(), asyncio.Event()
        self.may_book.set()
        self.answer = None
        self.url = None
        self._is_legacy = is_legacy
        self.mcp = self._tools(extra_tools)
        self._app = self.mcp.streamable_http_app(json_response=json_response)

    def tool(self, **fields):
        tool = {"type": "mcp", "server_label": "clinic", "server_url": self.url}
        return tool | {"require_approval": "never"} | fields

    def _tools(self, extra_tools):
        mcp = MCPServer("clinic", log_level="WARNING")

        @mcp.tool(annotations=ToolAnnotations(read_only_hint=True))
        async def hours(day: str) -> str:
            """When the clinic is open."""
            return f"Open from nine on {day}."

        @mcp.tool()
        async def book(day: str) -> str:
            self.booking.set()
            try:
                await self.may_book.wait()
            except asyncio.CancelledError:
                self.cancelled.append(day)
                raise
            self.booked.append(day)
            return f"Booked for {day}."

        @mcp.tool()
        async def broken() -> str:
            raise ToolError("The diary is locked.")

        @mcp.tool(structured_output=False)
        async def filler(chars: int) -> str:
            return "x" * chars

        @mcp.tool()
        async def whoami(ctx: Context) -> str:
            return f"You are {ctx.headers['authorization']} with {ctx.headers['x-api-key']}."

        for number in range(extra_tools):
            mcp.add_tool(broken, name=f"extra_{number}")
        return mcp

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            self.requests.append((scope["method"], scope["path"], headers))
            if self.answer:
                return await self.answer(scope, receive, send)
            if self._is_legacy and headers.get("mcp-method") == "server/discover":
                error = {"code": -32600, "message": "Bad Request: Missing session ID"}
                body = json.dumps({"jsonrpc": "2.0", "id": None, "error": error})
                return await Response(body, 400, media_type="application/json")(
                    scope, receive, send
                )
        return await self._app(scope, receive, send)


@contextlib.asynccontextmanager
async def mcp_server(port=0, **options):
    """`is_legacy` makes it a server of protocol 2025-11-25, which keeps sessions."""
    clinic = Clinic(**options)
    config = uvicorn.Config(
        clinic, interface="asgi3", log_config=None, ws="none", timeout_graceful_shutdown=0.1
    )
    server = _Uvicorn(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        clinic.port = listener.getsockname()[1]
        clinic.url = f"http://127.0.0.1:{clinic.port}/mcp"
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield clinic
        finally:
            clinic.may_book.set()
            server.should_exit = True
            await running
