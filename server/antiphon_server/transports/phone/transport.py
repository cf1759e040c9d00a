"""An answered call: the line's audio and keys go to a session, and its replies come back."""

import asyncio
import contextlib
import time
from typing import Protocol

from antiphon_server.runtime.racing import race
from antiphon_server.runtime.runner import SHUTDOWN, Runner
from antiphon_server.session import commands, events
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded, SessionEvent
from antiphon_server.setup.config import Timeouts
from antiphon_server.transports.media.player import LAST_SOUND_S
from antiphon_server.transports.phone.caller_audio import CallerAudio
from antiphon_server.transports.phone.line import Invitation, Key, Line, Mark, Received
from antiphon_server.transports.phone.playback import LinePlayback

_SILENCE_PROMPTS = 2
_MAX_WAITING_KEYS = 256


class CallControl(Protocol):
    """What only the carrier can do, once the socket has closed."""

    @property
    def can_transfer(self) -> bool: ...
    def transfer(self, uri: str) -> None: ...
    async def wait_for_carrier(self) -> None: ...


class PhoneTransport:
    """A session's side of a call. The task of the line's socket calls `take` and `speak`."""

    def __init__(
        self, runner: Runner, invitation: Invitation, timeouts: Timeouts, control: CallControl
    ) -> None:
        self.runner = runner
        self._timeouts = timeouts
        self._control = control
        self._audio = CallerAudio(invitation.format, invitation.max_gap_s)
        self._playback = LinePlayback(invitation.format, runner.report)
        self._keys: asyncio.Queue[commands.PressKey] = asyncio.Queue(_MAX_WAITING_KEYS)
        self._silences = 0
        self._stayed_silent = asyncio.Event()
        self._has_left = False
        self._started, self._ended = asyncio.Event(), asyncio.Event()
        self._now_s = asyncio.get_running_loop().time
        self.quiet_since_s = self._now_s()
        runner.attach(self)

    async def take(self, received: Received) -> None:
        """Take a message from the line. It waits only if the session is far behind."""
        self.quiet_since_s = self._now_s()
        match received:
            case bytes():
                await self._audio.put(received)
            case Mark():
                self._playback.on_mark(received)
            case Key(digit):
                await self._keys.put(commands.PressKey(digit, int(time.time())))

    async def has_started(self) -> bool:
        """Waits until the session takes commands. False if it has ended."""
        await self._started.wait()
        return self.runner.ending is None

    async def speak(self, line: Line) -> None:
        """Play replies on a line until the session has ended. Raises `LinkClosed`."""
        if self._has_left:
            self._has_left = False
            # Whatever was said to the empty line is out of date.
            await self.runner.submit(commands.ClearOutput())
            await self.runner.submit(commands.TransferFailed("nobody answered"))
        await race(self._play(line), self._wait_for_last_sound())

    async def run(self) -> None:
        submit = self.runner.submit
        await submit(commands.AttachPlayer())
        if silence_s := self._timeouts.silence_s:
            await submit(commands.WatchSilence(silence_s * 1000))
        if self._control.can_transfer:
            await submit(commands.AllowTransfer())
        await submit(commands.Greet())
        self._started.set()
        await race(
            self._listen(),
            self._audio.fill_gaps(),
            self._pass_on_keys(),
            self._hang_up_on_silence(),
            self._wait_for_last_sound(),
        )
        # A draining server stops when its last session has, and must first give the outcome.
        await self._control.wait_for_carrier()

    def on_event(self, event: SessionEvent) -> None:
        self._playback.on_event(event)
        match event:
            case events.IdleTimeout():
                self._silences += 1
                if self._silences > _SILENCE_PROMPTS:
                    self._stayed_silent.set()
            case events.KeyPressed() | events.SpeechStarted():
                self._silences = 0
            case events.TransferRequested():
                self._has_left = True
                self._control.transfer(event.uri)
            case SessionEnded():
                self._started.set()
                self._ended.set()

    async def wait_for_room(self, *, for_reply: bool) -> None:
        if for_reply:
            await self._playback.wait_for_room()

    async def _listen(self) -> None:
        while True:
            await self.runner.submit(commands.AppendAudio(await self._audio.take()))

    async def _pass_on_keys(self) -> None:
        wait_s = None
        while True:
            try:
                async with asyncio.timeout(wait_s):
                    key = await self._keys.get()
            except TimeoutError:
                await self.runner.submit(commands.EndKeys())
                wait_s = None
            else:
                await self.runner.submit(key)
                wait_s = self._timeouts.keypad_ms / 1000

    async def _play(self, line: Line) -> None:
        # Until audio comes from the caller there may be no path to them, and words would be lost.
        await self._audio.has_begun.wait()
        await self._playback.run(line)

    async def _hang_up_on_silence(self) -> None:
        await self._stayed_silent.wait()
        # Or the prompt that this silence has asked for would count as a failed reply.
        with contextlib.suppress(Refused):
            await self.runner.submit(commands.CancelResponse())
        self.runner.end(SessionEnded("idle", "The caller stayed silent."))

    async def _wait_for_last_sound(self) -> None:
        await self._ended.wait()
        if self.runner.ending is SHUTDOWN:
            await asyncio.sleep(LAST_SOUND_S)
