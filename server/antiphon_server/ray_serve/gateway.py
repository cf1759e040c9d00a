"""Runs in Ray's proxy, where it asks Ray for a replica and relays the caller to that one's port.

Ray would carry each message as an actor call, which costs both ends about a millisecond of CPU and
queues without bound. So Ray's request carries only the address. It stays open for as long as the
call, so that Ray counts the call when it scales, and reports a replica's death.

A request about a telephone call goes straight to the replica that the call's id names.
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
from antiphon_server.hosting.forwarding import forward
from antiphon_server.hosting.owners import LINE_FOLLOWS_S, SessionOwner, call_request, route_of
from antiphon_server.hosting.relay import NotTaken, Relay
from antiphon_server.http.routes.common import error_response
from antiphon_server.ray_serve.addresses import address_of
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.setup.config import Timeouts

log = logging.getLogger(__name__)

OFFER = "antiphon.offer"
"""A key in the scope of the gateway's request, and in the replica's answer, holding an `Offer`."""

# Ray shows this header to the router.
_CHOICE_HEADER = b"x-session-id"
_MAX_FULL_REPLICAS = 4
_OFFER_DEADLINE_S = 10
_LAST_WORDS_S = 2
_NO_REPLICA = Unavailable("server_starting", "No replica is ready. Try again shortly.")


class Offer(NamedTuple):
    replica: str
    address: tuple[str, int]
    has_room: bool


def install() -> list[Middleware]:
    """Put the gateway in front of a proxy's application.

    Ray calls this in each proxy, and puts the result outermost.
    """
    return [Middleware(Gateway)]


class Gateway:
    def __init__(self, app: ASGIApp) -> None:
        self._proxy = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and route_of(scope["path"]):
            await self._relay(scope, receive)
        elif not await self._forward(scope, receive, send):
            await self._proxy(scope, receive, send)

    async def _relay(self, scope: Scope, receive: Receive) -> None:
        # ASGI has no way to ask for the socket, but `receive` is a method of uvicorn's protocol.
        protocol = receive.__self__  # type: ignore[attr-defined]
        async with asyncio.TaskGroup() as tasks, Relay(protocol, Timeouts().unread_s) as relay:
            try:
                await _Call(self._proxy, scope, tasks).relay(relay)
            except NotTaken:
                relay.turn_away(_NO_REPLICA.code, _NO_REPLICA.message)
            except TimeoutError:
                log.warning("A replica has gone without closing its sockets")

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False for a request that any replica can answer, as it can for a call that is lost."""
        if not (request := call_request(scope)) or request.is_webrtc_offer:
            return False
        scope = {**scope, "path": route_of(scope["path"]), "root_path": ""}
        async with asyncio.TaskGroup() as tasks:
            try:
                if not request.owner:
                    await _Call(self._proxy, scope, tasks).begin(receive, send)
                elif address := await address_of(request.owner.replica):
                    await _forward_to(address, scope, receive, send)
                else:
                    return False
            except (NotTaken, TimeoutError):
                await error_response(_NO_REPLICA)(scope, receive, send)
        return True


async def _forward_to(address: tuple[str, int], scope: Scope, receive: Receive, send: Send) -> int:
    connecting = asyncio.open_connection(*address)
    return await forward(scope, receive, send, connecting, 2 * Timeouts().http_s)


class _Call:
    def __init__(self, proxy: ASGIApp, scope: Scope, tasks: asyncio.TaskGroup) -> None:
        self._proxy = proxy
        self._scope = scope
        self._tasks = tasks

    async def relay(self, relay: Relay) -> None:
        """Raises `NotTaken`, or `TimeoutError` if the machine that has the call is lost."""
        if relay.call_owner:
            await self._join_call(relay, relay.call_owner)
        elif owner := await self._join_one_with_room(relay):
            async with self._ask_ray(f"to:{owner.replica}") as offer:
                await relay.join(offer.address, owner)

    async def begin(self, receive: Receive, send: Send) -> None:
        """Has a replica with room answer a telephone call's request for an id."""
        full: list[str] = []
        while True:
            async with self._ask_ray(f"not:{','.join(full)}") as offer:
                full.append(offer.replica)
                if offer.has_room or len(full) == _MAX_FULL_REPLICAS:
                    if await _forward_to(offer.address, self._scope, receive, send) == 200:
                        await asyncio.sleep(LINE_FOLLOWS_S)
                    return

    async def _join_call(self, relay: Relay, owner: SessionOwner) -> None:
        address = await address_of(owner.replica)
        is_sideband = route_of(self._scope["path"]) == "/v1/realtime"
        if address and is_sideband:
            await relay.join(address)
            return
        # A replica that is stopping goes with its last request, and the dialplan has yet to ask.
        async with self._ask_ray(f"to:{owner.replica}", _LAST_WORDS_S if address else 0) as offer:
            await relay.join(address or offer.address)

    async def _join_one_with_room(self, relay: Relay) -> SessionOwner | None:
        full: list[str] = []
        while True:
            async with self._ask_ray(f"not:{','.join(full)}") as offer:
                full.append(offer.replica)
                # The last one answers as a lone server would: it may still take a resume.
                if len(full) == _MAX_FULL_REPLICAS:
                    return await relay.join(offer.address)
                if offer.has_room:
                    with contextlib.suppress(NotTaken):
                        return await relay.join(offer.address, may_refuse=True)

    @contextlib.asynccontextmanager
    async def _ask_ray(self, choice: str, linger_s: float = 0) -> AsyncIterator[Offer]:
        """Ray's request is open until `linger_s` after the block, and its end cuts that short."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        offered: asyncio.Future[Offer] = loop.create_future()

        async def receive() -> Message:
            # Ray swallows a cancellation, so this is how its request is ended.
            await done.wait()
            await asyncio.sleep(linger_s if offered.done() else 0)
            return {"type": "websocket.disconnect", "code": 1000}

        async def send(message: Message) -> None:
            if OFFER in message:
                offered.set_result(message[OFFER])

        def on_request_end(_: object) -> None:
            if not done.is_set():
                deadline.reschedule(loop.time() + _LAST_WORDS_S)

        # With its own headers a caller could steer Ray, or have it cut the call short.
        headers = [(_CHOICE_HEADER, choice.encode())]
        scope = {**self._scope, "type": "websocket", "headers": headers, OFFER: None}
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
