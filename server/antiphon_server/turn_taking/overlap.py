"""Barge-in: the judges of whether speech over a reply interrupts it."""

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.audio.vad import FRAME_MS
from antiphon_server.session.input.detector import ONSET_FRAMES
from antiphon_server.session.input.stage import PAUSED_STAGES, UNCONFIRMED_STAGES, TurnStage
from antiphon_server.session.judges import Outcome, ReplyPlace, Sound, Verdict
from antiphon_server.turn_taking.backchannel import has_words, is_backchannel
from antiphon_server.turn_taking.barge_in_timer import BargeInTimer
from antiphon_server.turn_taking.sentence import follows_question, is_last_sentence

# The reply plays on until the words come, so they are asked for sooner than in other turns.
_PAUSE_MS = 160


_NO_REPLY = Verdict(Outcome.INTERRUPT, "No reply was playing.")
_ANY_SPEECH = Verdict(Outcome.INTERRUPT, "Any speech interrupts.")
_TOO_LONG = Verdict(Outcome.INTERRUPT, "It was too long for a backchannel.")
_WORDS = Verdict(Outcome.INTERRUPT, "Its words were more than an assent.")
_REPLY_OVER = Verdict(Outcome.INTERRUPT, "The reply had ended.")
_ASSENT = Verdict(Outcome.DEFER, "It was an assent or a hum.")
_NO_WORDS = Verdict(Outcome.DISMISS, "It had no words.")
_ECHO = Verdict(Outcome.DISMISS, "It was the reply's echo.")


class AnySpeechJudge:
    """An `OverlapJudge` that lets any speech interrupt. Given a detector, echo does not."""

    def __init__(self, echo: EchoDetector | None = None) -> None:
        self._echo = echo

    def add_reply_audio(self, samples: Pcm) -> None:
        if self._echo:
            self._echo.play(samples)

    def stop_reply(self) -> None:
        if self._echo:
            self._echo.stop()

    def forget_reply(self) -> None:
        if self._echo:
            self._echo.forget_reply()

    def restart(self) -> None:
        """Does nothing. It keeps nothing of a turn."""

    def hear(self, frame: Pcm, sound: Sound, stage: TurnStage) -> Sound:
        if self._echo and self._echo.hears_echo(frame, is_speech=sound is not Sound.SILENCE):
            return Sound.ECHO if self._echo.line_echoes else Sound.SUSPECTED_ECHO
        return sound

    def judge_onset(self, *, over_reply: bool) -> Verdict | None:
        return _ANY_SPEECH if over_reply else _NO_REPLY

    def judge_length(self) -> Verdict | None:
        return _ANY_SPEECH

    def judge_words(self, text: str, *, over_reply: bool) -> Verdict:
        return _ANY_SPEECH

    @property
    def pause_ms(self) -> int:
        return _PAUSE_MS

    def expects_backchannel(self, place: ReplyPlace) -> bool:
        return False

    def is_answer(self, place: ReplyPlace) -> bool:
        return follows_question(place.played, place.unplayed) or is_last_sentence(place.unplayed)

    def was_false_stop(self, text: str, place: ReplyPlace) -> bool:
        return False


class IntentJudge(AnySpeechJudge):
    """An `OverlapJudge` for which speech interrupts once its length or words show it is meant."""

    _echo: EchoDetector

    def __init__(self, echo: EchoDetector, *, gives_drafts: bool) -> None:
        super().__init__(echo)
        self._timer = BargeInTimer(words_are_read=gives_drafts)
        self._callers_frames = 0
        """Frames of the turn's speech, not counting those that an echo has since explained."""

    def restart(self) -> None:
        self._timer.restart()

    def hear(self, frame: Pcm, sound: Sound, stage: TurnStage) -> Sound:
        retractions = self._echo.retractions
        sound = super().hear(frame, sound, stage)
        if self._echo.retractions > retractions:
            self._timer.restart()
            self._callers_frames = 0
        is_unconfirmed = stage in UNCONFIRMED_STAGES
        if sound is Sound.SPEECH and (is_unconfirmed or stage is TurnStage.IDLE):
            self._callers_frames += 1
            self._timer.hear(frame)
        elif stage not in PAUSED_STAGES or sound in (Sound.ECHO, Sound.SUSPECTED_ECHO):
            self._timer.wait(has_begun=is_unconfirmed)
        return sound

    def judge_onset(self, *, over_reply: bool) -> Verdict | None:
        self._callers_frames = ONSET_FRAMES
        return None if over_reply or self._echo.expects_echo else _NO_REPLY

    def judge_length(self) -> Verdict | None:
        return _TOO_LONG if self._timer.is_reached(line_echoes=self._echo.line_echoes) else None

    def judge_words(self, text: str, *, over_reply: bool) -> Verdict:
        if self._callers_frames < ONSET_FRAMES:
            verdict = _ECHO
        elif not has_words(text):
            verdict = self.judge_length() or _NO_WORDS
        elif is_backchannel(text):
            verdict = _ASSENT if over_reply else _REPLY_OVER
        else:
            verdict = _WORDS
        # One backchannel does not count towards the next. But what an echo has left of a
        # sentence's first word may be too little to read.
        if has_words(text) or not self._echo.line_echoes:
            self._timer.restart()
        return verdict

    @property
    def pause_ms(self) -> int:
        return FRAME_MS if self._timer.is_overdue else _PAUSE_MS

    def expects_backchannel(self, place: ReplyPlace) -> bool:
        # An echo blurs the caller's words, and an answer must not be drawn towards consent.
        return not (self._echo.line_echoes or self.is_answer(place))

    def was_false_stop(self, text: str, place: ReplyPlace) -> bool:
        return not has_words(text) or (is_backchannel(text) and not self.is_answer(place))
