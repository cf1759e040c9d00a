"""Builds a recording's timed transcript from the events of the session that it is played into."""

from collections.abc import Mapping
from dataclasses import dataclass

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_IDLE_AUDIO_S
from antiphon_server.transports.realtime.parsing import Json
from antiphon_server.transports.uploads.subtitles import TimedText

_SILENCE_MS = 500
_KEPT_SILENCE_MS = 100
# More sensitive than a call's, because here a false alarm interrupts nobody.
_THRESHOLD = 0.3


def audio_input(hints: Mapping[str, object]) -> Json:
    """The session's `audio.input`. `hints` are fields of its `transcription`."""
    detection = {"type": "server_vad", "threshold": _THRESHOLD, "silence_duration_ms": _SILENCE_MS}
    return {
        "format": {"type": "audio/pcm", "rate": LISTEN_RATE_HZ},
        "transcription": dict(hints),
        "turn_detection": detection,
    }


@dataclass(slots=True)
class _Turn:
    start_s: float
    end_s: float
    has_text: bool = False


class Timeline:
    """For a client that appends the whole recording, and then commits once."""

    def __init__(self, duration_s: float) -> None:
        self.duration_s = duration_s
        self.segments: list[TimedText] = []
        self.text = ""
        self._turns: dict[str, _Turn] = {}
        self._last_end_s = 0.0

    @property
    def open_turns(self) -> int:
        return len(self._turns)

    def follow(self, event: Json) -> str:
        """What a server event adds to `text`. Raises `Refused` rather than leave a gap."""
        match event["type"].rpartition(".")[2]:
            case "speech_started":
                start_s = event["audio_start_ms"] / 1000
                self._turns[event["item_id"]] = _Turn(start_s, self.duration_s)
            case "speech_stopped":
                self._stop(self._turn(event), event["audio_end_ms"])
            case "committed":
                self._turn(event)
            case "delta":
                return self._add_text(self._turn(event), event["delta"])
            case "completed":
                turn = self._turns.pop(event["item_id"])
                if turn.has_text:
                    text = event["transcript"].strip()
                    self.segments.append(TimedText(turn.start_s, turn.end_s, text))
            case "failed":
                error, start_s = event["error"], self._turn(event).start_s
                message = f"The speech at {start_s:.1f} s was not transcribed. {error['message']}"
                raise Refused(error["code"], message)
            case "error" if event["error"]["code"] != "input_audio_buffer_commit_empty":
                raise Refused(event["error"]["code"], event["error"]["message"])
        return ""

    def _turn(self, event: Json) -> _Turn:
        """A turn that had no `speech_started` is the idle audio that the commit took."""
        start_s = max(self._last_end_s, self.duration_s - MAX_IDLE_AUDIO_S)
        return self._turns.setdefault(event["item_id"], _Turn(start_s, self.duration_s))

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
