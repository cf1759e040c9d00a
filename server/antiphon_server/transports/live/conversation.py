"""Live's events as a session's commands, and the reverse. It waits for nothing."""

from collections.abc import Callable

import numpy as np

from antiphon_engine.audio import pcm
from antiphon_engine.contract.engine import EngineInfo, Failed
from antiphon_engine.contract.ids import new_id
from antiphon_server.session import commands, events
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import ContentPart, MessageItem, Role
from antiphon_server.session.response import Response
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.parsing import Json, audio_of, missing, validate
from antiphon_server.transports.live.client_events import (
    ContextAppend,
    FunctionOutput,
    backend_item,
    unsupported,
)
from antiphon_server.transports.live.config import DELEGATE, LiveConfig
from antiphon_server.transports.live.delegation import Delegations
from antiphon_server.transports.live.output import LiveOutput
from antiphon_server.transports.live.transcripts import InputTranscript

Change = tuple[list[commands.Command], Json | None]
"""Commands, and the event that tells the client once they have been applied."""

# As the user's message, because many chat templates answer nothing else.
_COMMENTARY = (
    "(This is from the application, and the user has not heard it. "
    "Act on it, or tell the user in your own words.)\n{}"
)
_BACKGROUND = "(This is from the application, and the user has not heard it.)\n{}"
_NO_TYPED_TEXT = "This model answers speech, and cannot read typed text."


class LiveConversation:
    def __init__(
        self,
        session_id: str,
        config: LiveConfig,
        defaults: SessionSettings,
        engine: EngineInfo,
        send: Callable[[Json], None],
    ) -> None:
        self.output = LiveOutput(config.audio.format, send)
        self.transcript = InputTranscript(send)
        self._session_id = session_id
        self._config = config
        self._defaults = defaults
        self._engine = engine
        self._send = send
        self._settings = config.to_settings(defaults, engine)
        self._added_instructions = ""
        self._delegations = Delegations()
        self._received_bytes = 0
        self._sample_bytes = pcm.bytes_per_sample(config.audio.format.type)
        self._is_muted = False

    def describe(self) -> Json:
        return self._config.render(self._session_id, self._settings)

    def start(self) -> Change:
        history = self._config.input if self._engine.reads_text else ()
        started = {"type": "session.started", "session": self.describe()}
        items = (commands.CreateItem(message.to_item()) for message in history)
        return [*items, commands.Greet()], started

    def append(self, event: Json) -> commands.AppendAudio:
        audio = audio_of(event)
        self._received_bytes += len(audio)
        if self._is_muted:
            # Silence in its place keeps the clock going, and ends any turn that is open.
            silence = pcm.encode(np.zeros(len(audio), np.int16), self._config.audio.format.type)
            audio = silence[: len(audio)]
        return commands.AppendAudio(audio)

    def handle(self, event: Json) -> Change:
        """The change that a client's event asks for. Raises `Refused`."""
        match kind := event.get("type"):
            case "session.input_audio.mute" | "session.input_audio.unmute":
                self._is_muted = kind == "session.input_audio.mute"
                return [], {"type": f"{kind}d"}
            case "session.update":
                if event.get("session") is None:
                    raise missing("session")
                update = self._apply(
                    self._config.updated(event["session"]), self._added_instructions
                )
                return [update], {"type": "session.updated", "session": self.describe()}
            case (
                "session.instructions.append"
                | "session.thinking.append"
                | "session.commentary.append"
            ):
                added = self._append_context(kind, validate(ContextAppend, event))
                at_ms = self.output.position_ms
                return added, {"type": f"{kind}ed", "start_ms": at_ms, "end_ms": at_ms}
            case "response.item.create":
                self._require_backend(kind)
                new = backend_item(event)
                if isinstance(new, FunctionOutput):
                    result = self._delegations.answer(new.call_id, new.output)
                    return [commands.CreateItem(result)], None
                return [commands.CreateItem(new.to_item())], None
            case "response.create":
                self._require_backend(kind)
                self._delegations.ask_for_response()
                return [commands.ReplyWhenFree()], None
        raise unsupported(kind)

    def on_event(self, event: events.SessionEvent) -> list[commands.Command]:
        """Tell the client of a session's event. Returns the commands that the event calls for."""
        self.output.on_event(event)
        match event:
            case events.SpeechStarted(turn_id, at_ms):
                self.transcript.begin_turn(turn_id, at_ms)
            case events.SpeechStopped(turn_id, at_ms):
                self.transcript.end_turn(turn_id, at_ms)
            case events.Committed(turn_id):
                self.transcript.end_turn(turn_id, self._received_ms)
            case events.TranscriptDelta(turn_id, text):
                self.transcript.add(turn_id, text, self._received_ms)
            case events.TranscriptCompleted(turn_id):
                self.transcript.forget(turn_id)
            case events.TranscriptFailed(turn_id, failure):
                self.transcript.forget(turn_id)
                self._report(failure)
            case events.ResponseCreated() if self._engine.takes_own_turns:
                # The model has judged the turn to be over, so its transcript can be finished.
                return [commands.CommitAudio()]
            case events.ResponseDone(response):
                return self._on_response_done(response)
            case Failed():
                self._report(event)
        return []

    def note_ignored_history(self) -> None:
        """Tell the client that the model cannot read its history.

        Not an error, since clients send their history whenever they reconnect.
        """
        if self._config.input and not self._engine.reads_text:
            message = f"'session.input' was left out. {_NO_TYPED_TEXT}"
            self._send({"type": "info", "code": "unsupported_by_model", "message": message})

    @property
    def _received_ms(self) -> int:
        samples = self._received_bytes // self._sample_bytes
        return samples * 1000 // self._config.audio.format.rate_hz

    def _apply(self, config: LiveConfig, added_instructions: str) -> commands.UpdateSettings:
        settings = config.to_settings(self._defaults, self._engine, added_instructions)
        self._config, self._settings = config, settings
        self._added_instructions = added_instructions
        return commands.UpdateSettings(lambda _: settings)

    def _append_context(self, kind: str, append: ContextAppend) -> list[commands.Command]:
        self._delegations.check_client_delegation(append.delegation_id)
        if kind == "session.instructions.append":
            added = "\n\n".join(filter(None, (self._added_instructions, append.content)))
            return [self._apply(self._config, added)]
        if not self._engine.reads_text:
            raise Refused("unsupported_by_model", _NO_TYPED_TEXT, "type")
        if kind == "session.thinking.append":
            # An agent's model is given no system message that a client wrote.
            if self._settings.agent:
                return [_create_note("user", _BACKGROUND.format(append.content))]
            return [_create_note("system", append.content)]
        return [_create_note("user", _COMMENTARY.format(append.content)), commands.ReplyWhenFree()]

    def _require_backend(self, kind: str) -> None:
        if self._config.backend is None:
            message = f"{kind!r} needs a session that was started with Responses delegation."
            raise Refused("unsupported_event", message, "type")

    def _on_response_done(self, response: Response) -> list[commands.Command]:
        results: list[commands.Command] = []
        at_ms = self.output.position_ms
        if backend := self._config.backend:
            for event in self._delegations.to_backend(response, backend, at_ms):
                self._send(event)
        elif DELEGATE in self._settings.tools:
            for call in response.completed_calls:
                created, result = self._delegations.to_client(call, at_ms)
                results.append(commands.CreateItem(result))
                self._send(created)
        if response.failure:
            self._report(response.failure)
        return results

    def _report(self, failure: Failed) -> None:
        # Work that the end of the session cut short is told of by `session.closed`.
        if failure.code != "session_closed":
            error = {"type": "server_error", "code": failure.code, "message": failure.message}
            self._send({"type": "error", "error": error})


def _create_note(role: Role, text: str) -> commands.CreateItem:
    return commands.CreateItem(MessageItem(new_id("item"), role, [ContentPart("input_text", text)]))
