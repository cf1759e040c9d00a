"""Finds records in their folder. It keeps no state, so any number of servers can share one."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from antiphon_server.records import layout
from antiphon_server.records.layout import Json
from antiphon_server.records.record import Record

# A search that takes longer gives what it has, and a place to go on from.
_SEARCH_S = 2.0
LATEST_MS = 10**13 - 2


@dataclass(frozen=True, slots=True)
class CallFilter:
    since_ms: int = 0
    until_ms: int = LATEST_MS
    words: str = ""
    """Each must be somewhere in what was said, or in the call's ids, numbers or tools' names."""
    has_errors: bool = False
    slower_than_ms: int | None = None

    def passes(self, summary: Json) -> bool:
        if self.has_errors and not summary["error_count"]:
            return False
        slowest_ms = summary["slowest_wait_ms"]
        if self.slower_than_ms is not None and (slowest_ms or 0) <= self.slower_than_ms:
            return False
        text = f"{summary['id']} {summary['words']}".casefold() if self.words else ""
        return all(word in text for word in self.words.casefold().split())


class Page(NamedTuple):
    summaries: list[Json]
    next: str | None
    """The cursor of the next page, if there may be one."""


class RecordStore:
    """Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, key_name: str, call_id: str) -> Record | None:
        folder = self.folder / key_name / call_id
        exists = layout.CALL_ID.fullmatch(call_id) and (folder / layout.EVENTS).exists()
        return Record(folder) if exists else None

    def cursor_of(self, key_name: str, text: str) -> str | None:
        """A page's `next` stands for itself. A call's id will do too, as in OpenAI's lists."""
        if layout.INDEX_ENTRY.fullmatch(text):
            return text
        record = self.find(key_name, text)
        heading = next(record.events(), None) if record else None
        return layout.index_path(Path(text), heading["started_at"]).name if heading else None

    def page(self, key_name: str, wanted: CallFilter, limit: int, after: str | None = None) -> Page:
        """Newest first."""
        deadline_s = time.monotonic() + _SEARCH_S
        end = layout.entry_name(wanted.until_ms + 1)
        summaries: list[Json] = []
        last = None
        for name in self._entries(key_name, wanted.since_ms, min(end, after or end)):
            if last and time.monotonic() > deadline_s:
                return Page(summaries, last)
            try:
                summary = Record(self.folder / key_name / name.partition("-")[2]).summary()
            except FileNotFoundError:
                continue
            if wanted.passes(summary):
                if len(summaries) == limit:
                    return Page(summaries, last)
                del summary["words"]
                summaries.append(summary)
            last = name
        return Page(summaries, None)

    def _entries(self, key_name: str, since_ms: int, end: str) -> Iterator[str]:
        """Newest first, from before the name `end`."""
        index = self.folder / key_name / layout.INDEX
        first, first_hour = layout.entry_name(since_ms), layout.hour_of(since_ms)
        last_hour = layout.hour_of(int(end[:13]))
        for hour in sorted(names_in(index), reverse=True):
            if first_hour <= hour <= last_hour:
                for name in sorted(names_in(index / hour), reverse=True):
                    if first <= name < end and layout.INDEX_ENTRY.fullmatch(name):
                        yield name


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
