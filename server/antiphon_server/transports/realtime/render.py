"""The session's events as OpenAI Realtime GA events.

Clients disagree about nulls: one crashes without `transcript: null`, and another drops an item
that has `name: null`. So each object here lists its own fields.
"""

import pybase64

from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.engine import Failed
from antiphon_server.session import events
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import (
    CallItem,
    ItemSnapshot,
    MessageSnapshot,
    PartSnapshot,
    ResultItem,
    ServerCallItem,
)
from antiphon_server.session.response import Response
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.render_mcp import ARGUMENTS, describe_mcp, mcp_item
from antiphon_server.transports.realtime.session_object import render_format, render_session

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
# Stock clients break on events that they do not know.
EXTENSION_EVENTS = (
    events.ModelListened,
    events.OverlapStarted,
    events.OverlapDismissed,
    events.FieldsIgnored,
)
_CALLERS_FAULTS = ("context_length_exceeded", "session_expired", "unsupported", "invalid")


def render(event: events.SessionEvent) -> list[Json]:
    if (described := _describe(event)) is None:
        return []
    kind, fields = described
    before = _content_done(event.output) if isinstance(event, events.OutputDone) else []
    return [*before, {"type": kind, **fields}]


def render_refusal(refusal: Refused, client_event_id: object = None) -> Json:
    error = {
        "type": "invalid_request_error",
        "code": refusal.code,
        "message": refusal.message,
        "param": refusal.param,
        "event_id": client_event_id[:512] if isinstance(client_event_id, str) else None,
    }
    return {"type": "error", "error": error}


def _describe(event: events.SessionEvent) -> tuple[str, Json] | None:
    match event:
        case events.TranscriptDelta(item_id, text, index):
            fields = {"item_id": item_id, "content_index": index, "delta": text}
            return f"{_TRANSCRIPTION}.delta", fields
        case events.AudioDelta(output, audio):
            delta = pybase64.b64encode_as_string(audio)
            return "response.output_audio.delta", _scope(output) | {"delta": delta}
        case events.TextDelta(output, text):
            return f"{_text_stream(output)}.delta", _scope(output) | {"delta": text}
        case events.TranscriptCompleted(wanted=False):
            return None
        case events.TranscriptCompleted(item_id, text, audio_s, index):
            usage = {"type": "duration", "seconds": audio_s}
            fields = {"item_id": item_id, "content_index": index, "transcript": text}
            fields |= {"usage": usage} | _details(event.details)
            return f"{_TRANSCRIPTION}.completed", fields
        case events.TranscriptFailed(item_id, failure, index):
            fields = {"item_id": item_id, "content_index": index}
            return f"{_TRANSCRIPTION}.failed", fields | {"error": _error(failure)}
        case events.SessionUpdated(session_id, settings):
            return "session.updated", {"session": render_session(session_id, settings)}
        case events.FieldsIgnored(reasons):
            return "session.fields_ignored", {"fields": dict(reasons)}
        case events.SpeechStarted(item_id, start_ms):
            fields = {"item_id": item_id, "audio_start_ms": start_ms}
            return "input_audio_buffer.speech_started", fields
        case events.OverlapStarted():
            return "input_audio_buffer.overlap_started", _fields(event)
        case events.OverlapDismissed():
            return "input_audio_buffer.overlap_dismissed", {}
        case events.SpeechStopped(item_id, end_ms):
            return "input_audio_buffer.speech_stopped", {"item_id": item_id, "audio_end_ms": end_ms}
        case events.IdleTimeout():
            return "input_audio_buffer.timeout_triggered", _fields(event)
        case events.KeyPressed(digit, received_at):
            fields = {"event": digit, "received_at": received_at}
            return "input_audio_buffer.dtmf_event_received", fields
        case events.Committed():
            return "input_audio_buffer.committed", _fields(event)
        case events.Cleared():
            return "input_audio_buffer.cleared", {}
        case events.ItemAdded(item):
            return "conversation.item.added", _fields(event) | {"item": _item(item)}
        case events.ItemDone(item):
            return "conversation.item.done", _fields(event) | {"item": _item(item)}
        case events.ItemRetrieved(item):
            return "conversation.item.retrieved", {"item": _item(item)}
        case events.ItemDeleted():
            return "conversation.item.deleted", _fields(event)
        case events.ItemTruncated():
            return "conversation.item.truncated", _fields(event) | {"content_index": 0}
        case events.ResponseCreated(response):
            return "response.created", {"response": _response(response)}
        case events.ResponseDone(response):
            return "response.done", {"response": _response(response)}
        case events.ModelListened():
            response_fields = {"status": "listening", "metadata": {"reason": "model_listen"}}
            return "response.listen", {"response": response_fields}
        case events.OutputAdded(output):
            return "response.output_item.added", _output_item(output)
        case events.PartAdded(output):
            return "response.content_part.added", _scope(output) | {"part": _content_part(output)}
        case events.OutputDone(output):
            return "response.output_item.done", _output_item(output)
        case events.PlaybackStarted():
            return "output_audio_buffer.started", _fields(event)
        case events.PlaybackFinished():
            return "output_audio_buffer.stopped", _fields(event)
        case events.OutputCleared():
            return "output_audio_buffer.cleared", _fields(event)
        case events.PlaybackAcknowledged():
            return "playback.acknowledged", _fields(event)
        case events.WordsPlayed() | events.ReplyHeard() | events.SessionEnded():
            return None
        case events.TransferRequested():
            return None
        case Failed():
            return "error", {"error": _error(event) | {"param": None, "event_id": None}}
        case _:
            return describe_mcp(event)


def _fields(event: events.SessionEvent) -> Json:
    """For an event whose fields have the names that OpenAI gives them."""
    return {name: getattr(event, name) for name in event.__dataclass_fields__}


def _details(details: TranscriptDetails) -> Json:
    """Whatever is known. `languages` is OpenAI's field, and the others are Antiphon's."""
    words = [
        {
            "word": word.text,
            "start": round(word.start_s, 3),
            "end": round(word.end_s, 3),
            "probability": word.probability,
        }
        for word in details.words
    ]
    fields = {
        "languages": [{"code": code} for code in details.languages] or None,
        "words": words or None,
        "avg_logprob": details.avg_logprob,
        "no_speech_prob": details.no_speech_prob,
        "untranscribed": [{"start": gap.start_s, "end": gap.end_s} for gap in details.gaps] or None,
        "warnings": list(details.warnings) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _error(failure: Failed) -> Json:
    kind = "invalid_request_error" if failure.code.startswith(_CALLERS_FAULTS) else "server_error"
    return {"type": kind, "code": failure.code, "message": failure.message}


def _scope(output: events.Output) -> Json:
    item = output.item
    scope = {"response_id": output.response_id, "item_id": item.id, "output_index": output.index}
    if isinstance(item, ServerCallItem):
        return scope
    return scope | (
        {"call_id": item.call_id} if isinstance(item, CallItem) else {"content_index": 0}
    )


def _text_stream(output: events.Output) -> str:
    if isinstance(output.item, CallItem):
        return "response.function_call_arguments"
    if isinstance(output.item, ServerCallItem):
        return ARGUMENTS
    return "response.output_audio_transcript" if _is_spoken(output.item) else "response.output_text"


def _is_spoken(message: MessageSnapshot) -> bool:
    return message.parts[0].kind == "output_audio"


def _content_part(output: events.Output) -> Json:
    assert isinstance(output.item, MessageSnapshot)
    text = output.item.parts[0].text
    if _is_spoken(output.item):
        return {"type": "audio", "transcript": text}
    return {"type": "text", "text": text}


def _output_item(output: events.Output) -> Json:
    item = _item(output.item)
    return {"response_id": output.response_id, "output_index": output.index, "item": item}


def _content_done(output: events.Output) -> list[Json]:
    item, scope = output.item, _scope(output)
    if isinstance(item, ServerCallItem):
        return []
    stream_done = {"type": f"{_text_stream(output)}.done", **scope}
    if isinstance(item, CallItem):
        # Some clients run the tool on this event, so a call that was cut off does not get one.
        arguments_done = stream_done | {"name": item.name, "arguments": item.arguments}
        return [arguments_done] if item.status == "completed" else []
    part_done = {"type": "response.content_part.done", **scope, "part": _content_part(output)}
    text = item.parts[0].text
    if not _is_spoken(item):
        return [stream_done | {"text": text}, part_done]
    audio_done = {"type": "response.output_audio.done", **scope}
    return [audio_done, stream_done | {"transcript": text}, part_done]


def _item(item: ItemSnapshot) -> Json:
    common = {"id": item.id, "object": "realtime.item", "status": item.status}
    match item:
        case MessageSnapshot():
            content = [_part(part) for part in item.parts]
            return common | {"type": "message", "role": item.role, "content": content}
        case CallItem():
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
            return common | {"type": "function_call"} | call
        case ResultItem():
            result = {"call_id": item.call_id, "output": item.output}
            return common | {"type": "function_call_output"} | result
        case _:
            return mcp_item(item)


def _part(part: PartSnapshot) -> Json:
    if part.kind == "input_image":
        return {"type": part.kind, "image_url": part.text}
    return {"type": part.kind, "transcript" if part.kind.endswith("audio") else "text": part.text}


def _response(response: Response) -> Json:
    settings = response.options.settings
    output = settings.audio.output
    return {
        "id": response.id,
        "object": "realtime.response",
        "status": response.status,
        "status_details": _status_details(response),
        "output": [_item(item) for item in response.output],
        "conversation_id": response.conversation_id,
        "output_modalities": ["audio" if settings.spoken else "text"],
        "max_output_tokens": settings.max_output_tokens,
        "audio": {"output": {"format": render_format(output.format), "voice": output.voice}},
        "usage": _usage(response),
        "metadata": response.options.metadata,
    }


def _status_details(response: Response) -> Json | None:
    if response.failure:
        return {"type": "failed", "error": _error(response.failure)}
    if response.status == "cancelled":
        return {"type": "cancelled", "reason": response.cancel_reason}
    if response.status == "incomplete":
        return {"type": "incomplete", "reason": "max_output_tokens"}
    return None


def _usage(response: Response) -> Json | None:
    if response.usage is None:
        return None
    prompt, output = response.usage.input_tokens, response.usage.output_tokens
    return {
        "total_tokens": prompt + output,
        "input_tokens": prompt,
        "output_tokens": output,
        "input_token_details": {
            "text_tokens": prompt,
            "audio_tokens": 0,
            "image_tokens": 0,
            "cached_tokens": 0,
            "cached_tokens_details": {"text_tokens": 0, "audio_tokens": 0, "image_tokens": 0},
        },
        "output_token_details": {"text_tokens": output, "audio_tokens": 0},
    }
