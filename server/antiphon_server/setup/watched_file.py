"""A settings file that is read again whenever it changes, but never while it is half written."""

import asyncio
import fcntl
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 4 << 20
_POLL_S = 0.5
# How long a file must stay the same if its end seems to be missing, and if it is open for writing.
# The second has a bound because a network disk may say "open" of a file that is not.
_SETTLE_CUT_SHORT_S = 5.0
_SETTLE_OPEN_S = 60.0


class _Snapshot(NamedTuple):
    content: bytes = b""
    fault: str = ""
    """Why it could not be read."""
    has_writer: bool = False


class WatchedFile(Generic[T]):
    """A file that is read again after each edit.

    Polls, because that also sees a swapped link and a network disk.
    """

    def __init__(
        self,
        path: Path,
        parse: Callable[[bytes], T],
        may_be_cut_short: Callable[[T, T], bool] = lambda _old, _new: False,
    ) -> None:
        """`parse` runs in a thread, and raises `ValueError` with words that are fit for the log.

        `may_be_cut_short` takes the old and the new value. It covers a program that writes the
        file in several goes, and closes it between them.
        """
        self.path = path
        self.is_broken = False
        """The file cannot be used as it stands, so the last good value holds."""
        self._parse = parse
        self._may_be_cut_short = may_be_cut_short
        self._used = _Snapshot(fault="it has not been read")
        self._sees_writers = True
        self._value: T | None = None

    def load(self) -> T:
        """The first value. Raises `ValueError`."""
        self._used = _read(self.path)
        # Some network disks always report a writer, and then the report means nothing.
        self._sees_writers = not self._used.has_writer
        self._value = value = self._parsed(self._used)
        return value

    async def follow(self, apply: Callable[[T], object]) -> None:
        """Give `apply` the value after each good edit, until this is cancelled.

        Without a `load` before it, the file as it stands counts as the first edit.
        """
        now_s = asyncio.get_running_loop().time
        latest, since_s = self._used, now_s()
        while True:
            await asyncio.sleep(_POLL_S)
            before, latest = latest, await asyncio.to_thread(_read, self.path)
            if latest != before:
                since_s = now_s()
            elif (latest.content, latest.fault) != (self._used.content, self._used.fault):
                await self._consider(latest, now_s() - since_s, apply)

    async def _consider(self, edit: _Snapshot, age_s: float, apply: Callable[[T], object]) -> None:
        if edit.has_writer and self._sees_writers and age_s < _SETTLE_OPEN_S:
            return
        try:
            if not (edit.fault or edit.content.decode("utf-8-sig", "ignore").strip()):
                raise ValueError("it is empty")
            value = await asyncio.to_thread(self._parsed, edit)
            is_fresh = age_s < _SETTLE_CUT_SHORT_S
            if is_fresh and self._value is not None and self._may_be_cut_short(self._value, value):
                return
            apply(value)
        except Exception as error:
            self.is_broken, is_expected = True, isinstance(error, ValueError)
            cause = error if is_expected else type(error).__name__
            outcome = "" if self._value is None else " Its last good content still holds."
            log.error("%s%s", cannot_use(self.path, cause), outcome, exc_info=not is_expected)
        else:
            self.is_broken, self._value = False, value
        self._used = edit

    def _parsed(self, snapshot: _Snapshot) -> T:
        if snapshot.fault:
            raise ValueError(snapshot.fault)
        try:
            return self._parse(snapshot.content)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def cannot_use(path: Path, cause: object) -> str:
    sentence = f"Cannot use {path}: {cause}"
    return sentence if sentence.endswith((".", "?")) else f"{sentence}."


def _read(path: Path) -> _Snapshot:
    try:
        with path.open("rb") as file:
            has_writer = _has_writer(file.fileno())
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        return _Snapshot(fault=str(error.strerror).lower())
    if len(content) > MAX_BYTES:
        return _Snapshot(fault=f"it is larger than {MAX_BYTES >> 20} MiB")
    return _Snapshot(content, has_writer=has_writer)


def _has_writer(fd: int) -> bool:
    """Whether a program has the file open for writing.

    Linux refuses a read lease on a file that is open for writing. Only its owner may ask.
    """
    if sys.platform == "linux":
        try:
            # A writer that arrives during the lease raises a signal, and the default one kills.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
