"""Sessions on an event loop whose clock jumps to the next timer, so a test waits for nothing.

@on_virtual_time
async def test_something():
    async with in_memory(idle_s=900) as service:
        caller = await connect(service)
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import selectors

from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import Config, Timeouts
from antiphon_server.transports.common.link import LinkClosed
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.session_object import initial_settings
from antiphon_server.transports.realtime.transport import RealtimeTransport, resume
from tests.support.server import UNSET, Caller

_THREAD = concurrent.futures.ThreadPoolExecutor(1)


class _JumpingSelector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now_s += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumper = _JumpingSelector()
        super().__init__(self._jumper)

    def time(self):
        return self._jumper.now_s

    def run_in_executor(self, executor, function, *args):
        """Done before the clock can move, as the voice detector's work must be."""
        job = (executor or _THREAD).submit(function, *args)
        concurrent.futures.wait([job])
        return asyncio.wrap_future(job)


def on_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run


def now_s():
    return asyncio.get_running_loop().time()


@contextlib.asynccontextmanager
async def in_memory(sim=None, **timeouts):
    """A started `Service` on the simulator, with no port. The keywords are `Timeouts`."""
    options = {"step_ms": 0} | (sim or {})
    service = Service(Config(engine="sim", sim_options=options, timeouts=Timeouts(**timeouts)))
    await service.start()
    try:
        yield service
    finally:
        await service.aclose()


class MemoryLink:
    """Holds `room` unread events, or any number. The server's end is a `Link`."""

    def __init__(self, room=0):
        self.up, self.down = asyncio.Queue(), asyncio.Queue(room)
        self.closed = asyncio.Future()

    @property
    def has_waiting(self):
        return not self.up.empty()

    async def receive(self):
        if isinstance(message := await self.up.get(), LinkClosed):
            raise message
        return message

    async def send(self, text):
        await self.down.put(text)


class MemoryCaller(Caller):
    """`closed` gives the server's close frame."""

    def __init__(self, room=0):
        super().__init__(self)
        self.link = MemoryLink(room)
        self.closed = None

    async def send(self, kind, **fields):
        self.link.up.put_nowait(json.dumps({"type": kind, **fields}))

    async def recv(self):
        return await self.link.down.get()

    def leave(self, *, on_purpose):
        self.link.up.put_nowait(LinkClosed(on_purpose=on_purpose))


async def connect(service, *, turn_detection=UNSET, extensions=False, room=0):
    """A caller that has had `session.created`."""
    caller = MemoryCaller(room)
    dialect = Dialect(extensions=extensions)
    transport = RealtimeTransport(service, initial_settings(service), dialect)
    caller.closed = transport.connect(caller.link)
    await caller.until("session.created")
    if turn_detection is not UNSET:
        await caller.update(audio={"input": {"turn_detection": turn_detection}})
    return caller


def come_back(service, first):
    """A caller that resumes the session of `first`. If it is refused, `closed` raises."""
    request = SessionResume(
        session_id=first.events[0]["session"]["id"],
        resume_token=first.events[0]["resume_token"],
        last_received_server_event_seq=first.events[-1]["server_event_seq"],
    )
    caller = MemoryCaller()
    caller.closed = asyncio.create_task(resume(service, caller.link, request))
    return caller
