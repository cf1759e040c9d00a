"""Drives one engine session as the server would, and records what it emits."""

import asyncio
from contextlib import asynccontextmanager

from antiphon_engine.contract.engine import (
    Failed,
    Message,
    ReplyRequest,
    ReplyText,
    SessionSetup,
    Transcript,
    Turn,
)
from antiphon_engine.contract.priority import LIVE
from antiphon_engine.contract.turn_audio import TurnAudio

DEADLINE_S = 180


class Caller:
    def __init__(self):
        self.session = None
        self.events = []
        self.tasks = []
        self.reading = asyncio.Event()
        """Clear it to be a caller who has stopped reading."""
        self.reading.set()
        self._changed = asyncio.Event()

    async def emit(self, event):
        self.events.append(event)
        self._changed.set()
        await self.reading.wait()

    def of(self, kind=object, about=None):
        """The events of a kind, for one turn or reply if its id is given."""
        return [
            event
            for event in self.events
            if isinstance(event, kind)
            and about in (None, getattr(event, "turn_id", None), getattr(event, "reply_id", None))
        ]

    def text(self, about):
        return "".join(event.text for event in self.of(Transcript | ReplyText, about))

    async def wait_for(self, kind, about=None):
        async with asyncio.timeout(DEADLINE_S):
            while not (found := self.of(kind, about)):
                self._changed.clear()
                await self._changed.wait()
        return found[0]

    def spawn(self, call):
        self.tasks.append(asyncio.create_task(call))
        return self.tasks[-1]

    def open_turn(self, turn_id):
        audio = TurnAudio()
        return audio, self.spawn(self.session.listen(Turn(turn_id), audio))

    async def say(self, turn_id, samples, chunk=1600):
        """Commit a turn, and give its transcript or its `Failed`."""
        audio, listening = self.open_turn(turn_id)
        async with asyncio.timeout(DEADLINE_S):
            await send(audio, samples, chunk)
            audio.end()
            await listening
        return self.outcome(turn_id)

    def outcome(self, turn_id):
        events = self.of(about=turn_id)
        endings = [e for e in events if isinstance(e, Failed) or getattr(e, "final", False)]
        assert endings == [events[-1]], f"{turn_id} must end exactly once: {events}"
        return endings[0] if isinstance(endings[0], Failed) else self.text(turn_id)

    async def ask(self, reply_id, request):
        """Give all the events of one reply."""
        async with asyncio.timeout(DEADLINE_S):
            await self.session.respond(reply_id, request)
        return self.of(about=reply_id)


@asynccontextmanager
async def calling(engine, setup=None, priority=LIVE):
    caller = Caller()
    async with engine.open_session(caller.emit, priority) as caller.session:
        caller.session.configure(setup or SessionSetup())
        try:
            yield caller
        finally:
            for task in caller.tasks:
                task.cancel()
            await asyncio.gather(*caller.tasks, return_exceptions=True)


@asynccontextmanager
async def started(engine):
    try:
        await engine.start()
        yield engine
    finally:
        await engine.aclose()


async def send(audio, samples, chunk=1600):
    for start in range(0, len(samples), chunk):
        audio.put(samples[start : start + chunk])
        await audio.drain()


def question(text, **fields):
    return ReplyRequest(history=(Message("user", text),), **fields)
