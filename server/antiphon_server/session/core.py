"""A session's rules behind one synchronous entrance, so a race is tested by ordering inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import assert_never

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.engine import (
    Draft,
    EngineEvent,
    Failed,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    SessionSetup,
    ToolCall,
    Transcript,
)
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_server.session import commands, events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import require_calls
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import MAX_IGNORED_FIELDS, in_effect
from antiphon_server.session.input.buffer import InputBuffer
from antiphon_server.session.input.decoder import InputDecoder
from antiphon_server.session.input.keypad import Keypad
from antiphon_server.session.input.transcripts import Transcripts
from antiphon_server.session.inputs import (
    CallerLeft,
    Drain,
    InputStalled,
    SessionInput,
    SpeechScores,
    VerdictDeadline,
)
from antiphon_server.session.items import (
    Item,
    MessageItem,
    ResultItem,
    size_chars,
    snapshot_as_heard,
)
from antiphon_server.session.limits import (
    MAX_HISTORY_CHARS,
    MAX_ITEM_AUDIO_S,
    MAX_TURNS_AWAITING_TEXT,
)
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.output.tracker import PlaybackTracker
from antiphon_server.session.settings import SessionSettings
from antiphon_server.session.tools.port import ToolNews, ToolPort
from antiphon_server.session.tools.server_tools import ServerTools


class Session:
    """One conversation's state and rules.

    `receive` is the only way to change a session. Its events go to `Context.emit`.
    """

    def __init__(self, context: Context, tools: ToolPort) -> None:
        self._context = context
        self._transcripts = Transcripts(context)
        self._playbacks = PlaybackTracker(context)
        self._replies = Replies(context, self._transcripts, self._playbacks)
        self._tools = self._replies.tools = ServerTools(context, tools, self._replies)
        self._input = InputBuffer(context, self._transcripts, self._replies)
        self._keypad = Keypad(context, self._replies)
        self._setup: SessionSetup | None = None
        self.ignored: dict[str, str] = {}
        """Every field so far that had no effect, with the reason."""
        self._name_ignored(context.settings.ignored)
        self._configure_engine()
        self._tools.servers.connect(context.settings)

    @property
    def settings(self) -> SessionSettings:
        return self._context.settings

    @property
    def takes_input(self) -> bool:
        """Whether it is ready for more audio.

        False while the caller's next audio must wait for the engine.
        """
        has_room = self._transcripts.awaited < MAX_TURNS_AWAITING_TEXT
        return has_room and not self._input.awaits_verdict

    @property
    def is_talked_over(self) -> bool:
        """The caller speaks on over a reply, which plays until their first words are known."""
        return self._input.is_paused_in_speech

    @property
    def is_replying(self) -> bool:
        return self._replies.busy or self._tools.is_working

    @property
    def at_rest(self) -> bool:
        is_working = self._transcripts.awaited or self.is_replying
        return self._input.at_rest and not (is_working or self._playbacks.player_is_busy)

    @property
    def pending_bytes(self) -> int:
        """Input audio that no turn owns yet."""
        return self._input.pending_bytes

    def receive(self, received: SessionInput, now_s: float) -> Pcm:
        """Take one input.

        Returns frames whose `SpeechScores` must come before more audio. Raises `Refused`.
        """
        self._context.now_s = now_s
        frames = pcm.NO_SAMPLES
        match received:
            case commands.AppendAudio():
                self._context.input_has_stalled = False
                if len(frames := self._input.append(received.data)):
                    return frames  # Nothing can become due until they have been scored.
            case SpeechScores():
                self._input.add_scores(received.probabilities)
            case commands.UpdateSettings():
                frames = self._update(received.change(self._context.settings))
            case VerdictDeadline():
                self._input.on_deadline()
            case InputStalled():
                self._context.input_has_stalled = True
                self._input.on_stall()
            case CallerLeft():
                self._input.deliver_assents()
            case Drain():
                self._input.drain(commits_open_turn=received.commits_open_turn)
            case _ if isinstance(received, EngineEvent):
                self._on_engine_event(received)
            case _ if isinstance(received, ToolNews):
                self._tools.on_news(received)
            case _:
                self._handle(received)
        self._tools.advance()
        self._replies.advance()
        return frames

    def decode_recording(self, recording: bytes) -> Iterator[Pcm]:
        """A created item's audio, in pieces that each take little time. Raises `Refused`."""
        audio_format = self._context.settings.audio.input.format
        bytes_per_s = audio_format.rate_hz * pcm.bytes_per_sample(audio_format.type)
        if len(recording) > MAX_ITEM_AUDIO_S * bytes_per_s:
            message = f"An item holds at most {MAX_ITEM_AUDIO_S} s of audio. Append longer audio."
            raise Refused("audio_too_long", message, "item.content")
        decoder = InputDecoder(audio_format)
        for start in range(0, len(recording), bytes_per_s):
            yield decoder.push(recording[start : start + bytes_per_s])
        yield decoder.finish()

    def _handle(self, command: commands.Request) -> None:
        conversation = self._context.conversation
        match command:
            case commands.Played(response_id, played_ms):
                self._playbacks.on_played(response_id, played_ms)
            case VideoFrames():
                self._check_images("video_frames")
                self._input.show(command)
            case commands.CommitAudio():
                self._input.commit()
                if command.wants_answer:
                    self._replies.answer_turn(asked=True)
            case commands.ClearAudio():
                self._input.clear()
            case commands.EndInput():
                self._input.drain(commits_open_turn=True)
            case commands.PressKey():
                self._keypad.press(command)
            case commands.EndKeys():
                self._keypad.end_string()
            case commands.WatchSilence(timeout_ms):
                self._context.default_idle_timeout_ms = timeout_ms
            case commands.CreateItem(item, previous_item_id, samples=samples):
                self._create_item(item, previous_item_id, samples)
                self._name_ignored(command.ignored)
            case commands.RetrieveItem(item_id):
                item = conversation.require(item_id, "item_retrieve_invalid_item_id")
                self._context.emit(events.ItemRetrieved(snapshot_as_heard(item)))
            case commands.DeleteItem(item_id):
                item = conversation.require(item_id, "item_delete_invalid_item_id")
                conversation.items.remove(item)
                self._configure_engine()
                self._context.emit(events.ItemDeleted(item_id))
            case commands.TruncateItem(item_id, audio_end_ms):
                self._replies.truncate(item_id, audio_end_ms)
            case commands.CreateResponse():
                self._create_response(command)
            case commands.ReplyWhenFree():
                self._replies.create_when_free()
            case commands.Say(text):
                self._replies.recitals.say(text)
            case commands.Greet():
                self._replies.recitals.greet()
            case commands.CancelResponse(response_id):
                self._replies.cancel(response_id)
            case commands.ClearOutput():
                self._replies.clear_output()
            case commands.AttachPlayer():
                self._context.playout.has_player = True
            case commands.AcknowledgePlayback(response_id, played_ms, committed_ms):
                self._playbacks.acknowledge(response_id, played_ms, committed_ms)
            case commands.AllowTransfer():
                self._tools.built_in.can_transfer = True
            case commands.TransferFailed(reason):
                self._tools.built_in.on_transfer_failed(reason)
            case commands.Abandon(failure):
                self._abandon(failure)
            case _:
                assert_never(command)

    def _on_engine_event(self, event: EngineEvent) -> None:
        match event:
            case Transcript():
                self._transcripts.on_transcript(event)
                self._input.on_transcript()
            case ReplyAudio() | ReplyText() | ToolCall() | ReplyEnded():
                self._replies.on_output(event)
            case Draft():
                self._input.on_draft(event)
            case ReplyStarted():
                self._replies.on_started(event)
            case ReplyDeclined():
                self._replies.on_declined(event)
            case Failed():
                self._on_failure(event)
            case _:
                assert_never(event)

    def _abandon(self, failure: Failed) -> None:
        """The session is ending, so give every turn and response that is under way its end."""
        self._input.drain(commits_open_turn=True)
        self._transcripts.fail_all(failure)
        self._replies.fail_all(failure)
        self._tools.abandon()

    def _update(self, settings: SessionSettings) -> Pcm:
        self._check_tools(settings, "session")
        has_begun = self._context.conversation.items or self.is_replying
        if has_begun and settings.agent and not self.settings.agent:
            message = "An agent must be chosen before the conversation begins."
            raise Refused("conversation_has_begun", message, "session.model")
        self._context.settings = settings = self._in_effect(settings)
        self._configure_engine()
        self._context.emit(events.SessionUpdated(self._context.session_id, settings))
        self._tools.servers.connect(settings)
        return self._input.reconfigure(settings.audio.input)

    def _in_effect(self, settings: SessionSettings) -> SessionSettings:
        settings = in_effect(settings, self._context.engine_info)
        self._name_ignored(settings.ignored)
        return settings

    def _name_ignored(self, reasons: Mapping[str, str]) -> None:
        new = [pair for pair in reasons.items() if pair[0] not in self.ignored]
        if new := new[: MAX_IGNORED_FIELDS - len(self.ignored)]:
            self.ignored.update(new)
            self._context.emit(events.FieldsIgnored(tuple(new)))

    def _create_item(self, item: Item, after: str | None, samples: Sequence[Pcm]) -> None:
        conversation = self._context.conversation
        if conversation.find(item.id) or self._transcripts.knows(item.id):
            message = f"An item with id {item.id!r} already exists."
            raise Refused("item_create_duplicate_item_id", message, "item.id")
        self._check_items([item], "item")
        item = self._from_client(item)
        parts = item.parts if isinstance(item, MessageItem) else []
        index = next((i for i, part in enumerate(parts) if part.text is None), None)
        if index is not None and not samples:
            raise Refused("invalid_value", "The item's audio is empty.", "item.content")
        conversation.insert(item, after)
        self._configure_engine()
        self._context.announce(item)
        if isinstance(item, ResultItem):
            self._replies.on_result(item.call_id)
        self._tools.on_item_created(item)
        if index is not None:
            turn = self._transcripts.open(item.id, index)
            self._transcripts.reveal(turn)
            for piece in samples:
                self._transcripts.feed(turn, piece, len(piece))
            self._transcripts.commit(turn, parts[index])

    def _create_response(self, command: commands.CreateResponse) -> None:
        require = self._context.conversation.require
        items = tuple(
            require(entry, "invalid_value", f"response.input[{index}].id")
            if isinstance(entry, str)
            else self._from_client(entry)
            for index, entry in enumerate(command.input or ())
        )
        if self._context.settings.type == "transcription":
            message = "A transcription session makes no responses. Use a realtime session."
            raise Refused("unsupported_event", message, "type")
        self._check_tools(command.options.settings, "response")
        self._check_items(items, "response.input")
        require_calls(items, "response.input[{}].call_id")
        options = replace(command.options, settings=self._in_effect(command.options.settings))
        self._replies.create(options, None if command.input is None else items)
        if options.settings.tools != self.settings.tools:
            self._tools.servers.connect(options.settings)

    def _from_client(self, item: Item) -> Item:
        """An agent's model takes whatever a client writes as no more than the caller's word."""
        if not (self.settings.agent and isinstance(item, MessageItem)):
            return item
        if item.role == "system":
            self._name_ignored({"item.role": "an agent takes no system message from a client"})
        return replace(item, is_unverified=True)

    def _on_failure(self, failure: Failed) -> None:
        if failure.turn_id:
            self._transcripts.on_failure(failure.turn_id, failure)
            self._input.on_failure(failure)
        if failure.reply_id:
            self._replies.on_failure(failure.reply_id, failure)
        if failure.fatal:
            self._abandon(failure)
        if failure.fatal or not (failure.turn_id or failure.reply_id):
            self._context.emit(failure)

    def _configure_engine(self) -> None:
        settings = self._context.settings
        setup = SessionSetup(
            wants_replies=settings.type == "realtime",
            instructions=settings.instructions,
            ref_audio=settings.ref_audio,
            still_image=self._context.conversation.latest_image(),
        )
        if setup != self._setup:
            self._setup = setup
            self._context.engine.configure(setup)

    def _check_items(self, items: Sequence[Item], param: str) -> None:
        if sum(map(size_chars, items)) > MAX_HISTORY_CHARS:
            message = f"'{param}' holds at most {MAX_HISTORY_CHARS} characters."
            raise Refused("item_too_large", message, param)
        self._tools.check_from_client(items, param)
        messages = (item for item in items if isinstance(item, MessageItem))
        if any(part.kind == "input_image" for item in messages for part in item.parts):
            self._check_images(f"{param}.content")

    def _check_images(self, param: str) -> None:
        engine = self._context.engine_info
        if not engine.takes_images:
            message = f"The {engine.name} engine takes no images or video; the minicpm engine does."
            raise Refused("unsupported_content_type", message, param)

    def _check_tools(self, settings: SessionSettings, param: str) -> None:
        engine = self._context.engine_info
        if settings.tools and engine.tools == "refused" and not settings.agent:
            message = f"The {engine.name} engine cannot call tools."
            raise Refused("unsupported_parameter", message, f"{param}.tools")
        self._tools.servers.check(settings, param)
