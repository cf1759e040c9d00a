"""What the parts of one session share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from antiphon_engine.contract.engine import EngineInfo, ReplyRequest, SessionSetup, Turn, Usage
from antiphon_engine.contract.turn_audio import TurnInput
from antiphon_server.session.conversation import Conversation
from antiphon_server.session.events import Committed, ItemAdded, ItemDone, SessionEvent
from antiphon_server.session.input.stage import TurnStage, TurnState
from antiphon_server.session.items import Item, snapshot
from antiphon_server.session.judges import Judges
from antiphon_server.session.output.playout import PlayoutClock
from antiphon_server.session.settings import SessionSettings


class EnginePort(Protocol):
    """The session's orders to its engine. None of them waits, and none calls back in."""

    def configure(self, setup: SessionSetup) -> None: ...
    def open_turn(self, turn: Turn) -> None: ...
    def feed_turn(self, turn_id: str, item: TurnInput) -> None: ...
    def commit_turn(self, turn_id: str) -> None: ...
    def drop_turn(self, turn_id: str) -> None: ...
    def respond(self, reply_id: str, request: ReplyRequest) -> None: ...
    def speculate(self, request: ReplyRequest | None) -> None: ...
    def cancel(self, reply_id: str) -> Usage: ...
    def heard(self, reply_id: str, samples: int) -> None: ...


@dataclass(slots=True)
class Context:
    session_id: str
    settings: SessionSettings
    engine_info: EngineInfo
    engine: EnginePort
    emit: Callable[[SessionEvent], None]
    judges: Judges
    now_s: float = 0.0
    """When the input in hand arrived. Only estimates of playback depend on it."""
    conversation: Conversation = field(default_factory=Conversation)
    playout: PlayoutClock = field(default_factory=PlayoutClock)
    turn: TurnState = field(default_factory=TurnState)
    input_has_stalled: bool = False
    keys: str = ""
    """The telephone keys of a string that has not ended."""
    default_idle_timeout_ms: int | None = None

    @property
    def caller_has_floor(self) -> bool:
        """The caller is pressing keys, or is amid speech that turn detection has confirmed."""
        is_open = self.turn.stage in (TurnStage.OPEN, TurnStage.PAUSED)
        is_detected = is_open and self.settings.audio.input.turn_detection is not None
        return bool(self.keys) or (is_detected and not self.input_has_stalled)

    def add_turn(self, item: Item, after: str | None = None) -> None:
        """Put a committed turn's item in the conversation, and tell the client."""
        self.conversation.insert(item, after)
        self.emit(Committed(item.id, self.conversation.previous_id(item.id)))
        self.announce(item)

    def announce(self, item: Item) -> None:
        """Tell the client of a finished item that has joined the conversation."""
        frozen, previous_id = snapshot(item), self.conversation.previous_id(item.id)
        self.emit(ItemAdded(frozen, previous_id))
        self.emit(ItemDone(frozen, previous_id))

    def finish(self, item: Item) -> None:
        """Put an item in the place of its unfinished self and tell the client, unless deleted."""
        if self.conversation.find(item.id):
            self.conversation.replace(item)
            self.emit(ItemDone(snapshot(item), self.conversation.previous_id(item.id)))
