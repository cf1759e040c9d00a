"""What a session tells its transports and observers. An event never changes, so it can be kept."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from antiphon_engine.contract.details import NO_DETAILS, TranscriptDetails
from antiphon_engine.contract.engine import Failed
from antiphon_server.session.items import ItemSnapshot, OutputItem, ToolListItem
from antiphon_server.session.response import Response
from antiphon_server.session.settings import SessionSettings


@dataclass(frozen=True, slots=True)
class SessionUpdated:
    session_id: str
    settings: SessionSettings


@dataclass(frozen=True, slots=True)
class FieldsIgnored:
    """Fields that have no effect, each named once in a session."""

    reasons: tuple[tuple[str, str], ...]
    """Each field's path, and why it is ignored."""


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
    """The sound was not meant to interrupt."""

    reason: str = ""
    item_id: str | None = None
    """The turn that will bring its words once the reply has played, if it had any."""


@dataclass(frozen=True, slots=True)
class SpeechStopped:
    item_id: str
    audio_end_ms: int
    speech_end_ms: int | None = None
    """Where the speech ended, before the silence that was waited for. None if a commit cut it."""


@dataclass(frozen=True, slots=True)
class IdleTimeout:
    item_id: str
    audio_start_ms: int
    audio_end_ms: int


@dataclass(frozen=True, slots=True)
class KeyPressed:
    digit: str
    received_at: int
    """Unix time."""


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
    item: ItemSnapshot
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class ItemDone:
    item: ItemSnapshot
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class ItemRetrieved:
    item: ItemSnapshot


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
    """An item of a response, and its place there. A delta carries the item as it began."""

    response_id: str
    index: int
    item: OutputItem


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
class ToolListingStarted:
    item: ToolListItem


@dataclass(frozen=True, slots=True)
class ToolListingEnded:
    item: ToolListItem


@dataclass(frozen=True, slots=True)
class ToolCallWritten:
    """The model has written all of a call that the server will run. Its `OutputDone` comes last."""

    output: Output


@dataclass(frozen=True, slots=True)
class ToolCallStarted:
    output: Output


@dataclass(frozen=True, slots=True)
class ToolCallEnded:
    """Also for a call that never started, such as one that was not approved."""

    output: Output


@dataclass(frozen=True, slots=True)
class TransferRequested:
    """The last words have played. The transport ends the session, or submits `TransferFailed`."""

    target: str
    uri: str


@dataclass(frozen=True, slots=True)
class PlaybackStarted:
    """A player has begun a reply."""

    response_id: str


@dataclass(frozen=True, slots=True)
class WordsPlayed:
    """A player has got past more of a reply's text."""

    response_id: str
    text: str


@dataclass(frozen=True, slots=True)
class PlaybackFinished:
    """A player has played a reply to its end."""

    response_id: str


@dataclass(frozen=True, slots=True)
class OutputCleared:
    """A player must drop what is left of a reply. It also answers a client's `ClearOutput`."""

    response_id: str


@dataclass(frozen=True, slots=True)
class ReplyHeard:
    """What the history keeps of a spoken reply, after a cut or a client's report."""

    response_id: str
    heard_ms: int
    text: str
    is_cut: bool = False
    """The rest will never be played."""


@dataclass(frozen=True, slots=True)
class PlaybackAcknowledged:
    response_id: str
    item_id: str
    played_ms: int
    committed_ms: int
    history_committed: bool


@dataclass(frozen=True, slots=True)
class SessionEnded:
    cause: Literal[
        "closed",
        "caller_left",
        "idle",
        "shutdown",
        "failure",
        "revoked",
        "agent_ended",
        "transferred",
    ]
    reason: str = ""


ToolEvent: TypeAlias = (
    ToolListingStarted | ToolListingEnded | ToolCallWritten | ToolCallStarted | ToolCallEnded
)
"""An agent's own tools appear in these, and in no other event."""

SessionEvent: TypeAlias = (
    SessionUpdated
    | FieldsIgnored
    | SessionEnded
    | SpeechStarted
    | OverlapStarted
    | OverlapDismissed
    | SpeechStopped
    | IdleTimeout
    | KeyPressed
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
    | ToolEvent
    | TransferRequested
    | PlaybackStarted
    | WordsPlayed
    | PlaybackFinished
    | OutputCleared
    | ReplyHeard
    | PlaybackAcknowledged
    | Failed
)


class TimedEvent(NamedTuple):
    """An event as an observer gets it."""

    event: SessionEvent
    at_s: float
    """Since the session opened."""
