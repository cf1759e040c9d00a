"""Bounds the uploads under way, and gives them turns in the room that live callers leave."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from antiphon_server.runtime.service import Service, Unavailable
from antiphon_server.session.limits import MAX_TURNS_AWAITING_TEXT, MIB

MAX_UPLOADS = 256
MAX_HELD_BYTES = 1024 * MIB
# A file is played faster than it is heard, so it keeps this many turns in the engine.
_PLACES_PER_UPLOAD = MAX_TURNS_AWAITING_TEXT + 1
# A place may come free in another process, which tells nobody.
POLL_S = 0.25


@dataclass(slots=True, eq=False)
class Ticket:
    key_name: str
    held_bytes: int = 0
    called: asyncio.Event = field(default_factory=asyncio.Event)


class UploadQueue:
    def __init__(self, service: Service) -> None:
        self.tickets: set[Ticket] = set()
        self._service = service
        self._held_bytes = 0
        self._waiting: list[Ticket] = []
        self._running: set[Ticket] = set()

    @contextlib.contextmanager
    def ticket(self, key_name: str) -> Iterator[Ticket]:
        """Raises `Unavailable`."""
        if len(self.tickets) >= MAX_UPLOADS:
            raise self._too_many(f"At most {MAX_UPLOADS} uploads can be under way.")
        ticket = Ticket(key_name)
        self.tickets.add(ticket)
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            self._held_bytes -= ticket.held_bytes
            self.step_aside(ticket)

    def charge(self, ticket: Ticket, size_bytes: int) -> None:
        """Count more of an upload's file. Raises `Unavailable`."""
        if self._held_bytes + size_bytes > MAX_HELD_BYTES:
            raise self._too_many(
                f"The uploads under way hold at most {MAX_HELD_BYTES / MIB:g} MiB."
            )
        self._held_bytes += size_bytes
        ticket.held_bytes += size_bytes

    async def wait_for_turn(self, ticket: Ticket) -> None:
        """Go to the back of the queue, giving up any turn that the ticket has."""
        self._running.discard(ticket)
        ticket.called.clear()
        self._waiting.append(ticket)
        try:
            self._call_next()
            while not ticket.called.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ticket.called.wait(), POLL_S)
                if self._waiting and self._waiting[0] is ticket:
                    self._call_next()
        finally:
            if not ticket.called.is_set():
                self._waiting.remove(ticket)

    def step_aside(self, ticket: Ticket) -> None:
        self._running.discard(ticket)
        self._call_next()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def is_in_the_way(self, ticket: Ticket) -> bool:
        """Live callers have taken the room in which this upload was running."""
        of_its_key = sum(other.key_name == ticket.key_name for other in self._running)
        places = self._service.free_places(ticket.key_name)
        return len(self._running) > self._at_once() or of_its_key > places

    def _at_once(self) -> int:
        return math.ceil(self._service.free_places() / _PLACES_PER_UPLOAD)

    def _call_next(self) -> None:
        at_once, running = self._at_once(), Counter(other.key_name for other in self._running)
        for ticket in list(self._waiting):
            if len(self._running) >= at_once:
                return
            # A key that is at its own limit holds up no other.
            if running[ticket.key_name] < self._service.free_places(ticket.key_name):
                running[ticket.key_name] += 1
                self._waiting.remove(ticket)
                self._running.add(ticket)
                ticket.called.set()

    def _too_many(self, limit: str) -> Unavailable:
        self._service.metrics.refusals.labels("too_many_uploads").inc()
        return Unavailable("too_many_uploads", f"{limit} Try again.")
