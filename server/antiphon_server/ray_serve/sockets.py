"""A replica's end of each socket: flow control, and passing on callers that are not its own."""

import asyncio
import re
from collections import deque
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon_server.ray_serve.channel import DROPPED, ELSEWHERE, LEAVE, TAKEN, Leave, Window
from antiphon_server.ray_serve.pipe import Door, Pipe
from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Config
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.link import MORE_WAITING

_SESSION_ID = re.compile(r"sess_(?P<replica>[a-z0-9]{1,32})_[a-z0-9]+")
_NO_LEAVE = Leave(if_full=False, to_holder=False)
_leave = ContextVar("leave", default=_NO_LEAVE)


class _Elsewhere(Exception):
    """Not a `Refused`, so the route lets it by and says nothing to the caller."""

    def __init__(self, holder: str | None) -> None:
        super().__init__()
        self.holder = holder


class ReplicaService(Service):
    """Its session ids name the replica, so that no table of sessions is needed anywhere."""

    def __init__(self, config: Config, replica: str) -> None:
        super().__init__(config, session_id_prefix=f"sess_{replica}")
        self.replica = replica

    @property
    def has_room(self) -> bool:
        return self.refusal() is None

    def open_session(self, settings: SessionSettings, dialect: Dialect) -> Runner:
        if _leave.get().if_full and not self.has_room:
            raise _Elsewhere(None)
        return super().open_session(settings, dialect)

    def find_session(self, session_id: str) -> Runner:
        named = _SESSION_ID.fullmatch(session_id)
        if _leave.get().to_holder and named and named["replica"] != self.replica:
            raise _Elsewhere(named["replica"])
        return super().find_session(session_id)


def behind_gateway(app: ASGIApp, replica: str, door: Door) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if LEAVE not in scope:
            await app(scope, receive, send)
            return
        _leave.set(scope[LEAVE])
        async with door.invite(send) as pipe, asyncio.TaskGroup() as tasks:
            socket = _Socket(pipe)
            reader = tasks.create_task(socket.read_gateway())
            try:
                await app(scope, socket.receive, socket.send)
            except _Elsewhere as elsewhere:
                pipe.send({"type": ELSEWHERE, "replica": replica, "holder": elsewhere.holder})
            finally:
                reader.cancel()

    return serve


class _Socket:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._window = Window()
        self._inbox: deque[Message] = deque()
        self._in_hand: Message | None = None
        self._disconnected = False

    async def read_gateway(self) -> None:
        """Reports must be read even while the session is taking no messages."""
        while not self._disconnected:
            # If the proxy dies, the session sees a dropped socket, and can resume.
            message = await self._pipe.receive() or DROPPED
            if message["type"] == TAKEN:
                self._window.on_report(message)
            else:
                self._disconnected = message["type"] == "websocket.disconnect"
                self._inbox.append(message)
                self._window.notify()

    async def receive(self) -> Message:
        # A message counts as taken once the next is asked for: until then it may go elsewhere.
        if self._in_hand:
            self._window.took(self._in_hand)
            self._in_hand = None
        if self._window.report_is_due:
            self._pipe.send(self._window.report())
        await self._window.wait_for(lambda: self._inbox)
        self._in_hand = self._inbox.popleft()
        more = bool(self._inbox) and self._inbox[0]["type"] == "websocket.receive"
        return {**self._in_hand, MORE_WAITING: more}

    async def send(self, message: Message) -> None:
        if message["type"] == "websocket.send":
            await self._window.wait_for(lambda: self._window.has_room or self._disconnected)
            if self._disconnected:
                raise ConnectionResetError
            self._window.sent(message)
        self._pipe.send(message)
