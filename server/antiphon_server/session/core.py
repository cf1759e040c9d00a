"""A session's rules as synchronous calls, so that a race is tested by ordering its inputs."""

from collections.abc import Iterator, Sequence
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
from antiphon_server.session.errors import Refused
from antiphon_server.session.input.buffer import InputBuffer
from antiphon_server.session.input.decoder import InputDecoder
from antiphon_server.session.input.transcripts import Transcripts
from antiphon_server.session.items import Item, MessageItem, size_chars
from antiphon_server.session.limits import (
    MAX_HISTORY_CHARS,
    MAX_ITEM_AUDIO_S,
    MAX_TURNS_AWAITING_TEXT,
)
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.settings import SessionSettings


class Session:
    """After each call here, or on `input` or `replies`, the caller calls `replies.advance`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._transcripts = Transcripts(context)
        self.replies = Replies(context, self._transcripts)
        self.input = InputBuffer(context, self._transcripts, self.replies)
        self._setup: SessionSetup | None = None
        self._configure_engine()

    @property
    def takes_input(self) -> bool:
        """False while the client's next event must wait for the engine."""
        return self._transcripts.awaited < MAX_TURNS_AWAITING_TEXT and not self.input.awaits_verdict

    @property
    def at_rest(self) -> bool:
        return not (self.input.in_turn or self._transcripts.awaited or self.replies.busy)

    def apply(self, command: commands.Command) -> Pcm:
        """Returns the frames whose scores `input.add_scores` now needs. Raises `Refused`."""
        conversation = self.context.conversation
        match command:
            case commands.AppendAudio():
                return self.input.append(command.data)
            case commands.UpdateSettings():
                return self._update(command.change(self.context.settings))
            case VideoFrames():
                self._check_images("video_frames")
                self.input.show(command)
            case commands.CommitAudio():
                self.input.commit()
                if command.wants_answer:
                    self.replies.answer_turn(asked=True)
            case commands.ClearAudio():
                self.input.clear()
            case commands.CreateItem(item, previous_item_id, samples=samples):
                self._create_item(item, previous_item_id, samples)
            case commands.RetrieveItem(item_id):
                item = conversation.require(item_id, "item_retrieve_invalid_item_id")
                self.context.emit(events.ItemRetrieved(item))
            case commands.DeleteItem(item_id):
                item = conversation.require(item_id, "item_delete_invalid_item_id")
                conversation.items.remove(item)
                self._configure_engine()
                self.context.emit(events.ItemDeleted(item_id))
            case commands.TruncateItem(item_id, audio_end_ms):
                self.replies.truncate(item_id, audio_end_ms)
            case commands.CreateResponse():
                self._create_response(command)
            case commands.CancelResponse(response_id):
                self.replies.cancel(response_id)
            case commands.ClearOutput():
                self.replies.clear_output()
            case commands.AcknowledgePlayback(response_id, played_ms, committed_ms):
                self.replies.acknowledge(response_id, played_ms, committed_ms)
            case commands.Abandon(failure):
                self.abandon(failure)
            case _:
                assert_never(command)
        return pcm.NO_SAMPLES

    def decode_recording(self, recording: bytes) -> Iterator[Pcm]:
        """A created item's audio, in pieces that each take little time. Raises `Refused`."""
        audio_format = self.context.settings.audio.input.format
        bytes_per_s = audio_format.rate_hz * pcm.bytes_per_sample(audio_format.type)
        if len(recording) > MAX_ITEM_AUDIO_S * bytes_per_s:
            message = f"An item holds at most {MAX_ITEM_AUDIO_S} s of audio. Append longer audio."
            raise Refused("audio_too_long", message, "item.content")
        decoder = InputDecoder(audio_format)
        for start in range(0, len(recording), bytes_per_s):
            yield decoder.push(recording[start : start + bytes_per_s])
        yield decoder.finish()

    def on_engine_event(self, event: EngineEvent) -> None:
        match event:
            case Transcript():
                self._transcripts.on_transcript(event)
                self.input.on_transcript()
            case ReplyAudio() | ReplyText() | ToolCall() | ReplyEnded():
                self.replies.on_output(event)
            case Draft():
                self.input.on_draft(event)
            case ReplyStarted():
                self.replies.on_started(event)
            case ReplyDeclined():
                self.replies.on_listening(event)
            case Failed():
                self._on_failure(event)
            case _:
                assert_never(event)

    def abandon(self, failure: Failed) -> None:
        """The session is ending, so give every turn and response that is under way its end."""
        self.input.commit_open_turn()
        self.input.accepts_new_turns = False
        self._transcripts.fail_all(failure)
        self.replies.fail_all(failure)

    def _update(self, settings: SessionSettings) -> Pcm:
        self._check_tools(settings, "session.tools")
        self.context.settings = settings
        self._configure_engine()
        self.context.emit(events.SessionUpdated(self.context.session_id, settings))
        return self.input.reconfigure(settings.audio.input)

    def _create_item(self, item: Item, after: str | None, samples: Sequence[Pcm]) -> None:
        conversation = self.context.conversation
        if conversation.find(item.id) or self._transcripts.knows(item.id):
            message = f"An item with id {item.id!r} already exists."
            raise Refused("item_create_duplicate_item_id", message, "item.id")
        self._check_items([item], "item")
        parts = item.parts if isinstance(item, MessageItem) else []
        index = next((i for i, part in enumerate(parts) if part.text is None), None)
        if index is not None and not samples:
            raise Refused("invalid_value", "The item's audio is empty.", "item.content")
        conversation.insert(item, after)
        self._configure_engine()
        self.context.announce(item)
        if index is not None:
            turn = self._transcripts.open(item.id, index)
            for piece in samples:
                self._transcripts.feed(turn, piece, len(piece))
            self._transcripts.commit(turn, parts[index])

    def _create_response(self, command: commands.CreateResponse) -> None:
        require = self.context.conversation.require
        items = tuple(
            require(entry, "invalid_value", f"response.input[{index}].id")
            if isinstance(entry, str)
            else entry
            for index, entry in enumerate(command.input or ())
        )
        if self.context.settings.type == "transcription":
            message = "A transcription session makes no responses. Use a realtime session."
            raise Refused("unsupported_event", message, "type")
        self._check_tools(command.options.settings, "response.tools")
        self._check_items(items, "response.input")
        self.replies.create(command.options, None if command.input is None else items)

    def _on_failure(self, failure: Failed) -> None:
        if failure.turn_id:
            self._transcripts.on_failure(failure.turn_id, failure)
            self.input.on_failure(failure)
        if failure.reply_id:
            self.replies.on_failure(failure.reply_id, failure)
        if failure.fatal:
            self.abandon(failure)
        if failure.fatal or not (failure.turn_id or failure.reply_id):
            self.context.emit(failure)

    def _configure_engine(self) -> None:
        settings = self.context.settings
        setup = SessionSetup(
            wants_replies=settings.type == "realtime",
            instructions=settings.instructions,
            ref_audio=settings.ref_audio,
            still_image=self.context.conversation.latest_image(),
        )
        if setup != self._setup:
            self._setup = setup
            self.context.engine.configure(setup)

    def _check_items(self, items: Sequence[Item], param: str) -> None:
        if sum(map(size_chars, items)) > MAX_HISTORY_CHARS:
            message = f"'{param}' holds at most {MAX_HISTORY_CHARS} characters."
            raise Refused("item_too_large", message, param)
        messages = (item for item in items if isinstance(item, MessageItem))
        if any(part.kind == "input_image" for item in messages for part in item.parts):
            self._check_images(f"{param}.content")

    def _check_images(self, param: str) -> None:
        engine = self.context.engine_info
        if not engine.takes_images:
            message = f"The {engine.name} engine takes no images or video; the minicpm engine does."
            raise Refused("unsupported_content_type", message, param)

    def _check_tools(self, settings: SessionSettings, param: str) -> None:
        engine = self.context.engine_info
        if settings.tools and engine.tools == "refused":
            message = f"The {engine.name} engine cannot call tools."
            raise Refused("unsupported_parameter", message, param)
