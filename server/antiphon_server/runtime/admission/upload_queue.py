"""Bounds the uploads under way, and gives them turns in the room that live callers leave."""

import asyncio
import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from antiphon_server.runtime.admission.admission import Admission
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_TURNS_AWAITING_TEXT, MIB

MAX_UPLOADS = 256
MAX_HELD_BYTES = 1024 * MIB
# Files are checked before their turns, on threads that all keys share.
CHECKS_PER_KEY = 4
# A file is played faster than it is heard, so it keeps this many turns in the engine.
_PLACES_PER_UPLOAD = MAX_TURNS_AWAITING_TEXT + 1
# A place may come free in another process, which tells nobody.
POLL_S = 0.25


@dataclass(slots=True, eq=False)
class Ticket:
    """One upload, from its first byte to its answer."""

    key_name: str
    held_bytes: int = 0
    called: asyncio.Event = field(default_factory=asyncio.Event)


class UploadQueue:
    """Orders the uploads that wait for a model.

    Keys take turns, and each has an equal part of the limits, whatever the others hold.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._uploads: Counter[str] = Counter()
        self._held_bytes: Counter[str] = Counter()
        self._turns = itertools.count(1)
        self._last_turn: Counter[str] = Counter()
        self._checks = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(CHECKS_PER_KEY)
        )
        self._waiting: list[Ticket] = []
        self._running: set[Ticket] = set()

    @contextlib.contextmanager
    def ticket(self, key_name: str) -> Iterator[Ticket]:
        """Count an upload as under way. Raises `Unavailable`."""
        if self._uploads[key_name] and self._is_over(MAX_UPLOADS, self._uploads, key_name, 1):
            raise self._too_many(f"At most {MAX_UPLOADS} uploads can be under way.")
        ticket = Ticket(key_name)
        self._uploads[key_name] += 1
        try:
            yield ticket
        finally:
            self._uploads[key_name] -= 1
            self._held_bytes[key_name] -= ticket.held_bytes
            self.step_aside(ticket)

    def charge(self, ticket: Ticket, size_bytes: int) -> None:
        """Count more of an upload's file. Raises `Unavailable`."""
        key_name = ticket.key_name
        # With many keys, an equal part is less than one file.
        has_others = self._uploads[key_name] > 1
        if has_others and self._is_over(MAX_HELD_BYTES, self._held_bytes, key_name, size_bytes):
            raise self._too_many(
                f"The uploads under way hold at most {MAX_HELD_BYTES / MIB:g} MiB."
            )
        self._held_bytes[key_name] += size_bytes
        ticket.held_bytes += size_bytes

    def checking(self, ticket: Ticket) -> asyncio.Semaphore:
        """Hold this while reading the file through to check it."""
        return self._checks[ticket.key_name]

    async def wait_for_turn(self, ticket: Ticket) -> None:
        """Go to the back of the queue, giving up any turn that the ticket has."""
        self._running.discard(ticket)
        ticket.called.clear()
        self._waiting.append(ticket)
        try:
            self._call_next()
            while not ticket.called.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S):
                        await ticket.called.wait()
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
        places = self._admission.free_places(ticket.key_name)
        return len(self._running) > self._at_once() or of_its_key > places

    def _at_once(self) -> int:
        return math.ceil(self._admission.free_places() / _PLACES_PER_UPLOAD)

    def _call_next(self) -> None:
        at_once, running = self._at_once(), Counter(other.key_name for other in self._running)
        while len(self._running) < at_once:
            first_of_key = {ticket.key_name: ticket for ticket in reversed(self._waiting)}
            # A key that is at its own limit holds up no other.
            able = [key for key in first_of_key if running[key] < self._admission.free_places(key)]
            if not able:
                return
            key_name = min(able, key=lambda key: (running[key], self._last_turn[key]))
            running[key_name] += 1
            self._last_turn[key_name] = next(self._turns)
            ticket = first_of_key[key_name]
            self._waiting.remove(ticket)
            self._running.add(ticket)
            ticket.called.set()

    def _is_over(self, limit: int, held: Counter[str], key_name: str, more: int) -> bool:
        """Whether `more` would pass both the limit and the key's equal part of it."""
        part = limit / max(len(self._admission.keys), 1)
        return held.total() + more > limit and held[key_name] + more > part

    def _too_many(self, limit: str) -> Refused:
        return self._admission.counted(Unavailable("too_many_uploads", f"{limit} Try again."))
