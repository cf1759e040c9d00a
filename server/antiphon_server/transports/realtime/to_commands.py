"""A client's GA events as the session's commands. Each function may raise `Refused`."""

from collections.abc import Callable

from antiphon_server.session import commands
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import unknown_fields
from antiphon_server.session.items import Item
from antiphon_server.session.response import ResponseOptions
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.parsing import Json, missing, validate
from antiphon_server.transports.realtime import client_events as shapes
from antiphon_server.transports.realtime.item_input import to_item
from antiphon_server.transports.realtime.session_object import merge_settings

APPEND = "input_audio_buffer.append"
_NOT_OVERRIDES = ("type", "model", "ref_audio", *shapes.ResponseFields.model_fields)


def to_command(
    event: Json,
    settings: SessionSettings,
    extensions: bool,
    update: Callable[[SessionSettings, object], SessionSettings] = merge_settings,
) -> commands.Command:
    """The command that a client's event stands for, if it is not an append."""
    match event.get("type"):
        case "session.update":
            return commands.UpdateSettings(lambda old: update(old, event.get("session")))
        case "input_audio_buffer.commit":
            return commands.CommitAudio(wants_answer=event.get("response_create") is True)
        case "input_audio_buffer.clear":
            return commands.ClearAudio()
        case "conversation.item.create":
            create = validate(shapes.ItemCreate, event)
            item, recording = to_item(create.item, "item")
            ignored = unknown_fields(event["item"], create.item, "item.")
            if not recording and _has_audio(create.item):
                ignored["item.content.audio"] = "the part's transcript stands for its audio"
            return commands.CreateItem(item, create.previous_item_id, recording, ignored=ignored)
        case "conversation.item.retrieve":
            return commands.RetrieveItem(validate(shapes.NamesItem, event).item_id)
        case "conversation.item.delete":
            return commands.DeleteItem(validate(shapes.NamesItem, event).item_id)
        case "conversation.item.truncate":
            truncate = validate(shapes.ItemTruncate, event)
            return commands.TruncateItem(truncate.item_id, int(truncate.audio_end_ms))
        case "response.create":
            response = validate(shapes.ResponseCreate, event).response or {}
            return _create_response(response, settings, extensions)
        case "response.cancel":
            cancel = validate(shapes.ResponseCancel, event)
            return commands.CancelResponse(cancel.response_id or None)
        case "output_audio_buffer.clear":
            return commands.ClearOutput()
        case "playback.ack":
            ack = validate(shapes.PlaybackAck, event)
            kept_ms = ack.played_ms if ack.committed_ms is None else ack.committed_ms
            return commands.AcknowledgePlayback(ack.response_id, int(ack.played_ms), int(kept_ms))
        case None:
            raise missing("type")
        case unknown:
            message = f"Invalid 'type': {str(unknown)[:80]!r} is not an event of the GA API."
            raise Refused("invalid_value", message, "type")


def _has_audio(new: shapes.NewItem | shapes.ApprovalInput) -> bool:
    return isinstance(new, shapes.MessageInput) and any(part.audio for part in new.content)


def _create_response(
    response: Json, settings: SessionSettings, extensions: bool
) -> commands.CreateResponse:
    fields = validate(shapes.ResponseFields, response, "response")
    overrides = {key: value for key, value in response.items() if key not in _NOT_OVERRIDES}
    options = ResponseOptions(
        settings=merge_settings(settings, overrides, "response") if overrides else settings,
        out_of_band=fields.conversation == "none",
        metadata=fields.metadata,
        needs_response=not extensions,
    )
    if fields.input is None:
        return commands.CreateResponse(options)
    return commands.CreateResponse(
        options, tuple(_input_item(*pair) for pair in enumerate(fields.input))
    )


def _input_item(index: int, new: shapes.NewItem | shapes.ItemReference) -> Item | str:
    if isinstance(new, shapes.ItemReference):
        return new.id
    param = f"response.input[{index}]"
    item, recording = to_item(new, param)
    if recording:
        message = "Audio cannot be sent in 'response.input'. Create an item, and refer to it."
        raise Refused("unsupported_content_type", message, f"{param}.content")
    return item
