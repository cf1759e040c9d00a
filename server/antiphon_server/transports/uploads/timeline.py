"""Builds a track's timed transcript from the events of the session that it is played into."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.contract.details import NO_DETAILS, Gap, TranscriptDetails
from antiphon_engine.contract.engine import Failed
from antiphon_engine.text.spacing import separator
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
from antiphon_server.transports.uploads.cues import TimedText

_SILENCE_MS = 500
_KEPT_SILENCE_MS = 100
_SEGMENT_PAUSE_S = 0.5
# More sensitive than a call's, because here a false alarm interrupts nobody.
_THRESHOLD = 0.3
# A turn begins up to this long before the session announces it.
_ONSET_S = 1


def session_settings(hints: Transcription) -> SessionSettings:
    """The settings of a track's session.

    Words are timed whatever the format, since that is how tracks are merged.
    """
    hints = hints.model_copy(update={"from_file": True, "word_times": True})
    detection = ServerVad(threshold=_THRESHOLD, silence_duration_ms=_SILENCE_MS)
    heard = AudioInput(
        format=AudioFormat(rate=16000), transcription=hints, turn_detection=detection
    )
    return SessionSettings(type="transcription", audio=Audio(input=heard))


@dataclass(slots=True)
class _OpenTurn:
    start_s: float
    end_s: float | None = None
    committed: bool = False
    text: str = ""


class Timeline:
    """One track's timed transcript.

    For a caller that appends the whole track, and then commits once.

    The session's clock starts with the track. What is read from here is on the recording's.
    """

    def __init__(self, start_s: float = 0.0) -> None:
        self.channel: int | None = None
        self.segments: list[TimedText] = []
        self.gaps: list[Gap] = []
        self.warnings: dict[str, None] = {}
        self._start_s = start_s
        self._last_text = ""
        self._examined_s = 0.0
        self._samples = 0
        self._audio_ended = False
        self._turns: dict[str, _OpenTurn] = {}
        self._last_end_s = 0.0

    @property
    def duration_s(self) -> float:
        """The length of the track's audio so far."""
        return self._samples / LISTEN_RATE_HZ

    @property
    def is_mid_speech(self) -> bool:
        return any(not turn.committed for turn in self._turns.values())

    @property
    def awaits_text(self) -> bool:
        return any(turn.committed for turn in self._turns.values())

    @property
    def is_mid_text(self) -> bool:
        return any(turn.text for turn in self._turns.values())

    @property
    def settled_s(self) -> float:
        """No segment that is still to come starts before this."""
        starts_s = (turn.start_s for turn in self._turns.values())
        return self._start_s + min(starts_s, default=max(0, self._examined_s - _ONSET_S))

    def segment(self, index: int) -> TimedText:
        """One segment with the track's channel, which a pipe may reveal only later."""
        return replace(self.segments[index], channel=self.channel)

    def note_examined(self) -> None:
        """The session has given its events for all the audio so far."""
        self._examined_s = self.duration_s

    def add_audio(self, samples: int) -> None:
        self._samples += samples

    def end_audio(self) -> None:
        self._audio_ended = True

    def cut_short(self) -> None:
        """Make segments of the turns whose text was still coming."""
        for item_id, turn in list(self._turns.items()):
            self._complete(item_id, turn.text, NO_DETAILS)

    def follow(self, event: events.SessionEvent) -> str:
        """What an event adds to the text. Raises `Refused` rather than leave a gap."""
        match event:
            case events.SpeechStarted(item_id, start_ms):
                self._turns[item_id] = _OpenTurn(start_ms / 1000)
            case events.SpeechStopped(item_id, end_ms):
                self._stop(self._turn(item_id), end_ms)
            case events.Committed(item_id):
                self._turn(item_id).committed = True
            case events.TranscriptDelta(item_id, text):
                return self._add_text(self._turn(item_id), text)
            case events.TranscriptCompleted(item_id, text):
                self._complete(item_id, text, event.details)
            case events.TranscriptFailed(item_id, failure):
                where = f"The speech at {self._start_s + self._turn(item_id).start_s:.1f} s"
                raise Refused(failure.code, f"{where} was not transcribed. {failure.message}")
            case events.FieldsIgnored(reasons):
                for path, reason in reasons:
                    self.warnings[f"'{path.rpartition('.')[2]}' had no effect: {reason}."] = None
            case events.SessionEnded(reason=reason):
                raise Refused("session_closed", f"The transcription was cut short. {reason}")
            case Failed():
                raise Refused(event.code, event.message)
        return ""

    def _turn(self, item_id: str) -> _OpenTurn:
        """The open turn with this id.

        A turn that had no `SpeechStarted` is the idle audio that the commit took.
        """
        start_s = max(self._last_end_s, self.duration_s - MAX_IDLE_AUDIO_S)
        return self._turns.setdefault(item_id, _OpenTurn(start_s))

    def _stop(self, turn: _OpenTurn, end_ms: int) -> None:
        self._last_end_s = end_ms / 1000
        # A turn that the commit ended has no closing silence to take off.
        if not self._audio_ended or end_ms + 1 < self.duration_s * 1000:
            turn.end_s = (end_ms - _SILENCE_MS + _KEPT_SILENCE_MS) / 1000

    def _add_text(self, turn: _OpenTurn, delta: str) -> str:
        begins = not turn.text
        turn.text += delta.lstrip() if begins else delta
        if begins:
            delta = separator(self._last_text, turn.text) + turn.text
        self._last_text = turn.text or self._last_text
        return delta

    def _complete(self, item_id: str, text: str, details: TranscriptDetails) -> None:
        turn, details = self._turns.pop(item_id), details.later_by(self._start_s)
        self._examined_s = max(self._examined_s, turn.end_s or 0)
        start_s = self._start_s + turn.start_s
        end_s = self._start_s + (self.duration_s if turn.end_s is None else turn.end_s)
        self.gaps += details.gaps
        self.warnings |= dict.fromkeys(details.warnings)
        if turn.text:
            self.segments += _split_at_pauses(TimedText(start_s, end_s, text.strip(), details))


def _split_at_pauses(turn: TimedText) -> Iterator[TimedText]:
    """Cut a turn into segments.

    Word times show the pauses that noise or music hid from turn detection.
    """
    words = turn.details.words
    if not words:
        yield turn
        return
    cuts = [
        i for i in range(1, len(words)) if words[i].start_s - words[i - 1].end_s > _SEGMENT_PAUSE_S
    ]
    for first, after in itertools.pairwise([0, *cuts, len(words)]):
        part = words[first:after]
        start_s = part[0].start_s if first else min(turn.start_s, part[0].start_s)
        end_s = part[-1].end_s if after < len(words) else max(turn.end_s, part[-1].end_s)
        text = "".join(word.text for word in part).strip()
        yield TimedText(start_s, end_s, text, replace(turn.details, words=part))
