"""From the items and images that a client sends to the conversation's own."""

from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import (
    ApprovalItem,
    CallItem,
    ContentPart,
    Item,
    MessageItem,
    ResultItem,
)
from antiphon_server.session.limits import MAX_FRAMES_PER_APPEND, MAX_IMAGE_CHARS
from antiphon_server.transports.common.parsing import decode_base64, missing
from antiphon_server.transports.realtime.client_events import (
    ApprovalInput,
    CallInput,
    Content,
    NewItem,
    ResultInput,
)

_KINDS_BY_ROLE = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


def to_item(new: NewItem | ApprovalInput, param: str) -> tuple[Item, bytes]:
    """The item, and the audio in it that still needs a transcript."""
    item_id = new.id or new_id("item")
    if isinstance(new, ApprovalInput):
        return ApprovalItem(item_id, new.approval_request_id, new.approve, new.reason), b""
    if isinstance(new, CallInput):
        return CallItem(item_id, new.call_id or new_id("call"), new.name, new.arguments), b""
    if isinstance(new, ResultInput):
        return ResultItem(item_id, new.call_id, new.output), b""
    parts: list[ContentPart] = []
    recording = b""
    for index, content in enumerate(new.content):
        where = f"{param}.content[{index}]"
        if new.role == "assistant" and content.type == "input_text":
            # Pipecat sends this for a message that the app adds, and an error would end it.
            content = content.model_copy(update={"type": "output_text"})
        if content.type not in _KINDS_BY_ROLE[new.role]:
            allowed = ", ".join(_KINDS_BY_ROLE[new.role])
            message = f"Invalid '{where}.type': a {new.role} message takes {allowed}."
            raise Refused("invalid_value", message, f"{where}.type")
        if content.type == "input_audio" and content.audio and not content.transcript:
            if any(part.text is None for part in parts):
                message = "An item holds at most one audio part without a transcript."
                raise Refused("invalid_value", message, f"{where}.audio")
            recording = decode_base64(content.audio, f"{where}.audio")
            parts.append(ContentPart("input_audio"))
        else:
            parts.append(ContentPart(content.type, _text_of(content, where)))
    return MessageItem(item_id, new.role, parts), recording


def _text_of(content: Content, where: str) -> str:
    if content.type in ("input_audio", "output_audio"):
        return content.transcript or ""
    if content.type == "input_image":
        param = f"{where}.image_url"
        header, _, image = (content.image_url or "").partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            message = f"Invalid '{param}': send a base64 data: URI. The server fetches no URL."
            raise Refused("invalid_value", message, param)
        _check_image(image, param)
        return f"{header},{image}"
    if content.text is None:
        raise missing(f"{where}.text")
    return content.text


def to_video_frames(frames: object) -> VideoFrames:
    if not isinstance(frames, list) or len(frames) > MAX_FRAMES_PER_APPEND:
        message = f"Invalid 'video_frames': send a list of at most {MAX_FRAMES_PER_APPEND} images."
        raise Refused("invalid_value", message, "video_frames")
    for index, frame in enumerate(frames):
        _check_image(frame, f"video_frames[{index}]")
    return VideoFrames(tuple(frames))


def _check_image(image: object, param: str) -> None:
    if isinstance(image, str) and len(image) > MAX_IMAGE_CHARS:
        message = f"Invalid '{param}': an image holds at most {MAX_IMAGE_CHARS} characters."
        raise Refused("invalid_value", message, param)
    if not decode_base64(image, param).startswith(_IMAGE_SIGNATURES):
        raise Refused("invalid_value", f"Invalid '{param}': not a JPEG or PNG image.", param)
