"""The one way to transcribe a file: play it into an ordinary transcription session."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Protocol

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, encode
from antiphon_server.runtime.runner import SHUTDOWN
from antiphon_server.runtime.service import Unavailable
from antiphon_server.runtime.transport import Transport
from antiphon_server.session.commands import AppendAudio, CommitAudio
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded, SessionEvent
from antiphon_server.transports.uploads.timeline import Timeline


class RecordingRunner(Protocol):
    """What a recording needs of a `Runner`. The command line's stands for one across a socket."""

    @property
    def shutting_down(self) -> bool: ...
    def attach(self, transport: Transport) -> None: ...
    def submit(self, command: AppendAudio | CommitAudio) -> Awaitable[None]: ...
    def end(self, ending: SessionEnded) -> None: ...


class Recording:
    """A transport, for a session that has `session_settings`. It ends that session when done."""

    quiet_since_s = None

    def __init__(self, runner: RecordingRunner) -> None:
        self.timeline = Timeline(0)
        self._runner = runner
        self._samples = NO_SAMPLES
        self._all_taken = False
        self._may_start = asyncio.Event()
        self._finished = asyncio.Event()
        # Bounded by the recording's transcript. None ends it.
        self._news: asyncio.Queue[str | Unavailable | None] = asyncio.Queue()
        runner.attach(self)

    async def transcribe(self, samples: Pcm) -> AsyncIterator[str]:
        """The pieces of the text as they come. Raises `Unavailable` rather than leave a gap."""
        self.timeline, self._samples = Timeline(len(samples) / LISTEN_RATE_HZ), samples
        self._may_start.set()
        while (news := await self._news.get()) is not None:
            if isinstance(news, Unavailable):
                raise news
            yield news

    def close(self) -> None:
        self._samples = NO_SAMPLES
        self._finished.set()
        self._may_start.set()
        self._runner.end(SessionEnded("caller_left"))

    async def run(self) -> None:
        await self._may_start.wait()
        for start in range(0, len(self._samples), LISTEN_RATE_HZ):
            if self._finished.is_set():
                return
            second = self._samples[start : start + LISTEN_RATE_HZ]
            await self._runner.submit(AppendAudio(encode(second, "audio/pcm")))
        with contextlib.suppress(Refused):  # Turn detection may have left nothing to commit.
            await self._runner.submit(CommitAudio())
        self._all_taken = True
        if self._runner.shutting_down:
            self._fail("server_shutting_down", SHUTDOWN.reason)
        elif not self.timeline.open_turns:
            self._finish(None)
        await self._finished.wait()

    def on_event(self, event: SessionEvent) -> None:
        if self._finished.is_set():
            return
        try:
            if delta := self.timeline.follow(event):
                self._news.put_nowait(delta)
        except Refused as refusal:
            self._fail(refusal.code, refusal.message)
        if self._all_taken and not self.timeline.open_turns:
            self._finish(None)

    async def wait_for_room(self, *, for_reply: bool) -> None:
        """Text is small enough to keep, so a slow reader never holds a session."""

    def _fail(self, code: str, message: str) -> None:
        if self._runner.shutting_down:
            code, message = "server_shutting_down", SHUTDOWN.reason
        self._finish(Unavailable(code, message))

    def _finish(self, failure: Unavailable | None) -> None:
        self._news.put_nowait(failure)
        self.close()
