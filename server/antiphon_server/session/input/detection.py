"""Turn detection: moves the turn on from the detector's counts and the judges' verdicts."""

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES
from antiphon_engine.contract.engine import Draft
from antiphon_server.session.context import Context
from antiphon_server.session.input.detector import SpeechDetector
from antiphon_server.session.input.stage import (
    PAUSED_STAGES,
    SPEAKING_STAGES,
    UNCONFIRMED_STAGES,
    TurnStage,
)
from antiphon_server.session.input.turns import Turns
from antiphon_server.session.items import MessageItem
from antiphon_server.session.judges import Outcome, Sound, Verdict, Waits
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.settings import SemanticVad, ServerVad

# An unconfirmed turn is judged by its words after this much silence, at the latest.
_OVERLAP_WAIT_MS = 500
# A caller who has sent no audio during a reply cannot send its echo this long after it.
_STALE_REPLY_MS = 2000
# A client's loudspeaker is a little behind the playout clock, so held assents wait this much more.
_PLAYOUT_LAG_MS = 256


class TurnDetection:
    """Finds where turns start and end in the caller's audio.

    It lasts until a client's commit or clear, or until turn detection is turned off.
    """

    def __init__(
        self,
        context: Context,
        turns: Turns,
        replies: Replies,
        mode: ServerVad | SemanticVad,
        position: int,
    ) -> None:
        self.detector = SpeechDetector(mode, position)
        self._context = context
        self._state = context.turn
        self._gives_drafts = context.engine_info.gives_drafts
        self._turns = turns
        self._replies = replies
        self._end_of_turn, self._overlap = context.judges.end_of_turn, context.judges.overlap
        self._is_finished: bool | None = None
        """The verdict on the current pause, once there is one."""
        self._quiet_ms = 0
        """How long assents have been held with neither side speaking."""
        self._restart_judges()

    @property
    def awaits_verdict(self) -> bool:
        """The next frame may not be examined until the recogniser's words have been judged.

        Waiting here makes the turns independent of how fast the recogniser runs.
        """
        stage = self._state.stage
        if stage is TurnStage.UNCONFIRMED_ENDED:
            return True
        if stage not in PAUSED_STAGES or self._is_finished is not None:
            return False
        if stage is TurnStage.UNCONFIRMED_PAUSED:
            return self._gives_drafts
        waits = self._waits()
        return waits.finished_ms <= self.detector.silent_ms < waits.unfinished_ms

    @property
    def is_paused_in_speech(self) -> bool:
        """Speech over a reply has been paused only to have its words read, and it goes on."""
        return self._state.stage in PAUSED_STAGES and not self.detector.silent_ms

    def add_scores(self, probabilities: list[float]) -> None:
        if self._context.playout.silent_ms(self._context.now_s) > _STALE_REPLY_MS:
            self._overlap.forget_reply()
        self.detector.add_scores(probabilities)
        self._run()

    def on_draft(self, draft: Draft) -> None:
        turn = self._turns.current
        if turn is None or (turn.id, turn.samples) != (draft.turn_id, draft.at_samples):
            return
        if self._state.stage in UNCONFIRMED_STAGES:
            verdict = self._judge_words(draft.text)
            if verdict.outcome is not Outcome.INTERRUPT:
                self._settle_pause(is_finished=True)
                return
            self._turns.confirm(verdict)
        self._replies.speculate(draft.text)
        is_finished = self._end_of_turn.sounds_finished(draft.text, self._last_reply())
        self._settle_pause(is_finished=is_finished)

    def on_transcript(self) -> None:
        turn = self._turns.current
        if not (turn and turn.final and self._state.stage is TurnStage.UNCONFIRMED_ENDED):
            return
        verdict = self._judge_words(turn.unsent)
        if verdict.outcome is Outcome.INTERRUPT:
            self._turns.confirm(verdict)
        else:
            if verdict.outcome is Outcome.DEFER:
                self._turns.defer(verdict, self.detector.position, self.detector.speech_end_ms)
            else:
                self._turns.dismiss(verdict)
            self._restart_judges()
        self._run()

    def do_without_words(self, reason: str, *, is_finished: bool) -> None:
        """The recogniser will give no words in time, so an unconfirmed turn interrupts."""
        if self._state.stage in UNCONFIRMED_STAGES:
            self._turns.confirm(Verdict(Outcome.INTERRUPT, reason))
        self._settle_pause(is_finished=is_finished)

    def confirm_all(self, reason: str) -> None:
        """Turn detection is about to give up its audio, so no verdict will come."""
        while self._state.stage in UNCONFIRMED_STAGES:
            self._turns.confirm(Verdict(Outcome.INTERRUPT, reason))
            self._run()

    def _settle_pause(self, *, is_finished: bool) -> None:
        if self._is_finished is None:
            self._is_finished = is_finished
        self._run()

    def _run(self) -> None:
        """Examine frames until there are none, or one must wait for a verdict."""
        while True:
            if self.is_paused_in_speech and not self.awaits_verdict:
                self._turns.resume()
            if self._state.stage in PAUSED_STAGES and self._silence_has_run_out():
                self._turns.end_speech()
            if self._state.stage is TurnStage.ENDED:
                self._commit()
            if not self.detector.has_frame or self.awaits_verdict:
                break
            self._examine(*self.detector.next_frame())
        if self._state.stage in SPEAKING_STAGES:
            self._turns.feed(self.detector.take_held())

    def _examine(self, frame: Pcm, sound: Sound) -> None:
        stage = self._state.stage
        self._context.playout.pass_caller_audio(FRAME_MS)
        sound = self._overlap.hear(frame, self._end_of_turn.screen(frame, sound), stage)
        if stage is TurnStage.IDLE:
            start_samples = self.detector.find_onset(sound)
            if start_samples is not None and self._turns.accepts_new:
                verdict = self._overlap.judge_onset(over_reply=self._replies.speaking)
                self._turns.begin(start_samples, verdict)
            elif self._turns.holds_assents:
                self._wait_to_deliver_assents()
        else:
            self._follow_turn(frame, sound, stage)
        if self._state.stage in UNCONFIRMED_STAGES and (verdict := self._overlap.judge_length()):
            if self._state.stage is TurnStage.UNCONFIRMED and self._gives_drafts:
                self._pause()  # Its words so far may be assents.
            else:
                self._turns.confirm(verdict)
        silent_ms = self.detector.silent_ms
        if silent_ms and self._state.stage in SPEAKING_STAGES:
            if silent_ms >= self._pause_ms():
                self._pause()
            elif silent_ms == FRAME_MS:
                self._turns.feed(self.detector.take_held())
                self._turns.expect_pause()

    def _wait_to_deliver_assents(self) -> None:
        is_replying = self._replies.speaking or self._replies.busy
        self._quiet_ms = 0 if is_replying else self._quiet_ms + FRAME_MS
        if self._quiet_ms >= _PLAYOUT_LAG_MS:
            self._quiet_ms = 0
            self._turns.deliver_assents()

    def _follow_turn(self, frame: Pcm, sound: Sound, stage: TurnStage) -> None:
        if sound is Sound.SUSPECTED_ECHO and stage in UNCONFIRMED_STAGES:
            sound = Sound.FAINT  # Neither speech nor a pause, until the echo is found or ruled out.
        self.detector.count_silence(sound)
        if sound is Sound.SPEECH:
            self._end_of_turn.hear(frame)
            if stage in PAUSED_STAGES:
                self._turns.resume()

    def _pause(self) -> None:
        self._turns.feed(self.detector.take_held())
        self._turns.pause(self.detector.silent_ms // FRAME_MS * FRAME_SAMPLES)
        turn = self._turns.current
        self._is_finished = True if turn and turn.failure else None

    def _commit(self) -> None:
        silent_ms, trailing_ms = self.detector.silent_ms, self._waits().trailing_ms
        extra_ms = 0 if trailing_ms is None else max(0, silent_ms - trailing_ms)
        end_samples = self.detector.position - extra_ms // FRAME_MS * FRAME_SAMPLES
        self._turns.commit(end_samples, by_server=True, speech_end_ms=self.detector.speech_end_ms)
        self._replies.answer_turn()
        self._restart_judges()

    def _waits(self) -> Waits:
        turn = self._turns.current
        return self._end_of_turn.waits(self.detector.position - turn.start_samples if turn else 0)

    def _pause_ms(self) -> int:
        pause_ms = self._waits().pause_ms
        if self._state.stage is TurnStage.UNCONFIRMED:
            return min(pause_ms, self._overlap.pause_ms)
        return pause_ms

    def _silence_has_run_out(self) -> bool:
        waits = self._waits()
        wait_ms = waits.finished_ms if self._is_finished else waits.unfinished_ms
        if self._state.stage is TurnStage.UNCONFIRMED_PAUSED:
            wait_ms = min(wait_ms, _OVERLAP_WAIT_MS)
        return self.detector.silent_ms >= wait_ms

    def _judge_words(self, text: str) -> Verdict:
        return self._overlap.judge_words(text, over_reply=self._replies.speaking)

    def _last_reply(self) -> str:
        items = self._context.conversation.items
        last = items[-1] if items else None
        return last.heard_text if isinstance(last, MessageItem) and last.role == "assistant" else ""

    def _restart_judges(self) -> None:
        self._end_of_turn.restart()
        self._overlap.restart()
