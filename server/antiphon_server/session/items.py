"""The items that a conversation holds, and the snapshots of them that events carry."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from antiphon_server.session.output.playback import Playback

Role: TypeAlias = Literal["system", "user", "assistant"]
ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]
ContentKind: TypeAlias = Literal[
    "input_text", "input_audio", "input_image", "output_text", "output_audio"
]


@dataclass(slots=True, eq=False)
class ContentPart:
    kind: ContentKind
    text: str | None = None
    """The text, an audio part's transcript (None until it is known), or an image's data URI."""


class PartSnapshot(NamedTuple):
    kind: ContentKind
    text: str | None


@dataclass(frozen=True, slots=True)
class MessageSnapshot:
    """A `MessageItem` as it stood at one moment."""

    id: str
    role: Role
    parts: tuple[PartSnapshot, ...]
    status: ItemStatus


@dataclass(slots=True, eq=False)
class MessageItem:
    """The only kind of item that changes: it gains its transcript, or its reply's words."""

    id: str
    role: Role
    parts: list[ContentPart]
    status: ItemStatus = "completed"
    playback: Playback | None = None
    """Set on a reply that the server spoke."""
    is_silence: bool = False
    """Stands for a stretch in which the user said nothing."""

    @property
    def heard_text(self) -> str:
        if self.playback:
            return self.playback.heard_text()
        texts = (part.text for part in self.parts if part.kind != "input_image")
        return "\n".join(text for text in texts if text)

    def snapshot(self) -> MessageSnapshot:
        parts = tuple(PartSnapshot(part.kind, part.text) for part in self.parts)
        return MessageSnapshot(self.id, self.role, parts, self.status)


@dataclass(frozen=True, slots=True)
class CallItem:
    id: str
    call_id: str
    name: str
    arguments: str
    status: ItemStatus = "completed"
    attachment: str = ""
    """For the model's server alone. The client never sees it."""


@dataclass(frozen=True, slots=True)
class ResultItem:
    id: str
    call_id: str
    output: str
    status: ItemStatus = "completed"


Item: TypeAlias = MessageItem | CallItem | ResultItem
ItemSnapshot: TypeAlias = MessageSnapshot | CallItem | ResultItem


def snapshot(item: Item) -> ItemSnapshot:
    return item.snapshot() if isinstance(item, MessageItem) else item


def snapshot_as_heard(item: Item) -> ItemSnapshot:
    """Like `snapshot`, but a spoken reply has only the words that the history keeps."""
    if isinstance(item, MessageItem) and item.playback:
        heard = PartSnapshot("output_audio", item.heard_text)
        return MessageSnapshot(item.id, item.role, (heard,), item.status)
    return snapshot(item)


def size_chars(item: Item) -> int:
    match item:
        case MessageItem():
            return sum(len(part.text or "") for part in item.parts)
        case CallItem():
            return len(item.arguments) + len(item.attachment)
        case ResultItem():
            return len(item.output)
