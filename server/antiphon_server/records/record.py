"""Reads one record, which may be finished, still being written, or left by a killed server."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import orjson

from antiphon_server.records import layout
from antiphon_server.records.audio_file import AudioReader, Frames
from antiphon_server.records.layout import Json
from antiphon_server.records.timeline import Timeline

_CUT_SHORT = "The server stopped, or could not write, before the call ended."
_LINES_PER_TURN = 50


class Record:
    """Every method blocks, and raises `FileNotFoundError` if the record has been deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def id(self) -> str:
        return self.folder.name

    def is_live(self) -> bool:
        with (self.folder / layout.EVENTS).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def events(self, *, until_agent: bool = False) -> Iterator[Json]:
        """Up to any line that a kill, a full disk or a write in progress has left in part.

        `until_agent` stops where the session becomes an agent's, as a live one may at any time.
        """
        with (self.folder / layout.EVENTS).open("rb") as file:
            for count, line in enumerate(file):
                if count % _LINES_PER_TURN == 0:
                    time.sleep(0)  # Or the thread that serves calls would wait 5 ms for the GIL.
                try:
                    event = orjson.loads(line)
                except ValueError:
                    return
                if not (isinstance(event, dict) and "type" in event and "at_ms" in event):
                    return
                if until_agent and event.get("agent"):
                    return
                yield event

    def summary(self) -> Json:
        """With `words`. If its writer has gone without finishing it, it is worked out anew."""
        summary = self._stored_summary()
        if summary and (summary["status"] != "in_progress" or self.is_live()):
            return summary
        timeline, duration_ms, status, reason = self._read()
        summary = timeline.stored_summary(duration_ms, status, reason)
        if status != "in_progress":
            with contextlib.suppress(OSError):
                layout.write_summary(self.folder, summary)
        return summary

    def detail(self) -> Json:
        timeline, duration_ms, status, reason = self._read()
        rate = {"sample_rate_hz": self.audio().rate_hz}
        return timeline.summary(duration_ms, status, reason) | rate | timeline.details()

    def audio(self) -> AudioReader:
        return AudioReader(self.folder)

    def read_audio(self, from_ms: int = 0, to_ms: int | None = None) -> Frames:
        audio = self.audio()
        return audio.read(audio.frames_of(from_ms, to_ms))

    def size_bytes(self) -> int:
        """On the disk, where a long silence takes no room."""
        return sum(path.stat().st_blocks * 512 for path in (self.folder, *self.folder.iterdir()))

    def delete(self) -> None:
        """A call that is still going on is recorded no further."""
        heading = next(self.events(), None)
        # Its writer may add a file meanwhile, but none once the folder has gone.
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)
        if heading:
            layout.index_path(self.folder, heading["started_at"]).unlink(missing_ok=True)

    def _stored_summary(self) -> Json:
        try:
            return dict(orjson.loads((self.folder / layout.SUMMARY).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _read(self) -> tuple[Timeline, int, str, str | None]:
        # Asked first, so that a call that ends meanwhile is not taken for one that was cut short.
        is_live, timeline = self.is_live(), Timeline()
        # One damaged record must not keep a whole list from opening.
        with contextlib.suppress(LookupError, TypeError):
            for event in self.events():
                timeline.add(event)
        if not timeline.has_begun:
            raise FileNotFoundError(self.folder / layout.EVENTS)
        duration_ms = max(timeline.last_ms, self.audio().duration_ms)
        if is_live:
            return timeline, duration_ms, "in_progress", None
        stored = self._stored_summary()
        if stored.get("status") == "complete" and timeline.ended:
            return timeline, duration_ms, "complete", None
        reason = stored.get("incomplete_reason") or timeline.stop_reason or _CUT_SHORT
        return timeline, duration_ms, "incomplete", reason
