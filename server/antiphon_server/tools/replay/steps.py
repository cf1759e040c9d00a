"""What a scenario is made of."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.client import Event
from antiphon_server.tools.replay.wording import Wording

RATE_HZ = 24_000


@dataclass(frozen=True, slots=True)
class Say:
    samples: Pcm


@dataclass(frozen=True, slots=True)
class PauseStep:
    duration_s: float


@dataclass(frozen=True, slots=True)
class Wait:
    duration_s: float


@dataclass(frozen=True, slots=True)
class Send:
    event: Event


@dataclass(frozen=True, slots=True)
class Play:
    until_ms: int | None
    """None plays the whole reply."""


@dataclass(frozen=True, slots=True)
class Disconnect:
    duration_s: float


@dataclass(frozen=True, slots=True)
class ExpectTranscript:
    wording: Wording


@dataclass(frozen=True, slots=True)
class ExpectSpeaking:
    pass


@dataclass(frozen=True, slots=True)
class ExpectReply:
    wording: Wording
    status: str = "completed"
    output_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ExpectListening:
    pass


@dataclass(frozen=True, slots=True)
class ExpectHeard:
    wording: Wording


@dataclass(frozen=True, slots=True)
class ExpectEvent:
    pattern: Event


Expectation: TypeAlias = (
    ExpectTranscript | ExpectSpeaking | ExpectReply | ExpectListening | ExpectHeard | ExpectEvent
)
Action: TypeAlias = Say | PauseStep | Wait | Send | Play | Disconnect


@dataclass(frozen=True, slots=True)
class Step:
    line: int
    name: str
    on_model: Action | Expectation
    on_simulator: Action | Expectation


@dataclass(frozen=True, slots=True)
class Scenario:
    path: Path
    steps: list[Step]
    timeout_s: float
    settings: Event = field(default_factory=dict)
    settings_line: int = 0
