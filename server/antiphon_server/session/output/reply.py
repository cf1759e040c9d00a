"""One reply: turns the engine's stream into a response's items, in OpenAI's order."""

from enum import Enum, auto

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Pcm, Resampler
from antiphon_engine.contract.engine import ToolCall
from antiphon_engine.contract.ids import new_id
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import ROOT
from antiphon_server.session.interruption import Interruption
from antiphon_server.session.items import CallItem, ContentPart, Item, MessageItem
from antiphon_server.session.output.playback import Playback
from antiphon_server.session.response import Response, ResponseOptions, ResponseStatus


class Origin(Enum):
    CLIENT = auto()
    TURN_DETECTION = auto()
    MODEL = auto()


class Stage(Enum):
    WAITING = auto()
    """For the transcripts of committed turns."""
    ASKED = auto()
    OPEN = auto()
    """The client has had `response.created`."""


def item_id_of(reply_id: str) -> str:
    return f"item_{reply_id}"


class Reply:
    def __init__(
        self, context: Context, reply_id: str, options: ResponseOptions, origin: Origin
    ) -> None:
        conversation_id = None if options.out_of_band else context.conversation.id
        self.id = reply_id
        self.options = options
        self.origin = origin
        self.input: tuple[Item, ...] | None = None
        """The items to answer, in place of the conversation."""
        self.resumes: Interruption | None = None
        self.stage = Stage.WAITING
        self.response = Response(reply_id, options, conversation_id)
        self.playback = Playback(reply_id)
        self._context = context
        self._format = options.settings.audio.output.format
        self._resampler: Resampler | None = None
        self._samples_generated = 0
        self._samples_sent = 0
        self._output: events.Output | None = None
        self._follows_id: str | None = None

    def ask(self) -> None:
        """Fix the reply's place: before anything that the model will not have seen."""
        items = self._context.conversation.items
        self._follows_id = items[-1].id if items else ROOT
        self.stage = Stage.ASKED

    def open(self) -> None:
        if self.stage is not Stage.OPEN:
            self.stage = Stage.OPEN
            self._context.emit(events.ResponseCreated(self.response))

    def add_text(self, text: str, spoken_ends: tuple[int, ...] | None = None) -> None:
        if text and (message := self._message()):
            output, part = message
            part.text = (part.text or "") + text
            self.playback.add_text(text, spoken_ends)
            self._context.emit(events.TextDelta(output, text))

    def add_audio(self, samples: Pcm) -> None:
        if not self.options.settings.spoken or not self._message():
            return
        engine_rate_hz = self._context.engine_info.output_rate_hz
        self._resampler = self._resampler or Resampler(engine_rate_hz, self._format.rate_hz)
        self._samples_generated += len(samples)
        self.playback.generated_ms = self._samples_generated * 1000 / engine_rate_hz
        if self._context.settings.audio.input.turn_detection:
            self._context.add_reply_audio(len(samples) * 1000 / engine_rate_hz)
            self._context.judges.overlap.add_reply_audio(samples)
        self._send_audio(self._resampler.push(samples))

    def add_call(self, call: ToolCall) -> None:
        output = self._output
        if not (
            output and isinstance(output.item, CallItem) and output.item.call_id == call.call_id
        ):
            output = self._begin(
                CallItem(new_id("item"), call.call_id, call.name, "", "in_progress")
            )
        if call.attachment and isinstance(output.item, CallItem):
            output.item.attachment = call.attachment
        if call.arguments and isinstance(output.item, CallItem):
            output.item.arguments += call.arguments
            self._context.emit(events.TextDelta(output, call.arguments))

    def finish(self, status: ResponseStatus) -> None:
        self.open()
        self._end_output(status)
        self.response.status = status
        self._context.emit(events.ResponseDone(self.response))

    def _message(self) -> tuple[events.Output, ContentPart] | None:
        """The reply's one message, begun if need be. None once tool calls have begun."""
        if self._output is None:
            spoken = self.options.settings.spoken
            item = MessageItem(item_id_of(self.id), "assistant", [], "in_progress")
            output = self._begin(item)
            item.parts.append(ContentPart("output_audio" if spoken else "output_text", ""))
            item.playback = self.playback if spoken else None
            self._context.emit(events.PartAdded(output))
        if self._output and isinstance(self._output.item, MessageItem):
            return self._output, self._output.item.parts[0]
        return None

    def _send_audio(self, samples: Pcm) -> None:
        if not len(samples) or self._output is None:
            return
        self._samples_sent += len(samples)
        sent_ms = self._samples_sent * 1000 // self._format.rate_hz
        self._context.playout.add(self.id, sent_ms - self.playback.sent_ms, self._context.now_s)
        self.playback.sent_ms = sent_ms
        self._context.emit(events.AudioDelta(self._output, pcm.encode(samples, self._format.type)))

    def _begin(self, item: MessageItem | CallItem) -> events.Output:
        self._end_output("completed")
        self._output = events.Output(self.id, len(self.response.output), item)
        self.response.output.append(item)
        self._context.emit(events.OutputAdded(self._output))
        if not self.options.out_of_band:
            conversation = self._context.conversation
            follows_id = self._follows_id
            is_known = follows_id == ROOT or (follows_id and conversation.find(follows_id))
            conversation.insert(item, follows_id if is_known else None)
            self._follows_id = item.id
            self._context.emit(events.ItemAdded(item, conversation.previous_id(item.id)))
        return self._output

    def _end_output(self, status: ResponseStatus) -> None:
        if self._output is None:
            return
        item = self._output.item
        resampler, self._resampler = self._resampler, None
        if isinstance(item, MessageItem) and status in ("completed", "incomplete"):
            self.playback.complete = True
            if resampler:
                self._send_audio(resampler.flush())
        if isinstance(item, CallItem) and status == "completed":
            item.arguments = item.arguments or "{}"
        item.status = "completed" if status == "completed" else "incomplete"
        self._context.emit(events.OutputDone(self._output))
        conversation = self._context.conversation
        if conversation.find(item.id):
            self._context.emit(events.ItemDone(item, conversation.previous_id(item.id)))
        self._output = None
