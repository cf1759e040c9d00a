"""The owner of the caller's current turn: moves its stage, and tells the engine and the client."""

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.turn_audio import Pause, PauseHint, VideoFrames
from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.input.assents import Assent, HeldAssents
from antiphon_server.session.input.stage import Trigger, TurnStage
from antiphon_server.session.input.transcripts import Transcripts, TurnRecord
from antiphon_server.session.items import ContentPart, MessageItem
from antiphon_server.session.judges import Verdict
from antiphon_server.session.limits import MAX_HELD_ASSENTS
from antiphon_server.session.output.replies import Replies

_SAMPLES_PER_MS = LISTEN_RATE_HZ // 1000


class Turns:
    """The state machine of a session's current turn.

    Each method that moves the stage is one `Trigger`, and raises if the stage cannot take it.
    """

    def __init__(self, context: Context, transcripts: Transcripts, replies: Replies) -> None:
        self._context = context
        self._state = context.turn
        self._transcripts = transcripts
        self._replies = replies
        self._turn: TurnRecord | None = None
        self._overlapped: tuple[MessageItem | None, str] = (None, "")
        """The reply over which the unconfirmed turn began, and what had been played of it."""
        self._assents = HeldAssents(context, transcripts, replies)
        self._video: VideoFrames | None = None
        self._accepts_new = True
        self._last_end_samples = 0
        self._server_committed_last = False

    @property
    def current(self) -> TurnRecord | None:
        return self._turn

    @property
    def accepts_new(self) -> bool:
        return self._accepts_new

    @property
    def last_end_samples(self) -> int:
        return self._last_end_samples

    @property
    def holds_assents(self) -> bool:
        return bool(self._assents)

    def refuse_new(self) -> None:
        self._accepts_new = False

    def take_server_commit(self) -> bool:
        """Whether the server made the last commit. It is true once for each."""
        was_server, self._server_committed_last = self._server_committed_last, False
        return was_server

    def show(self, frames: VideoFrames) -> None:
        """Take video frames.

        Frames wait for the next audio of a turn, and newer ones replace them.
        """
        self._video = frames

    def add_unsorted(self, samples: Pcm, end_samples: int) -> None:
        """Take audio that turn detection has not sorted. It opens a turn if there is none."""
        if self._state.stage is TurnStage.PAUSED:
            self._state.move(Trigger.AUDIO)
        elif self._turn is None and self._accepts_new and len(samples):
            self._state.move(Trigger.AUDIO)
            start_samples = end_samples - len(samples)
            self._turn = self._transcripts.open(new_id("item"), start_samples=start_samples)
            self._transcripts.reveal(self._turn)
        if self._turn:
            self.feed(samples)

    def feed(self, samples: Pcm) -> None:
        if not len(samples):
            return
        if self._video:
            self._transcripts.feed(self._record, self._video)
            self._video = None
        self._transcripts.feed(self._record, samples, len(samples))

    def begin(self, start_samples: int, verdict: Verdict | None) -> None:
        """Speech has begun. With no verdict yet, its turn stays unconfirmed."""
        self._state.move(Trigger.SPEECH)
        context, expects_backchannel = self._context, False
        if verdict is None:
            place = context.playout.place(context.now_s)
            self._overlapped = self._reply_that_says(place.played), place.played
            expects_backchannel = context.judges.overlap.expects_backchannel(place)
        self._turn = self._transcripts.open(
            new_id("item"), start_samples=start_samples, expects_backchannel=expects_backchannel
        )
        self._turn.speech_start_ms = max(start_samples, self._last_end_samples) // _SAMPLES_PER_MS
        if verdict:
            self.confirm(verdict)
        else:
            self._context.emit(events.OverlapStarted(self._turn.speech_start_ms))

    def expect_pause(self) -> None:
        self._transcripts.feed(self._record, PauseHint())

    def pause(self, silent_samples: int) -> None:
        self._state.move(Trigger.PAUSE)
        self._transcripts.feed(self._record, Pause(silent_samples))

    def resume(self) -> None:
        self._state.move(Trigger.SPEECH)
        self._replies.withdraw_speculation()

    def end_speech(self) -> None:
        self._state.move(Trigger.SILENCE)
        if self._state.stage is TurnStage.UNCONFIRMED_ENDED:
            self._transcripts.end_audio(self._record)

    def confirm(self, verdict: Verdict) -> None:
        self._state.move(Trigger.CONFIRM)
        self._assents.deliver()  # They came first, and this turn's answer serves for them.
        turn = self._record
        self._context.emit(events.SpeechStarted(turn.id, turn.speech_start_ms or 0, verdict.reason))
        self._replies.barge_in()
        self._transcripts.reveal(turn)

    def defer(self, verdict: Verdict, at_samples: int, speech_end_ms: int) -> None:
        turn, self._last_end_samples = self._leave(Trigger.DEFER), at_samples
        started = events.SpeechStarted(turn.id, turn.speech_start_ms or 0, verdict.reason)
        stopped = events.SpeechStopped(turn.id, at_samples // _SAMPLES_PER_MS, speech_end_ms)
        self._assents.hold(Assent(turn, started, stopped, *self._overlapped))
        self._context.emit(events.OverlapDismissed(verdict.reason, turn.id))
        if len(self._assents) >= MAX_HELD_ASSENTS:
            self.deliver_assents()

    def deliver_assents(self, *, may_answer: bool = True) -> None:
        if self._assents.deliver() and may_answer:
            self._replies.answer_turn()

    def dismiss(self, verdict: Verdict) -> None:
        self._transcripts.drop(self._leave(Trigger.DISMISS))
        self._context.emit(events.OverlapDismissed(verdict.reason))

    def commit(self, at_samples: int, *, by_server: bool, speech_end_ms: int | None = None) -> None:
        turn = self._leave(Trigger.COMMIT)
        if turn.speech_start_ms is not None:
            end_ms = at_samples // _SAMPLES_PER_MS
            self._context.emit(events.SpeechStopped(turn.id, end_ms, speech_end_ms))
        self._last_end_samples, self._server_committed_last = at_samples, by_server
        self._transcripts.commit_as_item(turn)

    def clear(self) -> None:
        if self._turn:
            self._transcripts.drop(self._leave(Trigger.CLEAR))
            self._replies.withdraw_speculation()
        self._video, self._server_committed_last = None, False
        self._context.emit(events.Cleared())

    def commit_silence(self, start_samples: int, duration_ms: int) -> None:
        """Make a turn of an idle timeout, so that the model is asked to speak."""
        context, start_ms = self._context, start_samples // _SAMPLES_PER_MS
        item = MessageItem(
            new_id("item"), "user", [ContentPart("input_audio", "")], is_silence=True
        )
        context.emit(events.IdleTimeout(item.id, start_ms, start_ms + duration_ms))
        context.add_turn(item)
        wanted = context.settings.wants_transcripts
        context.emit(events.TranscriptCompleted(item.id, "", 0, wanted=wanted))

    @property
    def _record(self) -> TurnRecord:
        assert self._turn, "Every stage but IDLE has a turn."
        return self._turn

    def _leave(self, trigger: Trigger) -> TurnRecord:
        self._state.move(trigger)
        turn, self._turn = self._record, None
        return turn

    def _reply_that_says(self, played: str) -> MessageItem | None:
        for item in reversed(self._context.conversation.items):
            if not (isinstance(item, MessageItem) and item.playback):
                continue
            if (item.parts[0].text or "").startswith(played):
                return item
        return None
