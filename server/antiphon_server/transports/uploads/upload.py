"""One upload's way through the queue and its session."""

import asyncio
from collections.abc import Callable
from typing import BinaryIO

from antiphon_server.runtime.service import Service
from antiphon_server.session import limits
from antiphon_server.transports.uploads import decoding
from antiphon_server.transports.uploads.form import Options
from antiphon_server.transports.uploads.queue import POLL_S, Ticket, UploadQueue
from antiphon_server.transports.uploads.recording import Recording
from antiphon_server.transports.uploads.timeline import Timeline, session_settings

_TURN_AUDIO_S = 30
# Speech that is left unfinished keeps its place in the engine, so an upload that has to give way
# plays up to this much more in search of a pause.
_FINISHING_S = 30


class Upload:
    def __init__(self, service: Service, queue: UploadQueue, ticket: Ticket) -> None:
        self.timeline = Timeline()
        self._service = service
        self._queue = queue
        self._ticket = ticket
        self._has_session = False
        self._turn_began_s = self._unasked_until_s = 0.0

    async def fail_at_shutdown(self) -> None:
        """Raises `Unavailable`. Once there is a session, the server waits for that to end."""
        while True:
            fault = self._service.unhealthy()
            if fault and fault.code == "server_shutting_down" and not self._has_session:
                raise fault
            await asyncio.sleep(POLL_S)

    async def admit(self, file: BinaryIO) -> None:
        """Refuse a bad file, or wait for a good one's first turn."""
        await decoding.check(file, max_duration_s=limits.MAX_UPLOAD_S)
        await self._queue.wait_for_turn(self._ticket)

    def open_recording(self, options: Options) -> Recording:
        """The caller closes it. Raises `Unavailable`."""
        settings = session_settings(options, timed=options.is_timed)
        runner = self._service.open_session(settings, self._ticket.key_name, upload=True)
        self._has_session = True
        return Recording(runner, self.timeline)

    async def transcribe(
        self, recording: Recording, file: BinaryIO, on_text: Callable[[str], object]
    ) -> None:
        try:
            await recording.play(decoding.decode(file), on_text, lambda: self._give_way(recording))
        finally:
            # A slow reader of the answer holds up nobody.
            self._queue.step_aside(self._ticket)

    async def _give_way(self, recording: Recording) -> None:
        queue, played_s = self._queue, self.timeline.duration_s
        had_its_turn = queue.has_waiting and played_s - self._turn_began_s >= _TURN_AUDIO_S
        if not (had_its_turn or queue.is_in_the_way(self._ticket)):
            self._unasked_until_s = played_s
        elif not self.timeline.is_mid_speech or played_s - self._unasked_until_s >= _FINISHING_S:
            await recording.wait_for_text()
            await queue.wait_for_turn(self._ticket)
            self._turn_began_s = self._unasked_until_s = played_s
