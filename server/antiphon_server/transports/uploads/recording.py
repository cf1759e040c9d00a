"""The one way to transcribe a file: play each track into an ordinary transcription session."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol

from antiphon_engine.audio.files.channels import TrackAudio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, encode
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.runner import SHUTDOWN
from antiphon_server.runtime.transport import Transport
from antiphon_server.session.commands import AppendAudio, CommitAudio
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded, SessionEvent
from antiphon_server.transports.uploads.merging import MergedTranscript
from antiphon_server.transports.uploads.timeline import Timeline


class RecordingRunner(Protocol):
    """What a recording needs of a `Runner`. The command line's stands for one across a socket."""

    @property
    def shutting_down(self) -> bool: ...
    def attach(self, transport: Transport) -> None: ...
    def submit(self, command: AppendAudio | CommitAudio) -> Awaitable[None]: ...
    def catch_up(self) -> Awaitable[None]: ...
    def end(self, ending: SessionEnded) -> None: ...


class _Track:
    """The transport of one track's session."""

    quiet_since_s = None

    def __init__(
        self,
        runner: RecordingRunner,
        timeline: Timeline,
        follow: Callable[["_Track", SessionEvent], None],
    ) -> None:
        self.runner = runner
        self.timeline = timeline
        self._follow = follow
        self._started = asyncio.Event()
        self._closed = asyncio.Event()
        runner.attach(self)

    async def append(self, samples: Pcm) -> None:
        await self._started.wait()
        self.timeline.add_audio(len(samples))
        await self.runner.submit(AppendAudio(encode(samples, "audio/pcm")))

    async def commit(self) -> None:
        await self._started.wait()
        self.timeline.end_audio()
        with contextlib.suppress(Refused):  # Turn detection may have left nothing to commit.
            await self.runner.submit(CommitAudio())

    def close(self) -> None:
        self._closed.set()
        self.runner.end(SessionEnded("caller_left"))

    async def run(self) -> None:
        self._started.set()
        await self._closed.wait()

    def on_event(self, event: SessionEvent) -> None:
        if not self._closed.is_set():
            self._follow(self, event)

    async def wait_for_room(self, *, for_reply: bool) -> None:
        """Never waits. Text is small enough to keep, so a slow reader never holds a session."""


class Recording:
    """Plays a file's tracks side by side, and ends their sessions when done.

    `runner` is the first track's session, and `open_runner` gives one for each further track.
    All must have `session_settings`.
    """

    def __init__(
        self,
        transcript: MergedTranscript,
        runner: RecordingRunner,
        open_runner: Callable[[], Awaitable[RecordingRunner]],
    ) -> None:
        self._transcript = transcript
        self._open_runner = open_runner
        self._on_progress: Callable[[str], object] = lambda _: None
        self._failure: Exception | None = None
        self._progressed = asyncio.Event()
        self._closed = asyncio.Event()
        self._tracks = [_Track(runner, transcript.timelines[0], self._follow)]

    async def play(
        self,
        audio: AsyncGenerator[list[TrackAudio]],
        on_progress: Callable[[str], object],
        before_append: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Fill the transcript. Raises `Refused` rather than leave a gap in it.

        `on_progress` gets what each change adds to the text, which may be nothing.
        """
        self._on_progress = on_progress
        with contextlib.closing(self):
            await race(self._feed(audio, before_append), self._closed.wait())
        if self._failure:
            raise self._failure
        on_progress(self._transcript.finish())

    async def wait_for_text(self) -> None:
        """Wait until every turn that has ended has its transcript."""
        while self._transcript.awaits_text:
            self._progressed.clear()
            await self._progressed.wait()

    def close(self) -> None:
        self._closed.set()
        for track in self._tracks:
            track.close()

    def _follow(self, track: _Track, event: SessionEvent) -> None:
        self._progressed.set()
        try:
            delta = track.timeline.follow(event)
            self._on_progress(self._transcript.advance(track.timeline, delta))
        except Refused as refusal:
            self._fail(refusal.code, refusal.message)
        except Exception as error:  # The listener's, such as a full disk. `play` raises it.
            self._failure = self._failure or error
            self.close()

    async def _feed(
        self,
        audio: AsyncGenerator[list[TrackAudio]],
        before_append: Callable[[], Awaitable[None]] | None,
    ) -> None:
        damage = None
        try:
            async with contextlib.aclosing(audio):
                async for step in audio:
                    await self._play_step(step, before_append)
        except Refused as refusal:
            damage = refusal  # A pipe may break off, and what came before is still wanted.
        for track in self._tracks:
            await track.commit()
        if self._is_shutting_down:
            self._fail("server_shutting_down", SHUTDOWN.reason)
        await self.wait_for_text()
        self._failure = self._failure or damage
        self.close()

    async def _play_step(
        self, step: list[TrackAudio], before_append: Callable[[], Awaitable[None]] | None
    ) -> None:
        while len(self._tracks) < len(step):
            runner, timeline = await self._open_runner(), Timeline(self._transcript.duration_s)
            self._tracks.append(_Track(runner, timeline, self._follow))
            self._transcript.timelines.append(timeline)
        for start in range(0, len(step[0].samples), LISTEN_RATE_HZ):
            if before_append:
                await before_append()
            for track, audio in zip(self._tracks, step, strict=True):
                track.timeline.channel = audio.channel
                await track.append(audio.samples[start : start + LISTEN_RATE_HZ])
        # A lone track's text waits for no other, so it is spared the round trip.
        for track in self._tracks if len(self._tracks) > 1 else ():
            await track.runner.catch_up()
            track.timeline.note_examined()
            self._on_progress(self._transcript.advance(track.timeline))

    @property
    def _is_shutting_down(self) -> bool:
        return any(track.runner.shutting_down for track in self._tracks)

    def _fail(self, code: str, message: str) -> None:
        if self._is_shutting_down:
            code, message = "server_shutting_down", SHUTDOWN.reason
        self._failure = self._failure or Unavailable(code, message)
        self.close()
