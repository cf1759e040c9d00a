"""The things that a conversation holds."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from antiphon_server.session.output.playback import Playback

ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]
ContentKind: TypeAlias = Literal[
    "input_text", "input_audio", "input_image", "output_text", "output_audio"
]


@dataclass(slots=True, eq=False)
class ContentPart:
    kind: ContentKind
    text: str | None = None
    """The text, an audio part's transcript (None until it is known), or an image's data URI."""


@dataclass(slots=True, eq=False)
class MessageItem:
    id: str
    role: Literal["system", "user", "assistant"]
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


@dataclass(slots=True, eq=False)
class CallItem:
    id: str
    call_id: str
    name: str
    arguments: str
    status: ItemStatus = "completed"
    attachment: str = ""
    """For the model's server alone. The client never sees it."""


@dataclass(slots=True, eq=False)
class ResultItem:
    id: str
    call_id: str
    output: str
    status: ItemStatus = "completed"


Item: TypeAlias = MessageItem | CallItem | ResultItem


def size_chars(item: Item) -> int:
    match item:
        case MessageItem():
            return sum(len(part.text or "") for part in item.parts)
        case CallItem():
            return len(item.arguments) + len(item.attachment)
        case ResultItem():
            return len(item.output)
