"""One reply: turns the engine's stream into a response's items, in OpenAI's order."""

from dataclasses import replace
from enum import Enum, auto
from typing import TypeAlias

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import Pcm, Resampler
from antiphon_engine.contract.engine import Failed, ToolCall, Usage
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import ROOT
from antiphon_server.session.interruption import Interruption
from antiphon_server.session.items import (
    CallItem,
    ContentPart,
    Item,
    ItemStatus,
    MessageItem,
    OutputItem,
    ServerCallItem,
    ToolError,
    is_private,
)
from antiphon_server.session.output.playback import Playback
from antiphon_server.session.response import CancelReason, Response, ResponseOptions, ResponseStatus
from antiphon_server.session.settings import AudioFormat
from antiphon_server.session.tools.offer import Offer

_Written: TypeAlias = MessageItem | CallItem | ServerCallItem
_CUT_OFF = ToolError("tool_execution_error", "Not run: the response ended amid the call.")


class Origin(Enum):
    CLIENT = auto()
    """A request whose sender waits for a response, even if the reply never starts."""
    SERVER = auto()
    """The answer to a turn, or a reply that was wanted whenever the floor was free."""
    MODEL = auto()


class Stage(Enum):
    WAITING = auto()
    """For the transcripts of committed turns, or for the caller to finish speaking."""
    ASKED = auto()
    STARTED = auto()


def item_id_of(reply_id: str) -> str:
    return f"item_{reply_id}"


class Reply:
    def __init__(
        self,
        context: Context,
        reply_id: str,
        options: ResponseOptions,
        origin: Origin,
        items: tuple[Item, ...] | None = None,
    ) -> None:
        self.id = reply_id
        self.options = options
        self.origin = origin
        self.input = items
        """The items to answer, in place of the conversation."""
        self.resumes: Interruption | None = None
        self.stage = Stage.WAITING
        self.is_announced = False
        """The client has had `response.created`."""
        self.misses_result = False
        """A tool's result has come since this reply was wanted."""
        self.offer = Offer()
        self.playback = Playback(reply_id)
        self._context = context
        self._resampler: Resampler | None = None
        self._samples_generated = 0
        self._samples_sent = 0
        self._item: _Written | None = None
        """The item being written."""
        self._output: events.Output | None = None
        self._finished_items: list[OutputItem] = []
        self._follows_id = context.conversation.last_id
        """Its place: before any turn that it does not answer."""

    @property
    def sees_later_items(self) -> bool:
        """Its request is not made yet, and will hold whatever joins the conversation first."""
        return self.stage is Stage.WAITING and self.input is None and not self.options.recite

    @property
    def _format(self) -> AudioFormat:
        return self.options.settings.audio.output.format

    @property
    def _has_output(self) -> bool:
        return bool(self._item or self._finished_items)

    @property
    def gives_way(self) -> bool:
        """A client's new request takes this reply's place, where it would otherwise be refused."""
        is_unknown = self.origin is Origin.SERVER and not self.is_announced
        is_held = self.is_announced and self.stage is Stage.WAITING
        is_stale = self.misses_result and not self._has_output
        return not self.options.recite and (is_unknown or is_held or is_stale)

    def ask(self) -> None:
        if self.input is None:
            self._follows_id = self._context.conversation.last_id
        self.stage = Stage.ASKED

    def announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            self._context.emit(events.ResponseCreated(self._response()))

    def add_text(self, text: str, spoken_ends: tuple[int, ...] | None = None) -> None:
        if text and (message := self._message()) and self._output:
            part = message.parts[0]
            part.text = (part.text or "") + text
            if message.playback:
                message.playback.speech.add(text, spoken_ends)
            self._context.emit(events.TextDelta(self._output, text))

    def add_audio(self, samples: Pcm) -> None:
        if not self.options.settings.spoken or not self._message():
            return
        engine_rate_hz = self._context.engine_info.output_rate_hz
        self._resampler = self._resampler or Resampler(engine_rate_hz, self._format.rate_hz)
        self._samples_generated += len(samples)
        self.playback.speech.audio_ms = self._samples_generated * 1000 / engine_rate_hz
        if self._context.settings.audio.input.turn_detection:
            self._context.judges.overlap.add_reply_audio(samples)
        self._send_audio(self._resampler.push(samples))

    def add_call(self, call: ToolCall) -> None:
        item = self._item
        if not (isinstance(item, CallItem | ServerCallItem) and item.call_id == call.call_id):
            item = self.offer.new_item(call)
            self._begin(item)
        arguments, attachment = item.arguments + call.arguments, call.attachment or item.attachment
        self._item = replace(item, arguments=arguments, attachment=attachment)
        self._context.conversation.replace(self._item)
        if call.arguments and self._output:
            self._context.emit(events.TextDelta(self._output, call.arguments))

    def finish(
        self,
        status: ResponseStatus,
        usage: Usage,
        cause: CancelReason | Failed | None = None,
    ) -> Response:
        self._end_item(status)
        response = replace(
            self._response(),
            status=status,
            output=tuple(map(self._as_it_stands, self._finished_items)),
            usage=usage,
            cancel_reason=cause if isinstance(cause, str) else None,
            failure=cause if isinstance(cause, Failed) else None,
        )
        self._context.emit(events.ResponseDone(response))
        return response

    def _as_it_stands(self, item: OutputItem) -> OutputItem:
        """A call that the server runs may have ended before its response."""
        newer = isinstance(item, ServerCallItem) and self._context.conversation.find(item.id)
        return newer if isinstance(newer, ServerCallItem) else item

    def _response(self) -> Response:
        conversation_id = None if self.options.out_of_band else self._context.conversation.id
        return Response(self.id, self.options, conversation_id)

    def _message(self) -> MessageItem | None:
        """The reply's one message, begun if need be. None once tool calls have begun."""
        if self._item is None:
            spoken = self.options.settings.spoken
            item = MessageItem(item_id_of(self.id), "assistant", [], "in_progress")
            self._begin(item)
            item.parts.append(ContentPart("output_audio" if spoken else "output_text", ""))
            item.playback = self.playback if spoken else None
            self._output = self._output_of(item)
            self._context.emit(events.PartAdded(self._output))
        return self._item if isinstance(self._item, MessageItem) else None

    def _send_audio(self, samples: Pcm) -> None:
        if not len(samples) or self._output is None:
            return
        self._samples_sent += len(samples)
        added_ms = self._samples_sent * 1000 // self._format.rate_hz - self.playback.sent_ms
        self._context.playout.add(self.playback, added_ms, self._context.now_s)
        self._context.emit(events.AudioDelta(self._output, pcm.encode(samples, self._format.type)))

    def _output_of(self, item: _Written) -> events.Output:
        frozen = item.snapshot() if isinstance(item, MessageItem) else item
        return events.Output(self.id, len(self._finished_items), frozen)

    def _begin(self, item: _Written) -> None:
        self._end_item("completed")
        self._item, self._output = item, None if is_private(item) else self._output_of(item)
        if self._output:
            self._context.emit(events.OutputAdded(self._output))
        if not self.options.out_of_band:
            conversation = self._context.conversation
            follows_id = self._follows_id
            is_known = follows_id == ROOT or conversation.find(follows_id)
            conversation.insert(item, follows_id if is_known else None)
            self._follows_id = item.id
            if self._output:
                previous_id = conversation.previous_id(item.id)
                self._context.emit(events.ItemAdded(self._output.item, previous_id))

    def _end_item(self, status: ResponseStatus) -> None:
        item, conversation = self._item, self._context.conversation
        if item is None:
            return
        item_status: ItemStatus = "completed" if status == "completed" else "incomplete"
        resampler, self._resampler = self._resampler, None
        if isinstance(item, CallItem | ServerCallItem):
            arguments = item.arguments or ("{}" if status == "completed" else "")
            item = replace(item, arguments=arguments, status=item_status)
            if isinstance(item, ServerCallItem) and status != "completed":
                item = replace(item, error=_CUT_OFF)
            conversation.replace(item)
        else:
            item.status = item_status
            self.playback.speech.complete = status in ("completed", "incomplete")
            if resampler and self.playback.speech.complete:
                self._send_audio(resampler.flush())
        output = self._output_of(item)
        self._item = self._output = None
        if not is_private(item):
            self._finished_items.append(output.item)
        if isinstance(item, ServerCallItem) and status == "completed":
            self._context.emit(events.ToolCallWritten(output))
            self.offer.run(output, self.offer.route_of(item.offered_name))
        elif not is_private(item):
            self._context.emit(events.OutputDone(output))
            self._context.finish(item)
