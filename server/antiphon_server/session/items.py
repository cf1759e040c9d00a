"""The items that a conversation holds, and the snapshots of them that events carry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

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
    is_unverified: bool = False
    """A client wrote it in an agent's session, so its role gives it no authority."""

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
    is_private: bool = False
    """It marks where the result of a `ServerCallItem` came, for the model alone."""


@dataclass(frozen=True, slots=True)
class ToolError:
    type: Literal["protocol_error", "http_error", "tool_execution_error", "withdrawn"]
    """`withdrawn` is of a hang-up or a transfer that was no longer wanted. No client sees it."""
    message: str
    code: int | None = None


@dataclass(frozen=True, slots=True)
class ListedTool:
    name: str
    description: str | None
    input_schema: Mapping[str, Any]
    annotations: Mapping[str, Any] | None = None

    @property
    def is_read_only(self) -> bool:
        return (self.annotations or {}).get("readOnlyHint") is True


@dataclass(frozen=True, slots=True)
class ToolListItem:
    id: str
    server_label: str
    tools: tuple[ListedTool, ...] = ()
    size_chars: int = 0
    """Of its tools. It is kept, because the conversation adds up its items at each change."""
    status: ItemStatus = "in_progress"
    error: ToolError | None = None
    is_private: bool = False
    """It is an agent's, so no client is told of it."""


@dataclass(frozen=True, slots=True)
class ServerCallItem:
    """A call that the server runs: of an MCP server's tool, or else of a built-in one."""

    id: str
    call_id: str
    server_label: str
    name: str
    offered_name: str
    """What the model calls the tool."""
    arguments: str = ""
    status: ItemStatus = "in_progress"
    """Of the writing of its arguments."""
    attachment: str = ""
    approval_request_id: str | None = None
    output: str | None = None
    error: ToolError | None = None
    is_private: bool = False
    """It is an agent's, so no client is told of it."""

    @property
    def result(self) -> str | None:
        """What the model is told, once the call has ended."""
        return f"Error: {self.error.message}" if self.error else self.output


@dataclass(frozen=True, slots=True)
class ApprovalRequestItem:
    id: str
    server_label: str
    name: str
    arguments: str
    status: ItemStatus = "completed"


@dataclass(frozen=True, slots=True)
class ApprovalItem:
    id: str
    request_id: str
    approve: bool
    reason: str | None = None
    status: ItemStatus = "completed"


McpItem: TypeAlias = ToolListItem | ServerCallItem | ApprovalRequestItem | ApprovalItem
Item: TypeAlias = MessageItem | CallItem | ResultItem | McpItem
ItemSnapshot: TypeAlias = MessageSnapshot | CallItem | ResultItem | McpItem
OutputItem: TypeAlias = MessageSnapshot | CallItem | ServerCallItem


def is_private(item: Item) -> bool:
    return isinstance(item, ResultItem | ServerCallItem) and item.is_private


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
        case CallItem() | ServerCallItem():
            return len(item.arguments) + len(item.attachment)
        case ResultItem():
            return len(item.output)
        case ToolListItem():
            return item.size_chars
        case ApprovalRequestItem():
            return len(item.arguments)
        case ApprovalItem():
            return len(item.reason or "")
