"""One upload's way through the queue and its sessions."""

import asyncio
from collections.abc import Callable
from typing import BinaryIO

from antiphon_engine.contract.priority import BACKGROUND
from antiphon_server.runtime.admission.upload_queue import POLL_S, Ticket, UploadQueue
from antiphon_server.runtime.service import Service
from antiphon_server.session import limits
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import naming
from antiphon_server.transports.uploads import decoding
from antiphon_server.transports.uploads.form import Options
from antiphon_server.transports.uploads.merging import MergedTranscript
from antiphon_server.transports.uploads.recording import Recording, RecordingRunner
from antiphon_server.transports.uploads.timeline import session_settings

_TURN_AUDIO_S = 30
# Speech that is left unfinished keeps its place in the engine, so an upload that has to give way
# plays up to this much more in search of a pause.
_FINISHING_S = 30


class Upload:
    def __init__(self, service: Service, queue: UploadQueue, ticket: Ticket) -> None:
        self.transcript = MergedTranscript()
        self._survey: decoding.Survey | None = None
        self._service = service
        self._queue = queue
        self._ticket = ticket
        self._has_session = False
        self._turn_began_s = self._unasked_until_s = 0.0

    async def fail_at_shutdown(self) -> None:
        """Wait for a shutdown that should fail this upload.

        Raises `Unavailable`. Once there is a session, the server waits for that to end.
        """
        while True:
            fault = self._service.unhealthy()
            if fault and fault.code == "server_shutting_down" and not self._has_session:
                raise fault
            await asyncio.sleep(POLL_S)

    async def admit(self, file: BinaryIO, options: Options) -> None:
        """Refuse a bad file, or wait for a good one's first turn."""
        async with self._queue.checking(self._ticket):
            self._survey = await decoding.survey(file, max_duration_s=limits.MAX_UPLOAD_S)
        if options.response_format == "diarized_json" and not self._survey.speakers.channels:
            message = (
                "Speakers are told apart only by channel, and this file does not have different "
                "speech on different channels. Ask for 'json' or 'verbose_json'."
            )
            raise Refused("invalid_value", message, "response_format")
        await self._queue.wait_for_turn(self._ticket)

    async def open_recording(self, options: Options) -> Recording:
        """Open the upload's first session. The caller closes it. Raises `Unavailable`."""

        async def open_runner() -> RecordingRunner:
            settings = naming(session_settings(options), options.ignored)
            return self._service.open_session(settings, self._ticket.key_name, BACKGROUND)

        recording = Recording(self.transcript, await open_runner(), open_runner)
        self._has_session = True
        return recording

    async def transcribe(
        self, recording: Recording, file: BinaryIO, on_progress: Callable[[str], object]
    ) -> None:
        try:
            audio = decoding.decode(file, self._survey)
            await recording.play(audio, on_progress, lambda: self._give_way(recording))
        finally:
            # A slow reader of the answer holds up nobody.
            self._queue.step_aside(self._ticket)

    async def _give_way(self, recording: Recording) -> None:
        queue, played_s = self._queue, self.transcript.duration_s
        had_its_turn = queue.has_waiting and played_s - self._turn_began_s >= _TURN_AUDIO_S
        if not (had_its_turn or queue.is_in_the_way(self._ticket)):
            self._unasked_until_s = played_s
        elif not self.transcript.is_mid_speech or played_s - self._unasked_until_s >= _FINISHING_S:
            await recording.wait_for_text()
            await queue.wait_for_turn(self._ticket)
            self._turn_began_s = self._unasked_until_s = played_s
