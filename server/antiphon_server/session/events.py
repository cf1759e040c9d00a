"""What a session tells its client. Items and responses change, so render an event at once."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from antiphon_engine.contract.details import NO_DETAILS, TranscriptDetails
from antiphon_engine.contract.engine import Failed
from antiphon_server.session.items import CallItem, Item, MessageItem
from antiphon_server.session.output.playback import Playback
from antiphon_server.session.response import Response
from antiphon_server.session.settings import SessionSettings


@dataclass(frozen=True, slots=True)
class SessionUpdated:
    session_id: str
    settings: SessionSettings


@dataclass(frozen=True, slots=True)
class SpeechStarted:
    item_id: str
    audio_start_ms: int
    reason: str = ""
    """Why the speech was taken for a turn, in words for an operator."""


@dataclass(frozen=True, slots=True)
class OverlapStarted:
    """A sound over a reply. `SpeechStarted`, `OverlapDismissed` or `Cleared` will follow."""

    audio_start_ms: int


@dataclass(frozen=True, slots=True)
class OverlapDismissed:
    """The sound was not meant to interrupt, and joins no turn."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class SpeechStopped:
    item_id: str
    audio_end_ms: int


@dataclass(frozen=True, slots=True)
class IdleTimeout:
    item_id: str
    audio_start_ms: int
    audio_end_ms: int


@dataclass(frozen=True, slots=True)
class Committed:
    item_id: str
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class Cleared:
    pass


@dataclass(frozen=True, slots=True)
class TranscriptDelta:
    item_id: str
    text: str
    content_index: int = 0


@dataclass(frozen=True, slots=True)
class TranscriptCompleted:
    item_id: str
    text: str
    audio_s: float
    content_index: int = 0
    waited_s: float = 0.0
    """Since the commit."""
    wanted: bool = True
    """False where the client has turned transcripts off, and so is not told."""
    details: TranscriptDetails = NO_DETAILS
    """Times are on the session's audio clock, or count from the start of an item sent whole."""


@dataclass(frozen=True, slots=True)
class TranscriptFailed:
    item_id: str
    failure: Failed
    content_index: int = 0


@dataclass(frozen=True, slots=True)
class ItemAdded:
    item: Item
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class ItemDone:
    item: Item
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class ItemRetrieved:
    item: Item


@dataclass(frozen=True, slots=True)
class ItemDeleted:
    item_id: str


@dataclass(frozen=True, slots=True)
class ItemTruncated:
    item_id: str
    audio_end_ms: int


@dataclass(frozen=True, slots=True)
class ResponseCreated:
    response: Response


@dataclass(frozen=True, slots=True)
class ResponseDone:
    response: Response


@dataclass(frozen=True, slots=True)
class ModelListened:
    """The model chose silence."""


@dataclass(frozen=True, slots=True)
class Output:
    """An item of a response, and its place there."""

    response_id: str
    index: int
    item: MessageItem | CallItem


@dataclass(frozen=True, slots=True)
class OutputAdded:
    output: Output


@dataclass(frozen=True, slots=True)
class PartAdded:
    output: Output


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of an output's text, spoken transcript or call arguments."""

    output: Output
    text: str


@dataclass(frozen=True, slots=True)
class AudioDelta:
    output: Output
    audio: bytes


@dataclass(frozen=True, slots=True)
class OutputDone:
    output: Output


@dataclass(frozen=True, slots=True)
class OutputCleared:
    response_id: str


@dataclass(frozen=True, slots=True)
class PlaybackStopped:
    """A transport that plays the replies itself drops what it has queued, and acknowledges."""


@dataclass(frozen=True, slots=True)
class PlaybackAcknowledged:
    playback: Playback
    item_id: str
    history_committed: bool


@dataclass(frozen=True, slots=True)
class SessionEnded:
    cause: Literal["closed", "caller_left", "idle", "shutdown", "failure", "revoked"]
    reason: str = ""


SessionEvent: TypeAlias = (
    SessionUpdated
    | SessionEnded
    | SpeechStarted
    | OverlapStarted
    | OverlapDismissed
    | SpeechStopped
    | IdleTimeout
    | Committed
    | Cleared
    | TranscriptDelta
    | TranscriptCompleted
    | TranscriptFailed
    | ItemAdded
    | ItemDone
    | ItemRetrieved
    | ItemDeleted
    | ItemTruncated
    | ResponseCreated
    | ResponseDone
    | ModelListened
    | OutputAdded
    | PartAdded
    | TextDelta
    | AudioDelta
    | OutputDone
    | OutputCleared
    | PlaybackStopped
    | PlaybackAcknowledged
    | Failed
)
