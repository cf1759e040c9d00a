"""The voice's side of a call: audio without a break, and the words of it that were played."""

from collections.abc import Callable

import pybase64

from antiphon_engine.audio import pcm
from antiphon_server.session import events
from antiphon_server.session.commands import AcknowledgePlayback
from antiphon_server.session.items import MessageItem
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.live.transcripts import OutputTranscript
from antiphon_server.transports.media.player import FRAME_MS, RealtimePlayer


class Player:
    def __init__(self, audio_format: AudioFormat, send: Callable[[Json], None]) -> None:
        self.position_ms = 0
        """The audio sent so far, silence included."""
        self._encoding = audio_format.type
        self._send = send
        self._pacer = RealtimePlayer(audio_format.rate_hz)
        self.wait_for_room = self._pacer.wait_for_room
        self._transcript = OutputTranscript(send)
        self._ended_reply_ids: list[str] = []

    @property
    def is_finishing(self) -> bool:
        """A reply that has ended still has audio or words to go."""
        return bool(self._ended_reply_ids)

    def on_event(self, event: events.SessionEvent) -> None:
        match event:
            case events.PartAdded(events.Output(item=MessageItem(playback=playback))) if playback:
                self._transcript.begin_reply(playback)
            case events.AudioDelta(output, audio):
                self._pacer.add(output.response_id, pcm.decode(audio, "audio/pcm"))
            case events.ResponseDone(response):
                self._ended_reply_ids.append(response.id)

    def stop(self) -> list[AcknowledgePlayback]:
        """Drop what has not been played, and return the commands that tell the session so."""
        played = self._pacer.clear()
        for reply_id in played:
            self._transcript.forget(reply_id)
        return [AcknowledgePlayback(reply_id, ms, ms) for reply_id, ms in played.items()]

    async def play_frame(self) -> None:
        frame = await self._pacer.next_frame()
        audio = pybase64.b64encode_as_string(pcm.encode(frame.samples, self._encoding))
        self._send({"type": "session.output_audio.delta", "delta": audio})
        start_ms, self.position_ms = self.position_ms, self.position_ms + FRAME_MS
        if frame.reply_id:
            played_ms = self._pacer.played_ms(frame.reply_id)
            self._transcript.advance(frame.reply_id, played_ms, start_ms, self.position_ms)
        while self._ended_reply_ids and not self._pacer.holds(self._ended_reply_ids[0]):
            reply_id = self._ended_reply_ids.pop(0)
            self._pacer.forget(reply_id)
            self._transcript.finish(reply_id, self.position_ms)
