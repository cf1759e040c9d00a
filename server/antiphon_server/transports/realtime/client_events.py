"""The shapes of the events that clients send, other than appends and session updates."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from antiphon_server.session.limits import MAX_IMAGE_CHARS
from antiphon_server.session.settings import Frozen, Name, Text

Milliseconds = Annotated[float, Field(ge=0)]
Sequence = Annotated[int, Field(ge=0)]


class Content(Frozen):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: Text | None = None
    transcript: Text | None = None
    audio: str | None = None
    image_url: str | None = Field(default=None, max_length=MAX_IMAGE_CHARS)


class MessageInput(Frozen):
    type: Literal["message"]
    id: Name | None = None
    role: Literal["system", "user", "assistant"]
    content: list[Content] = Field(max_length=100)


class CallInput(Frozen):
    type: Literal["function_call"]
    id: Name | None = None
    call_id: Name | None = None
    name: Name
    arguments: Text


class ResultInput(Frozen):
    type: Literal["function_call_output"]
    id: Name | None = None
    call_id: Name
    output: Text


class ApprovalInput(Frozen):
    type: Literal["mcp_approval_response"]
    id: Name | None = None
    approval_request_id: Name
    approve: StrictBool
    reason: Annotated[str, Field(max_length=1000)] | None = None


class ItemReference(Frozen):
    type: Literal["item_reference"]
    id: Name


NewItem = MessageInput | CallInput | ResultInput


class ItemCreate(Frozen):
    item: Annotated[NewItem | ApprovalInput, Field(discriminator="type")]
    previous_item_id: Name | None = None


class NamesItem(Frozen):
    item_id: Name


class ItemTruncate(NamesItem):
    content_index: Literal[0] = 0
    audio_end_ms: Milliseconds


class ResponseFields(Frozen):
    """The fields of `response` that are not overrides of the session's settings."""

    conversation: Literal["auto", "none"] | None = None
    input: list[Annotated[NewItem | ItemReference, Field(discriminator="type")]] | None = Field(
        default=None, max_length=1000
    )
    metadata: dict[Name, Annotated[str, Field(max_length=512)]] | None = Field(
        default=None, max_length=16
    )


class ResponseCreate(Frozen):
    response: dict[str, Any] | None = None


class ResponseCancel(Frozen):
    response_id: Name | None = None


class PlaybackAck(Frozen):
    response_id: Name
    played_ms: Milliseconds
    committed_ms: Milliseconds | None = None


class EventAck(Frozen):
    server_event_seq: Sequence


class SessionResume(Frozen):
    session_id: Name
    resume_token: Name
    last_received_server_event_seq: Sequence = 0
