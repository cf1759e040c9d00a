"""The one way to transcribe a file: play it into an ordinary transcription session."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, encode
from antiphon_server.runtime.racing import race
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

    def __init__(self, runner: RecordingRunner, timeline: Timeline) -> None:
        self._runner = runner
        self._timeline = timeline
        self._on_text: Callable[[str], object] = lambda _: None
        self._failure: Refused | None = None
        self._started = asyncio.Event()
        self._progressed = asyncio.Event()
        self._closed = asyncio.Event()
        runner.attach(self)

    async def play(
        self,
        audio: AsyncGenerator[Pcm],
        on_text: Callable[[str], object],
        before_append: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Fill the timeline. Raises `Refused` rather than leave a gap in it."""
        self._on_text = on_text
        with contextlib.closing(self):
            await race(self._feed(audio, before_append), self._closed.wait())
        if self._failure:
            raise self._failure

    async def wait_for_text(self) -> None:
        """Until every turn that has ended has its transcript."""
        while self._timeline.awaits_text:
            self._progressed.clear()
            await self._progressed.wait()

    def close(self) -> None:
        self._closed.set()
        self._runner.end(SessionEnded("caller_left"))

    async def run(self) -> None:
        self._started.set()
        await self._closed.wait()

    def on_event(self, event: SessionEvent) -> None:
        if self._closed.is_set():
            return
        self._progressed.set()
        try:
            if delta := self._timeline.follow(event):
                self._on_text(delta)
        except Refused as refusal:
            self._fail(refusal.code, refusal.message)

    async def wait_for_room(self, *, for_reply: bool) -> None:
        """Text is small enough to keep, so a slow reader never holds a session."""

    async def _feed(
        self, audio: AsyncGenerator[Pcm], before_append: Callable[[], Awaitable[None]] | None
    ) -> None:
        await self._started.wait()
        damage = None
        try:
            async with contextlib.aclosing(audio):
                async for samples in audio:
                    for start in range(0, len(samples), LISTEN_RATE_HZ):
                        if before_append:
                            await before_append()
                        second = samples[start : start + LISTEN_RATE_HZ]
                        self._timeline.add_audio(len(second))
                        await self._runner.submit(AppendAudio(encode(second, "audio/pcm")))
        except Refused as refusal:
            damage = refusal  # A pipe may break off, and what came before is still wanted.
        self._timeline.end_audio()
        with contextlib.suppress(Refused):  # Turn detection may have left nothing to commit.
            await self._runner.submit(CommitAudio())
        if self._runner.shutting_down:
            self._fail("server_shutting_down", SHUTDOWN.reason)
        await self.wait_for_text()
        self._failure = self._failure or damage
        self.close()

    def _fail(self, code: str, message: str) -> None:
        if self._runner.shutting_down:
            code, message = "server_shutting_down", SHUTDOWN.reason
        self._failure = self._failure or Unavailable(code, message)
        self.close()
