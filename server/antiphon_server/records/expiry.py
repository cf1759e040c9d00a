"""Deletes the oldest records, when they are past their age or all of them are past their size."""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from antiphon_server.records import layout
from antiphon_server.records.record import Record
from antiphon_server.records.store import names_in
from antiphon_server.setup.keys import KEY_NAME

log = logging.getLogger(__name__)

_LOCK = ".expiry.lock"
_MIN_PAUSE_S = 2.0
_MAX_PAUSE_S = 60.0
# Sweeping takes about this share of one core.
_DUTY = 0.01


class Expiry:
    def __init__(self, folder: Path, max_age_s: float, max_bytes: int) -> None:
        self._folder = folder
        self._max_age_s = max_age_s
        self._max_bytes = max_bytes
        self._sizes: dict[Path, tuple[int, int]] = {}
        """For each hour whose calls have all ended: its folder's mtime, and its records' size."""
        self._errors: list[OSError] = []

    def run(self, stop: threading.Event) -> None:
        """Of the processes that share the folder, only the one that holds the lock sweeps."""
        lock, pause_s = None, 0.0
        while not stop.wait(pause_s):
            began_s = time.monotonic()
            try:
                lock = layout.create_file(self._folder / _LOCK) if lock is None else lock
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if passed_over := self.sweep(time.time()):
                    raise passed_over[0]
            except BlockingIOError:
                pass
            except OSError as error:
                log.warning("Cannot delete some old call records: %s", error)
                began_s -= _MAX_PAUSE_S
            pause_s = min(max((time.monotonic() - began_s) / _DUTY, _MIN_PAUSE_S), _MAX_PAUSE_S)
        if lock is not None:
            os.close(lock)

    def sweep(self, now_s: float) -> list[OSError]:
        """Returns why anything was passed over. One such file must not keep all the others."""
        self._errors = []
        key_names = filter(KEY_NAME.fullmatch, names_in(self._folder))
        indexes = (self._folder / key_name / layout.INDEX for key_name in key_names)
        hours = [index / hour for index in indexes for hour in self._names_in(index)]
        self._sizes = {hour: self._sizes[hour] for hour in hours if hour in self._sizes}
        if sum(map(self._size_of, hours)) > self._max_bytes:
            self._drop_entries_without_records(hours)
        excess_bytes = sum(map(self._size_of, hours)) - self._max_bytes
        oldest_kept = layout.entry_name(max(0, round((now_s - self._max_age_s) * 1000)))
        for entry in self._oldest_first(hours):
            if excess_bytes <= 0 and entry.name >= oldest_kept:
                break
            with self._passing_over():
                excess_bytes -= _delete_unless_live(entry)
        last_hour = layout.hour_of(round(now_s - 3600) * 1000)
        for hour in hours:
            if hour.name < last_hour and self._sizes.get(hour, (0, 0))[1] == 0:
                with contextlib.suppress(OSError):
                    hour.rmdir()  # Only if it is empty.
        return self._errors

    @contextlib.contextmanager
    def _passing_over(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self._errors.append(error)

    def _names_in(self, folder: Path) -> list[str]:
        with self._passing_over():
            return names_in(folder)
        return []

    def _entries_in(self, hour: Path) -> list[Path]:
        return [hour / name for name in self._names_in(hour) if layout.INDEX_ENTRY.fullmatch(name)]

    def _oldest_first(self, hours: list[Path]) -> Iterator[Path]:
        """Across all keys."""
        for _, of_each_key in groupby(sorted(hours, key=_name_of), key=_name_of):
            entries = (entry for hour in of_each_key for entry in self._entries_in(hour))
            yield from sorted(entries, key=_name_of)

    def _size_of(self, hour: Path) -> int:
        changed_ns = hour.stat().st_mtime_ns
        if (known := self._sizes.get(hour)) and known[0] == changed_ns:
            return known[1]
        size_bytes = 0
        # A file system's clock is coarse, so a change just after this one may not move it.
        is_final = time.time_ns() - changed_ns > 10**9
        for record in map(_record_of, self._entries_in(hour)):
            with self._passing_over():
                is_final = is_final and not record.is_live()
                size_bytes += record.size_bytes()
        if is_final:
            self._sizes[hour] = changed_ns, size_bytes
        return size_bytes

    def _drop_entries_without_records(self, hours: list[Path]) -> None:
        """Records that were removed by hand must not count against those that are left."""
        folders = {hour.parents[1] for hour in hours}
        present = {folder: set(self._names_in(folder)) for folder in folders}
        for hour in hours:
            for name in self._names_in(hour):
                if name.partition("-")[2] in present[hour.parents[1]]:
                    continue
                with self._passing_over():
                    # Its call may have begun since the listing.
                    entry = hour / name
                    if layout.INDEX_ENTRY.fullmatch(name) and not _record_of(entry).folder.exists():
                        entry.unlink()


def _delete_unless_live(entry: Path) -> int:
    """Returns the bytes that it has freed."""
    record, size_bytes = _record_of(entry), 0
    with contextlib.suppress(FileNotFoundError):
        if record.is_live():
            return 0
        size_bytes = record.size_bytes()
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(record.folder)
    entry.unlink(missing_ok=True)
    return size_bytes


def _name_of(path: Path) -> str:
    return path.name


def _record_of(entry: Path) -> Record:
    return Record(entry.parents[2] / entry.name.partition("-")[2])
