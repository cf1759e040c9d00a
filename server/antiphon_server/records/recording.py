"""One process's recording: the thread that writes every call's record, and the one that expires."""

import asyncio
import contextlib
import logging
import os
import random
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from antiphon_engine.contract.engine import EngineInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_server.records import layout
from antiphon_server.records.expiry import Expiry
from antiphon_server.records.recorder import Fault, Recorder
from antiphon_server.records.store import RecordStore
from antiphon_server.records.writing.writer import NewRecord
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import ApiKey

log = logging.getLogger(__name__)

_T = TypeVar("_T")

opted_out_var = ContextVar("opted_out_of_record", default=False)
"""Whether the request in hand has `?record=0`, which serves the routes that take no session."""

_WRITE_EVERY_S = 1.0
_MIN_PAUSE_S = 0.02
_READ_S = 30.0
_CATCH_UP_S = 2.0
_LAST_WRITE_S = 10.0
# Behind a disk that is stuck, calls that have ended and readers would gather without end.
_MAX_RECORDERS = 4096


class Recording:
    """Its threads are daemons, so that a disk that is stuck cannot hold up the exit either."""

    def __init__(self, config: Config, count_fault: Callable[[Fault], None]) -> None:
        """Raises `StartupError`."""
        assert config.record
        folder = Path(config.record).expanduser().absolute()
        try:
            layout.make_folder(folder)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cause = "it is not a folder" if folder.is_file() else os.strerror(error.errno or 0)
            raise StartupError(f"Cannot use --record {folder}: {cause.lower()}.") from None
        self.store = RecordStore(folder)
        self._config = config
        hidden = (getattr(config, field.name) for field in fields(config) if not field.repr)
        self._secrets = [value for value in hidden if isinstance(value, str)]
        self._count_fault = count_fault
        self._expiry = Expiry(folder, config.record_days * 86_400, config.record_max_mb * 10**6)
        self._recorders: dict[str, Recorder] = {}
        self._waiting: deque[tuple[str, Future[None]]] = deque(maxlen=_MAX_RECORDERS)
        self._readers = ThreadPoolExecutor(2, "reading records")
        self._hurry = threading.Event()
        self._stop = threading.Event()
        self._writing = threading.Thread(target=self._write, name="records", daemon=True)

    def start(self) -> None:
        self._writing.start()
        threading.Thread(
            target=self._expiry.run, args=[self._stop], name="expiry", daemon=True
        ).start()

    def open(
        self, session_id: str, key: ApiKey, settings: SessionSettings, engine: EngineInfo
    ) -> Recorder | None:
        # An agent's client has no say in its settings.
        if settings.record is False or (opted_out_var.get() and not settings.agent):
            return None
        if len(self._recorders) >= _MAX_RECORDERS:
            self._count_fault("disk_slow")
            return None
        config = self._config
        new = NewRecord(
            folder=self.store.folder / key.name / session_id,
            started_at=round(time.time(), 3),
            settings=settings,
            engine=engine,
            masks_cards=config.record_cards == "masked",
            keys=(key.value, *self._secrets),
        )
        recorder = self._recorders[session_id] = Recorder(new, self._hurry, self._count_fault)
        return recorder

    async def read(self, read: Callable[[], _T]) -> _T:
        """On threads of its own, so that a slow disk takes none that a call needs.

        Raises `OSError`.
        """
        async with asyncio.timeout(_READ_S):
            return await asyncio.get_running_loop().run_in_executor(self._readers, read)

    async def catch_up(self, session_id: str = "", deadline_s: float = _CATCH_UP_S) -> None:
        """Wait for the records of calls that have just begun or ended, and for this session's."""
        if self._recorders:
            written: Future[None] = Future()
            self._waiting.append((session_id, written))
            self._hurry.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline_s):
                    await asyncio.wrap_future(written)

    async def aclose(self) -> None:
        """For when the sessions have ended."""
        await self.catch_up(deadline_s=_LAST_WRITE_S)
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._stop.set()
        self._hurry.set()

    def _write(self) -> None:
        """Each call keeps its own beat. To write them all at once would hold up the event loop."""
        due_s: dict[str, float] = {}
        while not self._stop.is_set():
            next_s = min(due_s.values(), default=time.monotonic() + _WRITE_EVERY_S)
            self._hurry.wait(max(_MIN_PAUSE_S, next_s - time.monotonic()))
            self._hurry.clear()
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            awaited, now_s = {session_id for session_id, _ in waiting}, time.monotonic()
            for session_id, recorder in self._recorders.copy().items():
                if session_id not in due_s:
                    due_s[session_id] = now_s + random.uniform(0, _WRITE_EVERY_S)
                if (late_s := now_s - due_s[session_id]) >= 0:
                    due_s[session_id] = now_s + _WRITE_EVERY_S - late_s % _WRITE_EVERY_S
                is_wanted = late_s >= 0 or recorder.is_urgent or session_id in awaited
                if is_wanted and not _write_safely(recorder):
                    del self._recorders[session_id], due_s[session_id]
            for _, written in waiting:
                if written.set_running_or_notify_cancel():
                    written.set_result(None)


def _write_safely(recorder: Recorder) -> bool:
    """One record's fault must not end the thread that writes them all."""
    try:
        return recorder.write()
    except Exception:
        log.exception("A recorder failed")
        return False
