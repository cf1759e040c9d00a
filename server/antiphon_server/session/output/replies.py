"""Which replies run, when they start, and how they end."""

from dataclasses import replace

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
from antiphon_server.session.limits import MAX_OUT_OF_BAND_REPLIES
from antiphon_server.session.output.recitals import Recitals
from antiphon_server.session.output.reply import Origin, Reply, Stage
from antiphon_server.session.output.reply_request import reply_request
from antiphon_server.session.output.tracker import PlaybackTracker
from antiphon_server.session.response import CancelReason, ResponseOptions, ResponseStatus
from antiphon_server.session.tools.offer import ToolOffers

# Some clients never answer a call, and their idle timeouts must not stop for good.
_MAX_TOOL_WAIT_S = 60


class Replies:
    """Starts, orders and ends a session's replies.

    The main reply writes to the conversation, and out-of-band replies run beside it.

    No spoken reply starts while the caller has the floor. The main reply is not given its history
    until it starts, so one that has waited also answers all that came meanwhile.
    """

    def __init__(
        self, context: Context, transcripts: Transcripts, playbacks: PlaybackTracker
    ) -> None:
        self._playbacks = playbacks
        self._context = context
        self._transcripts = transcripts
        self._live: dict[str, Reply] = {}
        self._next: Reply | None = None
        """It becomes the main reply when the present one ends."""
        self.recitals = Recitals(context)
        self._running_calls_at_s: dict[str, float] = {}
        self._last_announced: Reply | None = None
        self._interruption: Interruption | None = None
        self._turn_unanswered = False
        self._speculating = False
        self.interruptions = 0
        """How often the caller has taken the floor, or stopped the audio."""
        self.tools: ToolOffers
        """The session sets this, since its tools in turn need its replies."""

    @property
    def busy(self) -> bool:
        return bool(self._live) or self._turn_unanswered

    @property
    def caller_is_waiting(self) -> bool:
        """A reply is on its way or playing, or a tool is running, so silence is not idleness."""
        now_s = self._context.now_s
        is_working = self.busy or self.tools.is_working
        return is_working or bool(self._context.playout.queued(now_s) or self._running_calls())

    @property
    def speaking(self) -> bool:
        """A reply has begun to sound, and has more to come."""
        main, context = self._main(), self._context
        return bool((main and main.playback.sent_ms) or context.playout.remaining_ms(context.now_s))

    def is_live(self, reply_id: str) -> bool:
        return reply_id in self._live

    def create(self, options: ResponseOptions, items: tuple[Item, ...] | None) -> None:
        """Take a client's request. Raises `Refused`."""
        reply = Reply(self._context, new_id("resp"), options, Origin.CLIENT, items)
        main = self._main()
        if options.out_of_band:
            if len(self._live) - bool(main) >= MAX_OUT_OF_BAND_REPLIES:
                raise Refused(
                    "too_many_responses",
                    f"At most {MAX_OUT_OF_BAND_REPLIES} out-of-band responses may run at once.",
                )
        elif main and main.origin is Origin.MODEL and options.metadata is None:
            return  # The model began its answer before the client could ask for it.
        elif main and main.gives_way:
            self._cancel(main, "client_cancelled")
        elif main and (main.misses_result or main.options.recite) and not self._next:
            self._next = reply
            return
        elif main:
            raise Refused(
                "conversation_already_has_active_response",
                f"Conversation already has an active response in progress: {main.id}.",
            )
        self._turn_unanswered &= options.out_of_band
        self._live[reply.id] = reply

    def create_when_free(self) -> None:
        """Reply after the reply under way. One that has yet to start serves for this too."""
        main = self._main()
        if not (self._next or (main and main.sees_later_items)):
            self._next = Reply(
                self._context, new_id("resp"), self._default_options(), Origin.SERVER
            )

    def on_result(self, call_id: str) -> None:
        """A tool's result has joined the conversation."""
        self._running_calls_at_s.pop(call_id, None)
        if main := self._main():
            main.misses_result = True

    def answer_turn(self, *, asked: bool = False) -> None:
        """A turn has ended. Its answer, if it gets one, waits for any reply under way."""
        realtime = self._context.settings.type == "realtime"
        self._turn_unanswered = realtime if asked else self._answers_turns()

    def advance(self) -> None:
        """Ask the engine for each reply that has nothing left to wait for."""
        if self.recitals.waiting and not self._main():
            options = replace(self._default_options(), recite=self.recitals.waiting.popleft())
            self._add(new_id("resp"), options, Origin.SERVER)
        if self._next and not self._main():
            self._live[self._next.id], self._next = self._next, None
        if not self.busy:
            return
        awaits_text, awaits_floor = self._transcripts.awaited, self._context.caller_has_floor
        answer_waits = awaits_text or (awaits_floor and self._context.settings.spoken)
        if self._turn_unanswered and not answer_waits:
            self._answer_turn()
        for reply in list(self._live.values()):
            if reply.stage is not Stage.WAITING:
                continue
            if awaits_floor and reply.options.settings.spoken:
                # A turn may be long, and clients give up on a request that gets no response.
                if reply.origin is Origin.CLIENT:
                    self._announce(reply)
            elif not awaits_text and self.recitals.answer_with_greeting(reply):
                self._finish(reply, "completed", Usage())
            elif not awaits_text and self.tools.is_ready_for(reply.options):
                self._ask(reply)

    def speculate(self, transcript: str) -> None:
        """The open turn may be over, so let the engine start on its answer unseen."""
        main = self._main()
        is_answer = main.sees_later_items if main else self._answers_turns()
        if transcript and is_answer and not self._transcripts.awaited:
            self._speculating = True
            options = main.options if main else self._default_options()
            history = (*self._history(), Message("user", transcript))
            offer = self.tools.offer(options, history)
            self._context.engine.speculate(reply_request(options, history, offer))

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
        elif not (self._playbacks.knows(response_id) if response_id else self._has_replied()):
            raise Refused(
                "response_cancel_not_active", "Cancellation failed: no active response found."
            )

    def clear_output(self) -> None:
        last = self._last_announced
        was_playing = last and last.playback.sent_ms and not last.playback.is_over
        self._interrupt("client_cancelled")
        # Cutting a reply that a player holds has already told the client.
        if not (was_playing and self._context.playout.has_player):
            self._context.emit(events.OutputCleared(last.id if last else ""))

    def fail_all(self, failure: Failed) -> None:
        self._turn_unanswered = False
        self.recitals.drop()
        for reply in list(self._live.values()):
            self.on_failure(reply.id, failure)
        if queued := self._take_next():
            self.on_failure(queued.id, failure)

    def truncate(self, item_id: str, end_ms: int) -> None:
        context = self._context
        item = context.conversation.require(item_id, "item_truncate_invalid_item_id")
        if not isinstance(item, MessageItem) or item.playback is None:
            message = "Only the audio of the model's own replies can be truncated."
            raise Refused("unsupported_content_type", message, "item_id")
        was_playing = item.playback in context.playout.queued(context.now_s)
        self._playbacks.truncate(item.playback, end_ms)
        if item.status == "in_progress":
            self._cancel(self._live[item.playback.reply_id], "client_cancelled")
        if was_playing:
            self._stop_playback()
        context.emit(events.ItemTruncated(item_id, item.playback.committed_ms))

    def on_started(self, event: ReplyStarted) -> None:
        if reply := self._live.get(event.reply_id) or self._adopt(event.reply_id):
            reply.stage = Stage.STARTED
            self._announce(reply)

    def on_output(self, event: ReplyText | ReplyAudio | ToolCall | ReplyEnded) -> None:
        reply = self._live.get(event.reply_id)
        if reply is None or reply.stage is not Stage.STARTED:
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

    def on_declined(self, event: ReplyDeclined) -> None:
        reply = self._live.get(event.reply_id)
        if reply is None:
            return
        if reply.is_announced or reply.options.needs_response:
            self._finish(reply, "completed", Usage())
            return
        del self._live[reply.id]
        self._context.emit(events.ModelListened())

    def on_failure(self, reply_id: str, failure: Failed) -> None:
        if reply := self._live.get(reply_id):
            self._finish(reply, "failed", self._context.engine.cancel(reply_id), failure)

    def _main(self) -> Reply | None:
        return next((reply for reply in self._live.values() if not reply.options.out_of_band), None)

    def _take_next(self) -> Reply | None:
        """Bring the next reply forward to end it, if a client is waiting for its response."""
        reply, self._next = self._next, None
        if reply is None or reply.origin is not Origin.CLIENT:
            return None
        self._live[reply.id] = reply
        return reply

    def _has_replied(self) -> bool:
        return bool(self._live) or not self._playbacks.is_empty

    def _running_calls(self) -> dict[str, float]:
        since_s = self._context.now_s - _MAX_TOOL_WAIT_S
        return {call: at_s for call, at_s in self._running_calls_at_s.items() if at_s > since_s}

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

    def _ask(self, reply: Reply) -> None:
        if reply.origin is Origin.SERVER and not reply.resumes:
            # They may have changed while it waited.
            reply.options = replace(reply.options, settings=self._context.settings)
        reply.ask()
        history = self._history() if reply.input is None else history_of(reply.input)
        reply.offer = self.tools.offer(reply.options, history)
        request = reply_request(reply.options, history, reply.offer)
        if reply.resumes:
            request = reply.resumes.carry_on(request)
        self._context.engine.respond(reply.id, request)

    def _answer_turn(self) -> None:
        """A main reply that has yet to start is the answer. One under way must end first."""
        main = self._main()
        self._turn_unanswered = main is not None and not main.sees_later_items
        if main and main.options.recite and _invites_answer(self._history()):
            # Once the recital is in the history, the turn would look as if it had its answer.
            self._turn_unanswered = False
            self.create_when_free()
        if main:
            return
        cut = self._interruption
        if cut and cut.was_false(self._context.conversation.items, self._context.judges.overlap):
            self._add(new_id("resp"), cut.options, Origin.SERVER).resumes = cut
        elif _invites_answer(self._history()):
            self._add(new_id("resp"), self._default_options(), Origin.SERVER)
        else:
            self.withdraw_speculation()
            self._context.emit(events.ModelListened())

    def _note_interruption(self) -> None:
        context, last = self._context, self._last_announced
        if not (last and self.speaking):
            return
        reply_ids = {*(p.reply_id for p in context.playout.queued(context.now_s)), *self._live}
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
            self._interruption = Interruption(messages, options, not self.busy, items[-1].id)

    def _adopt(self, reply_id: str) -> Reply | None:
        """The model has chosen to speak, which answers any request that has not started."""
        main = self._main()
        if (main and main.stage is Stage.STARTED) or self._context.settings.type != "realtime":
            self._context.engine.cancel(reply_id)
            return None
        if main and main.is_announced:
            self._cancel(main, "turn_detected")
        elif main:
            del self._live[main.id]
            self._context.engine.cancel(main.id)
        self._turn_unanswered = False
        if main and main.origin is Origin.CLIENT and not main.is_announced:
            return self._add(reply_id, main.options, Origin.CLIENT)
        return self._add(reply_id, self._default_options(), Origin.MODEL)

    def _announce(self, reply: Reply) -> None:
        if not reply.is_announced:
            self._playbacks.track(reply.playback)
            if not reply.options.out_of_band:
                self._last_announced, self._interruption = reply, None
            reply.announce()

    def _interrupt(self, reason: CancelReason) -> None:
        # Clients also cancel on `speech_started`, when there is nothing left to cancel.
        if reason == "client_cancelled" and self.busy:
            self._interruption = None
        self._turn_unanswered = False
        self.recitals.drop()
        if main := self._main():
            self._cancel(main, reason)
        if reason == "client_cancelled" and (reply := self._take_next()):
            self._cancel(reply, reason)
        self._stop_playback()

    def _stop_playback(self) -> None:
        """A reply that is still being made goes on, so it keeps its place on the clock."""
        self.interruptions += 1
        for playback in self._context.playout.queued(self._context.now_s):
            if playback.reply_id not in self._live:
                self._playbacks.cut(playback)
        self._context.judges.overlap.stop_reply()

    def _cancel(self, reply: Reply, reason: CancelReason) -> None:
        usage = self._context.engine.cancel(reply.id)
        if reply.origin is Origin.SERVER and not reply.is_announced:
            del self._live[reply.id]  # The client never knew of it.
        else:
            self._finish(reply, "cancelled", usage, reason)

    def _finish(
        self,
        reply: Reply,
        status: ResponseStatus,
        usage: Usage,
        cause: CancelReason | Failed | None = None,
    ) -> None:
        self._announce(reply)
        del self._live[reply.id]
        response = reply.finish(status, usage, cause)
        if status == "cancelled":
            self._playbacks.cut(reply.playback)
        else:
            self._playbacks.on_sent(reply.playback)
        if not reply.options.out_of_band:
            called = {call.call_id: self._context.now_s for call in response.completed_calls}
            self._running_calls_at_s = self._running_calls() | called


def _invites_answer(history: tuple[HistoryEntry, ...]) -> bool:
    """Whether the last turn calls for a reply.

    False when the turn was a cough or a door, and gave no words.
    """
    last = history[-1] if history else None
    return isinstance(last, FunctionResult) or (isinstance(last, Message) and last.role == "user")
