"""What a caller can ask of a session. `Session.receive` carries these out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.engine import Failed
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_server.session.items import Item
from antiphon_server.session.response import ResponseOptions
from antiphon_server.session.settings import SessionSettings


@dataclass(frozen=True, slots=True)
class AppendAudio:
    data: bytes
    """In the session's input format. It may end in mid-sample."""


@dataclass(frozen=True, slots=True)
class CommitAudio:
    wants_answer: bool = False


@dataclass(frozen=True, slots=True)
class ClearAudio:
    pass


@dataclass(frozen=True, slots=True)
class EndInput:
    """The caller is leaving: commit any open turn, and start no more."""


@dataclass(frozen=True, slots=True)
class PressKey:
    """A key of a telephone. `#` ends a string of them."""

    digit: str
    received_at: int
    """Unix time."""


@dataclass(frozen=True, slots=True)
class EndKeys:
    """No key has come for a while, so those so far are a turn."""


@dataclass(frozen=True, slots=True)
class WatchSilence:
    """The idle timeout for whenever the settings give none."""

    timeout_ms: int


@dataclass(frozen=True, slots=True)
class UpdateSettings:
    change: Callable[[SessionSettings], SessionSettings]
    """A function, so that updates from two transports cannot undo each other."""


@dataclass(frozen=True, slots=True)
class CreateItem:
    item: Item
    previous_item_id: str | None = None
    recording: bytes = b""
    """The audio of the item's one part that needs a transcript."""
    samples: tuple[Pcm, ...] = ()
    """The pieces that `Session.decode_recording` gave for it."""
    ignored: Mapping[str, str] = field(default_factory=dict)
    """As in `SessionSettings`."""


@dataclass(frozen=True, slots=True)
class RetrieveItem:
    item_id: str


@dataclass(frozen=True, slots=True)
class DeleteItem:
    item_id: str


@dataclass(frozen=True, slots=True)
class TruncateItem:
    item_id: str
    audio_end_ms: int


@dataclass(frozen=True, slots=True)
class CreateResponse:
    options: ResponseOptions
    input: tuple[Item | str, ...] | None = None
    """What to answer in place of the conversation: new items, and the ids of its own."""


@dataclass(frozen=True, slots=True)
class ReplyWhenFree:
    """Answer the conversation once the reply under way and the caller's turn are over.

    It is never refused, and gets no response of its own if a later reply serves for it.
    """


@dataclass(frozen=True, slots=True)
class Say:
    """Say a text as it stands, as a reply in the conversation, once the floor is free.

    An interruption drops it. So does an engine that cannot read text.
    """

    text: str


@dataclass(frozen=True, slots=True)
class Greet:
    """The caller can hear now, so say the agent's greeting, if there is one yet to say."""


@dataclass(frozen=True, slots=True)
class CancelResponse:
    response_id: str | None = None


@dataclass(frozen=True, slots=True)
class ClearOutput:
    pass


@dataclass(frozen=True, slots=True)
class AttachPlayer:
    """A transport plays the replies itself, so only its `Played` moves the playout clock."""


@dataclass(frozen=True, slots=True)
class Played:
    """A player has got this far in a reply's audio."""

    response_id: str
    played_ms: int


@dataclass(frozen=True, slots=True)
class AcknowledgePlayback:
    """A client's word on how much of a reply it has played, and how much the history may keep."""

    response_id: str
    played_ms: int
    committed_ms: int


@dataclass(frozen=True, slots=True)
class AllowTransfer:
    """A transport can move the call elsewhere, and will act on `TransferRequested`."""


@dataclass(frozen=True, slots=True)
class TransferFailed:
    """The caller is still on the line. The model is told the reason."""

    reason: str


@dataclass(frozen=True, slots=True)
class Abandon:
    """Fail every turn and response that is under way, and start no more turns."""

    failure: Failed


# The commands that never leave frames to be scored.
Request: TypeAlias = (
    VideoFrames
    | CommitAudio
    | ClearAudio
    | EndInput
    | PressKey
    | EndKeys
    | WatchSilence
    | CreateItem
    | RetrieveItem
    | DeleteItem
    | TruncateItem
    | CreateResponse
    | ReplyWhenFree
    | Say
    | Greet
    | CancelResponse
    | ClearOutput
    | AttachPlayer
    | Played
    | AcknowledgePlayback
    | AllowTransfer
    | TransferFailed
    | Abandon
)
Command: TypeAlias = AppendAudio | UpdateSettings | Request
_OrderedWithAudio = AppendAudio | VideoFrames | CommitAudio | ClearAudio | EndInput | UpdateSettings


def is_ordered_with_audio(command: Command) -> bool:
    """Whether it adds to the input audio or acts on it, and so must wait for earlier audio."""
    if isinstance(command, CreateItem):
        return bool(command.recording)
    return isinstance(command, _OrderedWithAudio)
