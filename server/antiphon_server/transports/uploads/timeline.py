"""Builds a recording's timed transcript from the events of the session that it is played into."""

from dataclasses import dataclass

from antiphon_engine.contract.engine import Failed
from antiphon_server.session import events
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_IDLE_AUDIO_S
from antiphon_server.session.settings import (
    Audio,
    AudioFormat,
    AudioInput,
    ServerVad,
    SessionSettings,
    Transcription,
)
from antiphon_server.transports.uploads.subtitles import TimedText

_SILENCE_MS = 500
_KEPT_SILENCE_MS = 100
# More sensitive than a call's, because here a false alarm interrupts nobody.
_THRESHOLD = 0.3


def session_settings(hints: Transcription) -> SessionSettings:
    detection = ServerVad(threshold=_THRESHOLD, silence_duration_ms=_SILENCE_MS)
    heard = AudioInput(
        format=AudioFormat(rate=16000), transcription=hints, turn_detection=detection
    )
    return SessionSettings(type="transcription", audio=Audio(input=heard))


@dataclass(slots=True)
class _Turn:
    start_s: float
    end_s: float
    has_text: bool = False


class Timeline:
    """For a caller that appends the whole recording, and then commits once."""

    def __init__(self, duration_s: float) -> None:
        self.duration_s = duration_s
        self.segments: list[TimedText] = []
        self.text = ""
        self.transcribed_s = 0.0
        self._turns: dict[str, _Turn] = {}
        self._last_end_s = 0.0

    @property
    def open_turns(self) -> int:
        return len(self._turns)

    def follow(self, event: events.SessionEvent) -> str:
        """What an event adds to `text`. Raises `Refused` rather than leave a gap."""
        match event:
            case events.SpeechStarted(item_id, start_ms):
                self._turns[item_id] = _Turn(start_ms / 1000, self.duration_s)
            case events.SpeechStopped(item_id, end_ms):
                self._stop(self._turn(item_id), end_ms)
            case events.Committed(item_id):
                self._turn(item_id)
            case events.TranscriptDelta(item_id, text):
                return self._add_text(self._turn(item_id), text)
            case events.TranscriptCompleted(item_id, text):
                turn = self._turns.pop(item_id)
                self.transcribed_s = turn.end_s
                if turn.has_text:
                    self.segments.append(TimedText(turn.start_s, turn.end_s, text.strip()))
            case events.TranscriptFailed(item_id, failure):
                where = f"The speech at {self._turn(item_id).start_s:.1f} s"
                raise Refused(failure.code, f"{where} was not transcribed. {failure.message}")
            case events.SessionEnded(reason=reason):
                raise Refused("session_closed", f"The transcription was cut short. {reason}")
            case Failed():
                raise Refused(event.code, event.message)
        return ""

    def _turn(self, item_id: str) -> _Turn:
        """A turn that had no `SpeechStarted` is the idle audio that the commit took."""
        start_s = max(self._last_end_s, self.duration_s - MAX_IDLE_AUDIO_S)
        return self._turns.setdefault(item_id, _Turn(start_s, self.duration_s))

    def _stop(self, turn: _Turn, end_ms: int) -> None:
        self._last_end_s = end_ms / 1000
        # A turn that the commit ended has no closing silence to take off.
        if end_ms + 1 < self.duration_s * 1000:
            turn.end_s = (end_ms - _SILENCE_MS + _KEPT_SILENCE_MS) / 1000

    def _add_text(self, turn: _Turn, delta: str) -> str:
        if not turn.has_text and (delta := delta.lstrip()):
            turn.has_text = True
            if self.text and not self.text[-1].isspace():
                delta = f" {delta}"
        self.text += delta
        return delta
