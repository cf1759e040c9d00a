"""The voice's side of a call: audio without a break, and each word once it has been played."""

from collections.abc import Callable

import pybase64

from antiphon_engine.audio import pcm
from antiphon_server.session import events
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.live.transcripts import Fragments
from antiphon_server.transports.media.player import PACKET_MS


class LiveOutput:
    def __init__(self, audio_format: AudioFormat, send: Callable[[Json], None]) -> None:
        self.position_ms = 0
        """The audio sent so far, silence included."""
        self._encoding = audio_format.type
        self._send = send
        self._fragments = Fragments("session.output_transcript.delta", send)
        self._word_starts_ms: dict[str, int] = {}
        """Where the next word began, for each reply that is playing."""

    def send_frame(self, samples: pcm.Pcm) -> None:
        audio = pybase64.b64encode_as_string(pcm.encode(samples, self._encoding))
        self._send({"type": "session.output_audio.delta", "delta": audio})
        self.position_ms += PACKET_MS

    def on_event(self, event: events.SessionEvent) -> None:
        match event:
            case events.PlaybackStarted(reply_id):
                self._word_starts_ms[reply_id] = self.position_ms - PACKET_MS
            case events.WordsPlayed(reply_id, text):
                start_ms = self._word_starts_ms.get(reply_id, self.position_ms)
                self._fragments.send(reply_id, text, start_ms, self.position_ms)
                if reply_id in self._word_starts_ms:
                    self._word_starts_ms[reply_id] = self.position_ms
            case events.PlaybackFinished(reply_id) | events.OutputCleared(reply_id):
                self._word_starts_ms.pop(reply_id, None)
