"""What a record holds beside a session's events and commands. A class's name is its stored type."""

from dataclasses import dataclass
from typing import Self

from antiphon_engine.contract.engine import ReplyRequest


@dataclass(frozen=True, slots=True)
class TransportJoined:
    transport: str

    @classmethod
    def of(cls, transport: object) -> Self:
        """A transport goes by the name of its folder."""
        return cls(type(transport).__module__.rpartition(".")[0].rpartition(".")[2])


@dataclass(frozen=True, slots=True)
class ConnectionLost:
    """The caller's socket has gone, and the session waits for it to resume."""

    reason: str


@dataclass(frozen=True, slots=True)
class ConnectionResumed:
    pass


@dataclass(frozen=True, slots=True)
class EventRefused:
    """A client's event got an `error`."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class ModelAsked:
    response_id: str
    request: ReplyRequest


@dataclass(frozen=True, slots=True)
class ModelAnswered:
    """The language model's first output has come."""

    response_id: str
    request: ReplyRequest
    """As the model took it, which is without any history that did not fit."""
