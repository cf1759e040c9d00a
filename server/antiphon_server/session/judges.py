"""The two judgements that a session asks for: has the turn ended, and does this speech interrupt.

`turn_taking/` implements them, and `setup/` chooses which. Each session has judges of its own.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.session.input.stage import TurnStage
from antiphon_server.session.settings import AudioInput


class Sound(Enum):
    """What one frame of the microphone holds."""

    SPEECH = auto()
    FAINT = auto()
    """Too unlike speech to start a turn, and too like it to start a pause."""
    SILENCE = auto()
    ECHO = auto()
    SUSPECTED_ECHO = auto()
    """It resembles the reply, on a line where no echo has been found."""
    BACKGROUND = auto()
    """A voice far quieter than the caller's."""


@dataclass(frozen=True, slots=True)
class Waits:
    """Lengths of silence after a turn's last speech."""

    pause_ms: int
    """The recogniser is asked for a draft. Later silence is held back from it."""
    finished_ms: int
    """The turn ends, if its draft sounds finished."""
    unfinished_ms: int
    """The turn ends in any case."""
    trailing_ms: int | None = None
    """The most that counts as part of the turn, where that is less than was waited for."""


class EndOfTurnJudge(Protocol):
    """Decides how much silence ends a turn."""

    def configure(self, settings: AudioInput) -> None: ...

    def restart(self) -> None:
        """Forget the turn, which is over."""

    def screen(self, frame: Pcm, sound: Sound) -> Sound:
        """Take every frame in order, and say if its voice should neither start nor hold a turn."""

    def hear(self, frame: Pcm) -> None:
        """Take a frame of the turn's speech."""

    def waits(self, turn_samples: int) -> Waits: ...

    def sounds_finished(self, draft: str, last_reply: str) -> bool: ...


class Outcome(Enum):
    INTERRUPT = auto()
    DEFER = auto()
    """The reply goes on, and the turn is delivered once it has played."""
    DISMISS = auto()
    """The reply goes on, and the sound joins no turn."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """What becomes of speech over a reply, and why, in words for an operator."""

    outcome: Outcome
    reason: str


@dataclass(frozen=True, slots=True)
class ReplyPlace:
    """The text of the replies that are playing, split at the word that the caller is hearing."""

    played: str
    unplayed: str


class OverlapJudge(Protocol):
    """Decides whether speech over a reply interrupts it."""

    def add_reply_audio(self, samples: Pcm) -> None: ...

    def stop_reply(self) -> None:
        """The client is being told to stop playing."""

    def forget_reply(self) -> None:
        """The reply ended too long ago for any of it to come back."""

    def restart(self) -> None:
        """Forget the turn, which is over."""

    def hear(self, frame: Pcm, sound: Sound, stage: TurnStage) -> Sound:
        """Take every frame in order, and say if it is an echo."""

    def judge_onset(self, *, over_reply: bool) -> Verdict | None:
        """Speech has begun. None leaves its turn unconfirmed."""

    def judge_length(self) -> Verdict | None:
        """Asked after each frame of an unconfirmed turn. Given drafts, its words then decide."""

    def judge_words(self, text: str, *, over_reply: bool) -> Verdict:
        """Asked at each draft of an unconfirmed turn, and at its transcript."""

    @property
    def pause_ms(self) -> int:
        """The silence after which an unconfirmed turn's words are wanted."""

    def expects_backchannel(self, place: ReplyPlace) -> bool:
        """Whether the recogniser should lean towards a hum or an assent."""

    def is_answer(self, place: ReplyPlace) -> bool:
        """Whether an assent at this place answers the reply, and so is to be answered itself."""

    def was_false_stop(self, text: str, place: ReplyPlace) -> bool:
        """Whether speech that interrupted has proved, by its words, not to be meant."""


@dataclass(frozen=True, slots=True)
class Judges:
    end_of_turn: EndOfTurnJudge
    overlap: OverlapJudge
