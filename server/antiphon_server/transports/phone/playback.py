"""Plays replies down a line, which keeps the time: each mark that it returns lets more audio go."""

import asyncio
from collections import deque
from collections.abc import Callable

from antiphon_server.session import events
from antiphon_server.session.commands import Played
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.media.player import Chunk, RealtimePlayer
from antiphon_server.transports.phone.line import Line, Mark

# What was heard is known to within one chunk.
_CHUNK_MS = 100
# The line holds this many, so neither a round trip nor a late event loop leaves a gap in a word.
_MAX_CHUNKS_ON_LINE = 10


class LinePlayback:
    def __init__(self, audio_format: AudioFormat, report: Callable[[Played], None]) -> None:
        self._report = report
        self._player = RealtimePlayer(audio_format.rate_hz, audio_format.type)
        self.wait_for_room = self._player.wait_for_room
        self._on_line: deque[tuple[Mark, Chunk]] = deque()
        self._to_resend: deque[Chunk] = deque()
        """Other replies' audio, which a clear took off the line too."""
        self._marks_sent = 0
        self._must_clear = False
        self._wake = asyncio.Event()

    def on_event(self, event: events.SessionEvent) -> None:
        self._player.on_event(event)
        if isinstance(event, events.OutputCleared):
            self._drop(event.response_id)
        if isinstance(event, events.AudioDelta | events.OutputCleared):
            self._wake.set()

    def on_mark(self, mark: Mark) -> None:
        while self._on_line and self._on_line[0][0] <= mark:
            self._report(self._on_line.popleft()[1].played)
        self._wake.set()

    async def run(self, line: Line) -> None:
        """Raises `LinkClosed`."""
        while True:
            if self._must_clear:
                self._must_clear = False
                await line.clear()
            elif chunk := self._next_chunk(line.frame_ms):
                self._marks_sent += 1
                self._on_line.append((mark := Mark(self._marks_sent), chunk))
                await line.play(chunk.data, mark)
            else:
                self._wake.clear()
                await self._wake.wait()

    def _next_chunk(self, frame_ms: int) -> Chunk | None:
        if len(self._on_line) >= _MAX_CHUNKS_ON_LINE:
            return None
        if self._to_resend:
            return self._to_resend.popleft()
        return self._player.take(_CHUNK_MS, frame_ms, can_wait=bool(self._on_line))

    def _drop(self, reply_id: str) -> None:
        if any(chunk.played.response_id == reply_id for _, chunk in self._on_line):
            self._must_clear = True
            self._to_resend.extendleft(chunk for _, chunk in reversed(self._on_line))
            # Twilio returns the marks of cleared audio, although it was never played.
            self._on_line.clear()
        self._to_resend = deque(c for c in self._to_resend if c.played.response_id != reply_id)
