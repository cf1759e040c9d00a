"""Runs in Ray's proxy, where it asks Ray for a replica and relays the caller to that one's port.

Ray would carry each message as an actor call, which costs both ends about a millisecond of CPU and
queues without bound. So Ray's request carries only the address. It stays open for as long as the
call, so that Ray counts the call when it scales, and reports a replica's death.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Importing this lets the proxy's uvicorn read a header that holds a client secret.
import antiphon_server.hosting.socket_protocol  # noqa: F401
from antiphon_server.hosting.owners import SessionOwner
from antiphon_server.hosting.relay import NotTaken, Relay, route_of
from antiphon_server.setup.config import Timeouts

log = logging.getLogger(__name__)

OFFER = "antiphon.offer"
"""A key in the scope of the gateway's request, and in the replica's answer, holding an `Offer`."""

# Ray shows this header to the router.
_CHOICE_HEADER = b"x-session-id"
_MAX_FULL_REPLICAS = 4
_OFFER_DEADLINE_S = 10
_LAST_WORDS_S = 2


class Offer(NamedTuple):
    replica: str
    address: tuple[str, int]
    has_room: bool


def install() -> list[Middleware]:
    """Ray calls this in each proxy, and puts the result outermost."""
    return [Middleware(Gateway)]


class Gateway:
    def __init__(self, app: ASGIApp) -> None:
        self._proxy = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket" or not route_of(scope["path"]):
            await self._proxy(scope, receive, send)
            return
        # ASGI has no way to ask for the socket, but `receive` is a method of uvicorn's protocol.
        protocol = receive.__self__  # type: ignore[attr-defined]
        async with asyncio.TaskGroup() as tasks, Relay(protocol, Timeouts().unread_s) as relay:
            try:
                await _Call(self._proxy, scope, relay, tasks).run()
            except NotTaken:
                relay.turn_away("server_starting", "No replica is ready. Try again shortly.")
            except TimeoutError:
                log.warning("A replica has gone without closing its sockets")


class _Call:
    def __init__(
        self, proxy: ASGIApp, scope: Scope, relay: Relay, tasks: asyncio.TaskGroup
    ) -> None:
        self._proxy = proxy
        self._scope = scope
        self._relay = relay
        self._tasks = tasks

    async def run(self) -> None:
        """Raises `NotTaken`, or `TimeoutError` if the machine that has the call is lost."""
        if owner := await self._join_one_with_room():
            async with self._ask_ray(f"to:{owner.replica}") as offer:
                await self._relay.join(offer.address, owner)

    async def _join_one_with_room(self) -> SessionOwner | None:
        full: list[str] = []
        while True:
            async with self._ask_ray(f"not:{','.join(full)}") as offer:
                full.append(offer.replica)
                # The last one answers as a lone server would: it may still take a resume.
                if len(full) == _MAX_FULL_REPLICAS:
                    return await self._relay.join(offer.address)
                if offer.has_room:
                    with contextlib.suppress(NotTaken):
                        return await self._relay.join(offer.address, may_refuse=True)

    @contextlib.asynccontextmanager
    async def _ask_ray(self, choice: str) -> AsyncIterator[Offer]:
        """Ray's request is open for the length of the block, and its end cuts the block short."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        offered: asyncio.Future[Offer] = loop.create_future()

        async def receive() -> Message:
            # Ray swallows a cancellation, so this is how its request is ended.
            await done.wait()
            return {"type": "websocket.disconnect", "code": 1000}

        async def send(message: Message) -> None:
            if OFFER in message:
                offered.set_result(message[OFFER])

        def on_request_end(_: object) -> None:
            if not done.is_set():
                deadline.reschedule(loop.time() + _LAST_WORDS_S)

        # With its own headers a caller could steer Ray, or have it cut the call short.
        scope = {**self._scope, "headers": [(_CHOICE_HEADER, choice.encode())], OFFER: None}
        request = self._tasks.create_task(self._request(scope, receive, send))
        try:
            await asyncio.wait(
                (offered, request), timeout=_OFFER_DEADLINE_S, return_when=asyncio.FIRST_COMPLETED
            )
            if not offered.done():
                raise NotTaken
            async with asyncio.timeout(None) as deadline:
                request.add_done_callback(on_request_end)
                yield offered.result()
        finally:
            done.set()

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._proxy(scope, receive, send)
