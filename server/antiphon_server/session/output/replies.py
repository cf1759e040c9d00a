"""Which replies run, when they start, how they end, and what was heard of them."""

from antiphon_engine.contract.engine import (
    Failed,
    FunctionResult,
    HistoryEntry,
    Message,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    ToolCall,
    Usage,
)
from antiphon_engine.contract.ids import new_id
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import history_of
from antiphon_server.session.errors import Refused
from antiphon_server.session.input.transcripts import Transcripts
from antiphon_server.session.interruption import Interruption
from antiphon_server.session.items import CallItem, Item, MessageItem
from antiphon_server.session.limits import MAX_ACKNOWLEDGEABLE_REPLIES, MAX_OUT_OF_BAND_REPLIES
from antiphon_server.session.output.playback import Playback
from antiphon_server.session.output.reply import Origin, Reply, Stage, item_id_of
from antiphon_server.session.output.reply_request import reply_request
from antiphon_server.session.response import CancelReason, ResponseOptions, ResponseStatus


class Replies:
    """At most one reply writes to the conversation. Out-of-band replies run beside it."""

    def __init__(self, context: Context, transcripts: Transcripts) -> None:
        self._context = context
        self._transcripts = transcripts
        self._live: dict[str, Reply] = {}
        self._playbacks: dict[str, Playback] = {}
        self._last_opened: Reply | None = None
        self._interruption: Interruption | None = None
        self._turn_unanswered = False
        self._speculating = False

    @property
    def busy(self) -> bool:
        return bool(self._live) or self._turn_unanswered

    @property
    def audible(self) -> bool:
        """A reply is on its way, or the caller is probably still playing one."""
        return self.busy or bool(self._context.playout.unplayed_ms(self._context.now_s))

    @property
    def speaking(self) -> bool:
        """A reply has begun to sound, and has more to come."""
        main = self._main()
        return bool((main and main.playback.sent_ms) or self._context.unplayed_ms)

    def create(self, options: ResponseOptions, items: tuple[Item, ...] | None) -> None:
        main = self._main()
        if options.out_of_band:
            if len(self._live) - bool(main) >= MAX_OUT_OF_BAND_REPLIES:
                raise Refused(
                    "too_many_responses",
                    f"At most {MAX_OUT_OF_BAND_REPLIES} out-of-band responses may run at once.",
                )
        elif main and main.origin is Origin.MODEL and options.metadata is None:
            return  # The model began its answer before the client could ask for it.
        elif main and main.origin is Origin.TURN_DETECTION and main.stage is not Stage.OPEN:
            self._cancel(main, "client_cancelled")  # The client's request takes its place.
        elif main:
            raise Refused(
                "conversation_already_has_active_response",
                f"Conversation already has an active response in progress: {main.id}.",
            )
        self._turn_unanswered &= options.out_of_band
        self._add(new_id("resp"), options, Origin.CLIENT).input = items

    def answer_turn(self, *, asked: bool = False) -> None:
        """A turn has ended. Its answer, if it gets one, waits for any reply under way."""
        realtime = self._context.settings.type == "realtime"
        self._turn_unanswered = realtime if asked else self._answers_turns()

    def advance(self) -> None:
        """Ask the engine for each reply that has nothing left to wait for."""
        if not self.busy or self._transcripts.awaited:
            return
        main = self._main()
        if self._turn_unanswered and not (main and main.stage is not Stage.WAITING):
            self._turn_unanswered = False
            if main is None:
                self._add_answer()
        for reply in self._live.values():
            if reply.stage is Stage.WAITING:
                reply.ask()
                history = self._history() if reply.input is None else history_of(reply.input)
                request = reply_request(reply.options, history)
                if reply.resumes:
                    request = reply.resumes.carry_on(request)
                self._context.engine.respond(reply.id, request)

    def speculate(self, transcript: str) -> None:
        """The open turn may be over, so let the engine start on its answer unseen."""
        if transcript and self._answers_turns() and not (self._main() or self._transcripts.awaited):
            self._speculating = True
            history = (*self._history(), Message("user", transcript))
            self._context.engine.speculate(reply_request(self._default_options(), history))

    def withdraw_speculation(self) -> None:
        if self._speculating:
            self._speculating = False
            self._context.engine.speculate(None)

    def barge_in(self) -> None:
        mode = self._context.settings.audio.input.turn_detection
        if mode and mode.interrupt_response:
            self._note_interruption()
            self._interrupt("turn_detected")

    def cancel(self, response_id: str | None) -> None:
        main = self._main()
        if response_id is None and (main or self._turn_unanswered):
            self._interrupt("client_cancelled")
        elif response_id in self._live:
            self._cancel(self._live[response_id], "client_cancelled")
            if main and main.id == response_id:
                self._stop_playback()
        # A cancel that crossed its `response.done` on the wire is no mistake.
        elif not (response_id in self._playbacks if response_id else self._playbacks or self._live):
            raise Refused(
                "response_cancel_not_active", "Cancellation failed: no active response found."
            )

    def clear_output(self) -> None:
        self._interrupt("client_cancelled")
        self._context.emit(events.OutputCleared(self._last_opened.id if self._last_opened else ""))

    def fail_all(self, failure: Failed) -> None:
        self._turn_unanswered = False
        for reply in list(self._live.values()):
            self.on_failure(reply.id, failure)

    def acknowledge(self, response_id: str, played_ms: int, committed_ms: int) -> None:
        playback = self._playbacks.get(response_id)
        if playback is None:
            message = f"There is no recent response with id {response_id!r}."
            raise Refused("playback_item_not_found", message, "response_id")
        playback.acknowledge(played_ms, committed_ms)
        if played_ms:
            self._context.playout.skip_to(response_id, self._context.now_s)
        self._report_heard(playback)
        item_id = item_id_of(response_id)
        item = self._context.conversation.find(item_id)
        settled = item is not None and item.status != "in_progress"
        self._context.emit(events.PlaybackAcknowledged(playback, item_id, settled))

    def truncate(self, item_id: str, end_ms: int) -> None:
        item = self._context.conversation.require(item_id, "item_truncate_invalid_item_id")
        if not isinstance(item, MessageItem) or item.playback is None:
            message = "Only the audio of the model's own replies can be truncated."
            raise Refused("unsupported_content_type", message, "item_id")
        reply_id, playout = item.playback.reply_id, self._context.playout
        item.playback.truncate(end_ms)
        if end_ms:
            playout.skip_to(reply_id, self._context.now_s)
        was_playing = playout.drop(reply_id, self._context.now_s) > 0
        if item.status == "in_progress":
            self._cancel(self._live[reply_id], "client_cancelled")
        else:
            self._report_heard(item.playback)
        if was_playing:
            self._stop_playback()
        self._context.emit(events.ItemTruncated(item_id, item.playback.committed_ms))

    def on_started(self, event: ReplyStarted) -> None:
        reply = self._live.get(event.reply_id) or self._adopt(event.reply_id)
        if reply:
            self._open(reply)

    def on_output(self, event: ReplyText | ReplyAudio | ToolCall | ReplyEnded) -> None:
        reply = self._live.get(event.reply_id)
        if reply is None or reply.stage is not Stage.OPEN:
            return
        match event:
            case ReplyText():
                reply.add_text(event.text, event.spoken_ends)
            case ReplyAudio():
                reply.add_audio(event.samples)
            case ToolCall():
                reply.add_call(event)
            case ReplyEnded():
                self._finish(reply, "incomplete" if event.hit_limit else "completed", event.usage)

    def on_listening(self, event: ReplyDeclined) -> None:
        reply = self._live.get(event.reply_id)
        if reply is None:
            return
        if reply.stage is Stage.OPEN or reply.options.needs_response:
            self._finish(reply, "completed", Usage())
            return
        del self._live[reply.id]
        self._context.emit(events.ModelListened())

    def on_failure(self, reply_id: str, failure: Failed) -> None:
        if reply := self._live.get(reply_id):
            reply.response.failure = failure
            self._finish(reply, "failed", self._context.engine.cancel(reply_id))

    def _main(self) -> Reply | None:
        return next((reply for reply in self._live.values() if not reply.options.out_of_band), None)

    def _history(self) -> tuple[HistoryEntry, ...]:
        return history_of(self._context.conversation.items)

    def _default_options(self) -> ResponseOptions:
        return ResponseOptions(self._context.settings)

    def _answers_turns(self) -> bool:
        settings = self._context.settings
        mode = settings.audio.input.turn_detection
        return settings.type == "realtime" and mode is not None and mode.create_response

    def _add(self, reply_id: str, options: ResponseOptions, origin: Origin) -> Reply:
        reply = self._live[reply_id] = Reply(self._context, reply_id, options, origin)
        return reply

    def _add_answer(self) -> None:
        cut = self._interruption
        if cut and cut.was_false(self._context.conversation.items, self._context.judges.overlap):
            self._add(new_id("resp"), cut.options, Origin.TURN_DETECTION).resumes = cut
        elif _invites_answer(self._history()):
            self._add(new_id("resp"), self._default_options(), Origin.TURN_DETECTION)
        else:
            self.withdraw_speculation()
            self._context.emit(events.ModelListened())

    def _note_interruption(self) -> None:
        context, last = self._context, self._last_opened
        if not (last and self.speaking):
            return
        reply_ids = {*context.playout.unplayed_ms(context.now_s), *self._live}
        items = context.conversation.items
        messages = [
            item
            for item in items
            if isinstance(item, MessageItem) and item.playback
            if item.playback.reply_id in reply_ids
        ]
        # After a tool call the client asks for the next reply, and ours would be in its way.
        if messages and not (isinstance(items[-1], CallItem) and not self.busy):
            options = ResponseOptions(last.options.settings)
            self._interruption = Interruption(messages, options, not self.busy, items[-1])

    def _adopt(self, reply_id: str) -> Reply | None:
        """The model has chosen to speak, which answers any request that is not yet open."""
        main = self._main()
        if (main and main.stage is Stage.OPEN) or self._context.settings.type != "realtime":
            self._context.engine.cancel(reply_id)
            return None
        if main:
            del self._live[main.id]
            self._context.engine.cancel(main.id)
        self._turn_unanswered = False
        if main and main.origin is Origin.CLIENT:
            return self._add(reply_id, main.options, Origin.CLIENT)
        return self._add(reply_id, self._default_options(), Origin.MODEL)

    def _open(self, reply: Reply) -> None:
        self._playbacks[reply.id] = reply.playback
        if len(self._playbacks) > MAX_ACKNOWLEDGEABLE_REPLIES:
            del self._playbacks[next(iter(self._playbacks))]
        if not reply.options.out_of_band and reply.stage is not Stage.OPEN:
            self._last_opened, self._interruption = reply, None
        reply.open()

    def _interrupt(self, reason: CancelReason) -> None:
        # Clients also cancel on `speech_started`, when there is nothing left to cancel.
        if reason == "client_cancelled" and self.busy:
            self._interruption = None
        self._turn_unanswered = False
        if main := self._main():
            self._cancel(main, reason)
        self._stop_playback()

    def _stop_playback(self) -> None:
        """A reply that is still being made goes on, so it keeps its place on the clock."""
        for reply_id in self._context.playout.unplayed_ms(self._context.now_s):
            if reply_id not in self._live:
                self._cut_short(reply_id)
        self._context.judges.overlap.stop_reply()
        self._context.emit(events.PlaybackStopped())

    def _cut_short(self, reply_id: str) -> None:
        unplayed_ms = self._context.playout.drop(reply_id, self._context.now_s)
        if playback := self._playbacks.get(reply_id):
            playback.interrupt(unplayed_ms)
            self._report_heard(playback)

    def _cancel(self, reply: Reply, reason: CancelReason) -> None:
        usage = self._context.engine.cancel(reply.id)
        if reply.origin is Origin.TURN_DETECTION and reply.stage is not Stage.OPEN:
            del self._live[reply.id]  # The client never knew of it.
            return
        self._cut_short(reply.id)
        reply.response.cancel_reason = reason
        self._finish(reply, "cancelled", usage)

    def _finish(self, reply: Reply, status: ResponseStatus, usage: Usage) -> None:
        self._open(reply)
        del self._live[reply.id]
        reply.response.usage = usage
        reply.finish(status)

    def _report_heard(self, playback: Playback) -> None:
        if playback.sent_ms:
            samples = playback.heard_ms * self._context.engine_info.output_rate_hz // 1000
            self._context.engine.heard(playback.reply_id, samples)


def _invites_answer(history: tuple[HistoryEntry, ...]) -> bool:
    """False when the turn was a cough or a door, and gave no words."""
    last = history[-1] if history else None
    return isinstance(last, FunctionResult) or (isinstance(last, Message) and last.role == "user")
