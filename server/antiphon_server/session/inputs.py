"""Everything that `Session.receive` takes: commands, engine events, and news from the runtime."""

from dataclasses import dataclass
from typing import TypeAlias

from antiphon_engine.contract.engine import EngineEvent
from antiphon_server.session.commands import Command
from antiphon_server.session.tools.port import ToolNews


@dataclass(frozen=True, slots=True)
class SpeechScores:
    """The probability of speech in each of the frames that `receive` last returned."""

    probabilities: list[float]


@dataclass(frozen=True, slots=True)
class VerdictDeadline:
    """The recogniser has taken too long over the words that input is waiting for."""


@dataclass(frozen=True, slots=True)
class InputStalled:
    """The caller's audio has stopped coming, so silence cannot end the open turn."""


@dataclass(frozen=True, slots=True)
class CallerLeft:
    """The caller has hung up. Words that were heard and held back still join the history."""


@dataclass(frozen=True, slots=True)
class Drain:
    """The server is shutting down, so no new turn may start."""

    commits_open_turn: bool = False


SessionInput: TypeAlias = (
    Command
    | EngineEvent
    | ToolNews
    | SpeechScores
    | VerdictDeadline
    | InputStalled
    | CallerLeft
    | Drain
)
