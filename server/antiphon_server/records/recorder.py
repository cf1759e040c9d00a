"""Takes down what a session does. The session only adds to a queue, so no disk can delay it."""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

from antiphon_server.records.audio_file import AudioTooLong
from antiphon_server.records.writing.follower import Noted
from antiphon_server.records.writing.writer import NewRecord, RecordWriter
from antiphon_server.session import commands, events

log = logging.getLogger(__name__)

Fault: TypeAlias = Literal["disk_full", "disk_slow", "disk_error", "too_long", "bug"]

_REASONS: dict[Fault, str] = {
    "disk_full": "The disk was full.",
    "disk_slow": "The disk was too slow.",
    "disk_error": "The disk could not be written to.",
    "too_long": "The audio reached the 4 GiB that a WAV file can hold.",
    "bug": "The recorder failed. The server's log has the cause.",
}
MAX_UNWRITTEN_S = 30
_MAX_UNWRITTEN_BYTES = 64 << 20
# Past this, audio is coming faster than real time, and is written without the usual pause.
_HURRY_BYTES = 1 << 20
_FACT_BYTES = 200


class Recorder:
    """`write` is for the recording thread, and the rest for the session's event loop."""

    def __init__(
        self, new: NewRecord, hurry: threading.Event, count_fault: Callable[[Fault], None]
    ) -> None:
        self._new = new
        self._hurry = hurry
        self._count_fault = count_fault
        self._queue: deque[Noted] = deque()
        self._writer: RecordWriter | None = None
        # Each of these has one thread that changes it.
        self._noted_bytes = self._taken_bytes = 0
        self._oldest_at_s = 0.0
        self._has_ended = self._is_unwanted = self._is_behind = self._is_closed = False

    @property
    def is_urgent(self) -> bool:
        is_long = self._noted_bytes - self._taken_bytes > _HURRY_BYTES
        is_new = self._writer is None and not self._is_closed
        return is_long or is_new or self._has_ended or self._is_unwanted

    def observe(self, timed: events.TimedEvent) -> None:
        self.note(*timed)

    def note(self, fact: object, at_s: float) -> None:
        if self._has_ended:
            return
        size_bytes = _FACT_BYTES
        match fact:
            case commands.AppendAudio(data=audio) | events.AudioDelta(audio=audio):
                size_bytes += len(audio)
            case commands.CreateItem():
                size_bytes += 2 * len(fact.recording)
            case events.SessionUpdated() if fact.settings.record is False:
                self._is_unwanted = True
                self._hurry.set()
        if not (self._is_closed or self._is_behind or self._is_unwanted):
            self._add(Noted(fact, at_s), size_bytes)

    def finish(self) -> None:
        self._has_ended = True
        self._hurry.set()

    def write(self) -> bool:
        """Write what has been noted. Returns whether there may be more."""
        has_ended, is_behind = self._has_ended, self._is_behind
        if self._is_unwanted:
            self._close()
            if self._writer:
                self._writer.discard()
            return False
        if not self._is_closed:
            self._write_queue(is_last=has_ended and not is_behind)
        if is_behind and not self._is_closed:
            self._give_up("disk_slow")
        if has_ended:
            self._close()
        # After a fault it stays until the call ends, in case the session opts out.
        return not has_ended

    def _add(self, noted: Noted, size_bytes: int) -> None:
        unwritten_bytes = self._noted_bytes - self._taken_bytes
        now_s = time.monotonic()
        if not self._queue:
            self._oldest_at_s = now_s
        if unwritten_bytes > _MAX_UNWRITTEN_BYTES or now_s - self._oldest_at_s > MAX_UNWRITTEN_S:
            self._is_behind = True
            self._report("disk_slow")  # Now, because the thread may be stuck for good.
            return
        self._queue.append(noted)
        self._noted_bytes += size_bytes
        if unwritten_bytes > _HURRY_BYTES:
            self._hurry.set()

    def _write_queue(self, *, is_last: bool) -> None:
        self._taken_bytes = self._noted_bytes
        batch = [self._queue.popleft() for _ in range(len(self._queue))]
        has_begun = self._writer is not None
        try:
            if self._writer is None:
                self._writer = RecordWriter(self._new)
                self._writer.begin()
                has_begun = True
            self._writer.write(batch, is_last=is_last)
        except Exception as error:
            if has_begun and not self._new.folder.exists():
                self._close()  # It was deleted.
                return
            fault = _fault_of(error)
            if fault == "bug":
                log.exception("The recorder of %s failed", self._new.folder.name)
            if not self._is_behind:
                self._report(fault)
            self._give_up(fault)
            if self._writer and not has_begun:
                self._writer.discard()

    def _report(self, fault: Fault) -> None:
        self._count_fault(fault)
        log.warning("The record of %s is incomplete. %s", self._new.folder.name, _REASONS[fault])

    def _give_up(self, fault: Fault) -> None:
        if self._writer:
            self._writer.mark_incomplete(_REASONS[fault])
        self._close()

    def _close(self) -> None:
        if self._writer and not self._is_closed:
            self._writer.close()
        self._is_closed = True
        self._queue.clear()


def _fault_of(error: Exception) -> Fault:
    if isinstance(error, OSError):
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return "disk_full" if is_full else "disk_error"
    return "too_long" if isinstance(error, AudioTooLong) else "bug"
