"""The stages of a caller's turn, and every legal move between them."""

from enum import Enum, auto


class TurnStage(Enum):
    IDLE = auto()
    UNCONFIRMED = auto()
    """Speech has begun. The engine hears it, and the client has not been told."""
    UNCONFIRMED_PAUSED = auto()
    UNCONFIRMED_ENDED = auto()
    """The engine has all of its audio, and its transcript will decide."""
    OPEN = auto()
    PAUSED = auto()
    """The recogniser has been asked for a draft."""
    ENDED = auto()
    """Its silence has run out, and it is about to be committed."""


class Trigger(Enum):
    AUDIO = auto()
    """Audio has come with no turn detection to sort it."""
    SPEECH = auto()
    PAUSE = auto()
    SILENCE = auto()
    CONFIRM = auto()
    DEFER = auto()
    DISMISS = auto()
    COMMIT = auto()
    CLEAR = auto()


TRANSITIONS: dict[TurnStage, dict[Trigger, TurnStage]] = {
    TurnStage.IDLE: {
        Trigger.AUDIO: TurnStage.OPEN,
        Trigger.SPEECH: TurnStage.UNCONFIRMED,
    },
    TurnStage.UNCONFIRMED: {
        Trigger.PAUSE: TurnStage.UNCONFIRMED_PAUSED,
        Trigger.CONFIRM: TurnStage.OPEN,
        Trigger.CLEAR: TurnStage.IDLE,
    },
    TurnStage.UNCONFIRMED_PAUSED: {
        Trigger.SPEECH: TurnStage.UNCONFIRMED,
        Trigger.SILENCE: TurnStage.UNCONFIRMED_ENDED,
        Trigger.CONFIRM: TurnStage.PAUSED,
        Trigger.CLEAR: TurnStage.IDLE,
    },
    TurnStage.UNCONFIRMED_ENDED: {
        Trigger.CONFIRM: TurnStage.ENDED,
        Trigger.DEFER: TurnStage.IDLE,
        Trigger.DISMISS: TurnStage.IDLE,
        Trigger.CLEAR: TurnStage.IDLE,
    },
    TurnStage.OPEN: {
        Trigger.PAUSE: TurnStage.PAUSED,
        Trigger.COMMIT: TurnStage.IDLE,
        Trigger.CLEAR: TurnStage.IDLE,
    },
    TurnStage.PAUSED: {
        Trigger.AUDIO: TurnStage.OPEN,
        Trigger.SPEECH: TurnStage.OPEN,
        Trigger.SILENCE: TurnStage.ENDED,
        Trigger.CLEAR: TurnStage.IDLE,
    },
    TurnStage.ENDED: {
        Trigger.COMMIT: TurnStage.IDLE,
    },
}


def _stages_that_take(trigger: Trigger) -> tuple[TurnStage, ...]:
    return tuple(stage for stage, moves in TRANSITIONS.items() if trigger in moves)


UNCONFIRMED_STAGES = _stages_that_take(Trigger.CONFIRM)
SPEAKING_STAGES = _stages_that_take(Trigger.PAUSE)
PAUSED_STAGES = _stages_that_take(Trigger.SILENCE)


class TurnState:
    """The stage of a session's current turn. Anyone may read it, and only `Turns` moves it."""

    def __init__(self) -> None:
        self._stage = TurnStage.IDLE

    @property
    def stage(self) -> TurnStage:
        return self._stage

    def move(self, trigger: Trigger) -> None:
        stage = TRANSITIONS[self._stage].get(trigger)
        if stage is None:
            raise RuntimeError(f"A turn that is {self._stage.name} cannot take {trigger.name}.")
        self._stage = stage
