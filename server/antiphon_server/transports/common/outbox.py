"""The events on their way to a client, and those kept in case it resumes."""

import asyncio
import secrets
from collections import deque
from typing import NamedTuple

import orjson

from antiphon_server.session.limits import MIB
from antiphon_server.transports.common.link import Link
from antiphon_server.transports.common.parsing import Json

# A reply waits when this much is unsent; the rest of the session waits at the higher mark.
REPLY_HIGH_WATER_BYTES = MIB // 4
HIGH_WATER_BYTES = 4 * MIB
MAX_JOURNAL_BYTES = 8 * MIB


class _Entry(NamedTuple):
    seq: int
    text: str


class Outbox:
    """The events that wait to be sent to a client.

    Producers await `wait_for_room` after they put, which bounds it.
    """

    def __init__(self, *, journaled: bool) -> None:
        self._journaled = journaled
        self._id_prefix = f"event_{secrets.token_hex(6)}"
        self._now_s = asyncio.get_running_loop().time
        self._last_seq = 0
        self._unsent: deque[_Entry] = deque()
        self._journal: deque[_Entry] = deque()
        self._journal_bytes = 0
        self._has_events = asyncio.Event()
        self._shrank = asyncio.Event()
        self.unsent_bytes = 0
        self.sending_since_s: float | None = None

    def put(self, event: Json) -> None:
        self._last_seq += 1
        event["event_id"] = f"{self._id_prefix}{self._last_seq}"
        if self._journaled:
            event["server_event_seq"] = self._last_seq
        text = orjson.dumps(event).decode()
        self._unsent.append(_Entry(self._last_seq, text))
        self.unsent_bytes += len(text)
        self._has_events.set()

    async def wait_for_room(self, high_water_bytes: int) -> None:
        while self.unsent_bytes > high_water_bytes:
            self._shrank.clear()
            await self._shrank.wait()

    async def write_to(self, link: Link, greeting: list[str]) -> None:
        """Send the greeting, then every event as it comes. One writer runs at a time."""
        for text in greeting:
            await link.send(text)
        while True:
            while self._unsent:
                self.sending_since_s = self._now_s()
                await link.send(self._unsent[0].text)
                self._mark_sent(self._unsent.popleft())
            self.sending_since_s = None
            self._has_events.clear()
            await self._has_events.wait()

    def acknowledge(self, seq: int) -> None:
        while self._journal and self._journal[0].seq <= seq:
            self._journal_bytes -= len(self._journal.popleft().text)

    def can_replay_after(self, seq: int) -> bool:
        kept = self._journal or self._unsent
        return (kept[0].seq - 1 if kept else self._last_seq) <= seq <= self._last_seq

    def rewind(self, seq: int) -> None:
        """Make every event after `seq` unsent. The writer must have been cancelled."""
        self._unsent = deque(entry for entry in (*self._journal, *self._unsent) if entry.seq > seq)
        self.unsent_bytes = sum(len(entry.text) for entry in self._unsent)
        self._journal.clear()
        self._journal_bytes = 0
        self.sending_since_s = None
        self._shrank.set()

    def discard(self) -> None:
        """Nobody will read what is unsent, so nobody need wait for it."""
        self.rewind(self._last_seq)

    def _mark_sent(self, entry: _Entry) -> None:
        self.unsent_bytes -= len(entry.text)
        self._shrank.set()
        if self._journaled:
            self._journal.append(entry)
            self._journal_bytes += len(entry.text)
            while self._journal_bytes > MAX_JOURNAL_BYTES:
                self.acknowledge(self._journal[0].seq)
