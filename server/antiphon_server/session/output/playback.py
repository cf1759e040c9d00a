"""How much of one spoken reply has been sent, played and heard."""

from enum import Enum, auto

from antiphon_server.session.output.spoken_text import SpokenText


class PlaybackStage(Enum):
    SENDING = auto()
    SENT = auto()
    """The reply has ended, and its audio may still be playing."""
    FINISHED = auto()
    """A player has reported all of it."""
    CUT = auto()


class Playback:
    """A reply's cursors, in ms of its audio. They never go back, and never pass what was sent."""

    def __init__(self, reply_id: str) -> None:
        self.reply_id = reply_id
        self.speech = SpokenText()
        self.stage = PlaybackStage.SENDING
        self.sent_ms = 0
        self.position_ms = 0.0
        """Where the session's `PlayoutClock` has got to. Only the clock moves it."""
        self.played_ms = 0
        self.committed_ms = 0
        """With `played_ms`, the client's own report, which outranks the clock."""
        self.is_truncated = False
        self.announced_chars = 0
        """The text that `WordsPlayed` events have carried."""
        self._is_reported = False

    @property
    def is_over(self) -> bool:
        return self.stage in (PlaybackStage.FINISHED, PlaybackStage.CUT)

    @property
    def heard_ms(self) -> int:
        """What the history counts as heard. A reply that nothing has stopped counts in full."""
        if self._is_reported:
            return self.committed_ms
        return round(self.position_ms) if self.stage is PlaybackStage.CUT else self.sent_ms

    def heard_text(self) -> str:
        return self.text_until(self.heard_ms)

    def text_until(self, at_ms: float, from_char: int = 0) -> str:
        """The words that have been said by a point in the audio."""
        if self.speech.complete and at_ms >= self.sent_ms:
            return self.speech.text[from_char:]
        return self.speech.text[from_char : self.speech.chars_until(at_ms)].rstrip()

    def acknowledge(self, played_ms: int, committed_ms: int) -> None:
        if self.is_truncated:
            return
        self._is_reported = True
        self.played_ms = max(self.played_ms, min(played_ms, self.sent_ms))
        self.committed_ms = max(self.committed_ms, min(committed_ms, self.played_ms))

    def truncate(self, end_ms: int) -> None:
        """A last report, which no later one can change."""
        self.acknowledge(end_ms, end_ms)
        self.is_truncated = True
