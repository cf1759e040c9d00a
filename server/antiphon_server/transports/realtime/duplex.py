"""The dialect of vLLM-Omni's duplex endpoint, for `?duplex=1`."""

from antiphon_server.session.errors import Refused
from antiphon_server.session.output.reply import item_id_of
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.duplex_session import (
    Formats,
    from_ga_session,
    object_at,
    to_ga_session,
)

_CLIENT_ALIASES = {
    "audio.playback_ack": "playback.ack",
    "close": "session.close",
    "close_session": "session.close",
    "input_text.append": "input.text.append",
    "push_text": "input.text.append",
    "signal_turn": "turn.signal",
}
_CANCELS = ("barge_in", "input.cancel", "response.cancel", "output_audio_buffer.clear")
_ERROR_CODES = {
    "input_audio_buffer_commit_empty": "input_audio_buffer_empty",
    "response_cancel_not_active": "response_not_active",
    "conversation_already_has_active_response": "response_already_active",
    "item_delete_invalid_item_id": "item_not_found",
    "item_retrieve_invalid_item_id": "item_not_found",
    "item_truncate_invalid_item_id": "item_not_found",
    "upstream_full": "resource_exhausted",
}
_STOP_REPLY = {"type": "output_audio_buffer.clear"}
_REPLY_ITEM_PREFIX = item_id_of("")


class DuplexDialect(Dialect):
    def __init__(self, *, autostart: bool) -> None:
        super().__init__(extensions=True)
        self._formats = self._asked_formats = Formats()
        self.default_session = to_ga_session({"turn_detection": None}, self._formats)
        self.client_speaks_first = not autostart
        self._held_greeting: Json | None = None
        self._session_id = ""
        self._update_is_ours = False
        self._auto_response = self._asked_auto_response = False
        self._response_id: str | None = None
        self._responding = False

    def inbound(self, event: Json) -> list[Json]:
        kind = str(event.get("type"))
        kind = _CLIENT_ALIASES.get(kind, kind)
        if kind == "turn.signal" and event.get("event") in _CANCELS:
            kind = event["event"]
        if kind == "session.update":
            return self._update(object_at(event, "session"))
        opening = self._update({}) if self._held_greeting else []
        return opening + self._translate(kind, event)

    def _translate(self, kind: str, event: Json) -> list[Json]:
        match kind:
            case "input_audio_buffer.append":
                return self._append(event)
            case "input_audio_buffer.commit" | "input.commit":
                asked = event.get("response_create", event.get("create_response"))
                asked = kind == "input.commit" if asked is None else asked is True
                answer = asked or self._auto_response
                return [{"type": "input_audio_buffer.commit", "response_create": answer}]
            case "response.create":
                response = object_at(event, "response")
                kept = {key: response.get(key) for key in ("conversation", "input", "metadata")}
                return [{"type": kind, "response": kept | to_ga_session(response, self._formats)}]
            case "playback.ack":
                return [event | {"type": kind, "response_id": self._acked_response(event)}]
            case "conversation.item.truncate":
                ack = {"type": "playback.ack", "played_ms": event.get("audio_end_ms")}
                return [event, ack | {"response_id": self._acked_response(event)}]
            case "barge_in" | "input.cancel":
                return [{"type": "input_audio_buffer.clear"}, _STOP_REPLY]
            case "input.text.append":
                message = "Text cannot be appended. Send it with 'conversation.item.create'."
                raise Refused("native_text_append_unsupported", message, "type")
        return [event | {"type": kind} if "type" in event else event]

    def _update(self, session: Json) -> list[Json]:
        """Translate a session update.

        What is asked for here takes effect only if the session accepts the update.
        """
        extra = object_at(session, "extra_body")
        self._asked_formats = self._formats.changed(session)
        self._asked_auto_response = extra.get("auto_response", self._auto_response) is True
        events = [
            {"type": "session.update", "session": to_ga_session(session, self._asked_formats)}
        ]
        if text := session.get("initial_user_text"):
            content = [{"type": "input_text", "text": text}]
            item = {"type": "message", "role": "user", "content": content}
            events += [{"type": "conversation.item.create", "item": item}]
            events += [{"type": "response.create"}]
        return events

    def _append(self, event: Json) -> list[Json]:
        """Translate an append, which may come in a format of its own."""
        current = self._formats.input
        given = current.changed(event.get("format"), event.get("sample_rate_hz"), "format")
        events = [event | {"audio": given.from_client(event.get("audio"))}]
        if given != current:
            change = {"input_audio_format": given.name, "sample_rate_hz": given.pcm_rate_hz}
            events = self._update(change) + events
            self._update_is_ours = True
        barges_in = event.get("force_barge_in") is True or event.get("overlap_action") == "barge_in"
        return [_STOP_REPLY, *events] if barges_in and self._responding else events

    def _acked_response(self, event: Json) -> object:
        """The response that an acknowledgement is about.

        Their acks may name the response, its item, or neither.
        """
        item_id = event.get("item_id")
        by_item = isinstance(item_id, str) and item_id.removeprefix(_REPLY_ITEM_PREFIX)
        return event.get("response_id") or by_item or self._response_id

    def outbound(self, event: Json) -> list[Json]:
        match event["type"]:
            case "session.created" | "session.updated" | "session.resumed":
                return self._describe_session(event)
            case "response.created" | "response.done" as kind:
                self._responding = kind == "response.created"
                return [event | {"response_id": event["response"]["id"]}]
            case "response.content_part.added":
                self._response_id = event["response_id"]
                scope = {key: value for key, value in event.items() if key != "part"}
                speak = {"type": "response.speak", "metadata": {"epoch": 0, "model_speak": True}}
                return [event, scope | speak]
            case "response.output_audio.delta":
                output = self._formats.output
                described = {"format": output.name, "sample_rate_hz": output.rate_hz}
                return [event | described | {"delta": output.to_client(event["delta"])}]
            case "response.listen":
                metadata = event["response"]["metadata"] | {"model_listen": True}
                response = event["response"] | {"metadata": metadata}
                return [event | {"session_id": self._session_id, "epoch": 0, "response": response}]
            case "session.fields_ignored":
                return []  # vLLM-Omni's clients expect `session.created` first, and nothing new.
            case "conversation.item.added":
                return [event, event | {"type": "conversation.item.created"}]
            case "playback.acknowledged":
                return [event | {"event": event | {"session_id": self._session_id, "epoch": 0}}]
            case "error":
                error = event["error"]
                code = _ERROR_CODES.get(error["code"], error["code"])
                return [event | {"error": error | {"code": code}}]
        return [event]

    def _describe_session(self, event: Json) -> list[Json]:
        kind = event["type"]
        if kind == "session.updated":
            self._formats, self._auto_response = self._asked_formats, self._asked_auto_response
        self._session_id = event["session"]["id"]
        event = event | {"session": from_ga_session(event["session"], self._formats)}
        if kind == "session.created" and not self.client_speaks_first:
            return [event, {"type": "session.updated", "session": event["session"]}]
        if kind == "session.created":
            # Their client takes its settings from this event, so it waits for the first update.
            self._held_greeting = event
            return []
        if greeting := self._held_greeting:
            self._held_greeting = None
            return [greeting | {"session": event["session"]}, event]
        if kind == "session.updated" and self._update_is_ours:
            self._update_is_ours = False
            return []
        return [event]
