"""Applies a client's conversation and response events to the session."""

from antiphon_server.session.core import Session
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import Item
from antiphon_server.session.response import ResponseOptions
from antiphon_server.transports.realtime import client_events as shapes
from antiphon_server.transports.realtime.item_input import to_item
from antiphon_server.transports.realtime.parsing import Json, missing, validate
from antiphon_server.transports.realtime.session_object import merge_settings

_NOT_OVERRIDES = ("type", "model", "ref_audio", *shapes.ResponseFields.model_fields)


def dispatch(session: Session, event: Json) -> None:
    match event.get("type"):
        case "input_audio_buffer.commit":
            session.input.commit()
            if event.get("response_create") is True:
                session.replies.answer_turn(asked=True)
        case "input_audio_buffer.clear":
            session.input.clear()
        case "conversation.item.create":
            create = validate(shapes.ItemCreate, event)
            item, recording = to_item(create.item, "item")
            session.create_item(item, create.previous_item_id, recording)
        case "conversation.item.retrieve":
            session.retrieve_item(validate(shapes.NamesItem, event).item_id)
        case "conversation.item.delete":
            session.delete_item(validate(shapes.NamesItem, event).item_id)
        case "conversation.item.truncate":
            truncate = validate(shapes.ItemTruncate, event)
            session.replies.truncate(truncate.item_id, int(truncate.audio_end_ms))
        case "response.create":
            response = validate(shapes.ResponseCreate, event).response or {}
            session.create_response(_response_options(session, response))
        case "response.cancel":
            session.replies.cancel(validate(shapes.ResponseCancel, event).response_id or None)
        case "output_audio_buffer.clear":
            session.replies.clear_output()
        case "playback.ack":
            ack = validate(shapes.PlaybackAck, event)
            committed_ms = ack.played_ms if ack.committed_ms is None else ack.committed_ms
            session.replies.acknowledge(ack.response_id, int(ack.played_ms), int(committed_ms))
        case None:
            raise missing("type")
        case unknown:
            message = f"Invalid 'type': {str(unknown)[:80]!r} is not an event of the GA API."
            raise Refused("invalid_value", message, "type")


def _response_options(session: Session, response: Json) -> ResponseOptions:
    fields = validate(shapes.ResponseFields, response, "response")
    overrides = {key: value for key, value in response.items() if key not in _NOT_OVERRIDES}
    settings = session.context.settings
    return ResponseOptions(
        settings=merge_settings(settings, overrides, "response") if overrides else settings,
        out_of_band=fields.conversation == "none",
        input=None
        if fields.input is None
        else tuple(_input_item(session, new, index) for index, new in enumerate(fields.input)),
        metadata=fields.metadata,
    )


def _input_item(session: Session, new: shapes.NewItem | shapes.ItemReference, index: int) -> Item:
    param = f"response.input[{index}]"
    if isinstance(new, shapes.ItemReference):
        return session.context.conversation.require(new.id, "invalid_value", f"{param}.id")
    item, recording = to_item(new, param)
    if recording:
        message = "Audio cannot be sent in 'response.input'. Create an item, and refer to it."
        raise Refused("unsupported_content_type", message, f"{param}.content")
    return item
