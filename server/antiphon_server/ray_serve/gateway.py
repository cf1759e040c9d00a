"""Runs in Ray's proxy, where it holds each caller's socket while the right replica is found."""

import asyncio
import contextlib
import functools
import logging
from collections import deque

import orjson
import uvicorn
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon_engine.contract.ids import new_id
from antiphon_server.hosting.socket_protocol import socket_options
from antiphon_server.ray_serve.channel import (
    DROPPED,
    ELSEWHERE,
    LEAVE,
    ROUTE_HEADER,
    TAKEN,
    Leave,
    Window,
    size_of,
)
from antiphon_server.ray_serve.pipe import INVITATION, Pipe
from antiphon_server.setup.config import Timeouts
from antiphon_server.transports.realtime.link import CLOSE_SERVER_ERROR, CLOSE_TRY_LATER

log = logging.getLogger(__name__)

_MAX_FULL_REPLICAS = 4
_LAST_WORDS_S = 2
_ANSWER_DEADLINE_S = 10
_TIMEOUTS = Timeouts()
# With these a caller could steer Ray, or have it cut the session short.
_RAY_HEADERS = (
    ROUTE_HEADER,
    b"serve-multiplexed-model-id",
    b"x-request-timeout-",
    b"x-request-disconnect-",
)
_LAST_MESSAGES = ("websocket.close", "websocket.http.response.body")


def install() -> list[Middleware]:
    """Ray calls this in each proxy, just before it starts uvicorn."""
    # Ray has no setting for these, and uvicorn's own would refuse the largest append.
    options = socket_options(_TIMEOUTS.ping_s)
    uvicorn.Config = functools.partial(uvicorn.Config, **options)  # type: ignore[misc, assignment]
    return [Middleware(Gateway)]


class Gateway:
    def __init__(self, app: ASGIApp) -> None:
        self._proxy = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["path"].endswith("/v1/realtime"):
            await _Call(self._proxy, scope, receive, send).run()
        else:
            await self._proxy(scope, receive, send)


class _Call:
    """One caller's socket, offered to one replica after another until one keeps it."""

    def __init__(self, proxy: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._proxy = proxy
        self._scope = scope
        self._receive = receive
        self._send = send
        self._window = Window()
        self._unsent: deque[Message] = deque()
        # Sent and not yet reported as taken, so the next replica gets them again.
        self._untaken: deque[Message] = deque()
        self._elsewhere: Message | None = None
        self._answered = False
        self._accepted = False
        self._closed = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(self._read_caller())
            try:
                await self._find_replica()
            finally:
                reader.cancel()
        if self._answered:
            await self._close(CLOSE_SERVER_ERROR, "The replica that held this session has stopped.")
        else:
            await self._turn_away()

    async def _find_replica(self) -> None:
        full: list[str] = []
        elsewhere = await self._offer("", Leave(if_full=True, to_holder=True))
        while elsewhere and not elsewhere["holder"]:
            full.append(elsewhere["replica"])
            leave = Leave(if_full=len(full) + 1 < _MAX_FULL_REPLICAS, to_holder=True)
            elsewhere = await self._offer(f"not:{','.join(full)}", leave)
        if elsewhere:
            # The holder must not open a session first, even if the caller's URL would.
            self._scope = {
                **self._scope,
                "query_string": self._scope["query_string"] + b"&resume=1",
            }
            await self._offer(f"to:{elsewhere['holder']}", Leave(if_full=False, to_holder=False))

    async def _offer(self, route: str, leave: Leave) -> Message | None:
        """Join the caller to a replica until that ends. Returns where it points, if anywhere."""
        headers = [
            (name, value)
            for name, value in self._scope["headers"]
            if not name.replace(b"_", b"-").startswith(_RAY_HEADERS)
        ]
        if route:
            headers.append((ROUTE_HEADER, route.encode()))
        scope = {**self._scope, "headers": headers, LEAVE: leave}
        self._window.forget_taken()
        self._unsent.extendleft(reversed(self._untaken))
        self._untaken.clear()
        self._answered, self._elsewhere = False, None
        await self._request(scope)
        return None if self._closed else self._elsewhere

    async def _request(self, scope: Scope) -> None:
        """Ray's request stays open beside the pipe, so Ray counts it and reports a death."""
        overdue = asyncio.Event()
        talks: list[asyncio.Task[None]] = []

        async def receive() -> Message:
            # Ray would wait for a replica for ever, and swallows a cancellation.
            await overdue.wait()
            return DROPPED

        async def send(message: Message) -> None:
            if message["type"] == INVITATION:
                deadline.cancel()
                talks.append(tasks.create_task(self._talk(message)))

        deadline = asyncio.get_running_loop().call_later(_ANSWER_DEADLINE_S, overdue.set)
        async with asyncio.TaskGroup() as tasks:
            await self._proxy(scope, receive, send)
            deadline.cancel()
            for talk in talks:
                # The pipe ends first, unless the replica's machine is lost.
                await asyncio.wait([talk], timeout=_LAST_WORDS_S)
                talk.cancel()

    async def _talk(self, invitation: Message) -> None:
        try:
            pipe = await Pipe.connect(invitation)
        except OSError as error:
            log.warning("Cannot reach the replica at %s: %r", invitation["host"], error)
            return
        with contextlib.closing(pipe):
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(self._write_to(pipe))
                while message := await pipe.receive():
                    await self._from_replica(message)
                writer.cancel()

    async def _read_caller(self) -> None:
        while True:
            await self._window.wait_for(lambda: self._window.has_room)
            message = await self._receive()
            self._window.sent(message)
            self._unsent.append(message)
            self._window.notify()
            if message["type"] == "websocket.disconnect":
                return

    async def _write_to(self, pipe: Pipe) -> None:
        while True:
            await self._window.wait_for(lambda: self._unsent or self._window.report_is_due)
            if self._window.report_is_due:
                pipe.send(self._window.report())
            else:
                self._untaken.append(self._unsent.popleft())
                pipe.send(self._untaken[-1])

    async def _from_replica(self, message: Message) -> None:
        self._answered = True
        kind = message["type"]
        if kind == TAKEN:
            self._window.on_report(message)
            size = message["size"]
            while size > 0:
                size -= size_of(self._untaken.popleft())
        elif kind == ELSEWHERE:
            self._elsewhere = message
        elif kind == "websocket.send":
            await self._to_caller(message)
            self._window.took(message)
        elif kind != "websocket.accept" or not self._accepted:
            await self._to_caller(message)

    async def _to_caller(self, message: Message) -> None:
        if self._closed:
            return
        self._accepted |= message["type"] == "websocket.accept"
        self._closed = message["type"] in _LAST_MESSAGES and not message.get("more_body")
        try:
            async with asyncio.timeout(_TIMEOUTS.unread_s):
                await self._send(message)
        except TimeoutError:
            self._closed = True
            self._unsent.append(DROPPED)
            self._window.notify()
        except (OSError, RuntimeError):
            # The caller has gone, and its own disconnect, which says how, is on its way.
            self._closed = True

    async def _turn_away(self) -> None:
        reason = "No replica is ready. Try again shortly."
        if not self._accepted:
            offered = "realtime" in self._scope.get("subprotocols", ())
            await self._to_caller(
                {"type": "websocket.accept", "subprotocol": "realtime" if offered else None}
            )
        error = {"type": "server_error", "code": "server_starting", "message": reason}
        event = {"type": "error", "event_id": new_id("event"), "error": error}
        await self._to_caller({"type": "websocket.send", "text": orjson.dumps(event).decode()})
        await self._close(CLOSE_TRY_LATER, reason)

    async def _close(self, code: int, reason: str) -> None:
        await self._to_caller({"type": "websocket.close", "code": code, "reason": reason})
