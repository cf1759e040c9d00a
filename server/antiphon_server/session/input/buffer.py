"""The input audio buffer: decides which turn, if any, each sample belongs to."""

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.contract.engine import Draft, Failed
from antiphon_engine.contract.ids import new_id
from antiphon_engine.contract.turn_audio import Pause, VideoFrames
from antiphon_server.session.backchannel import has_words
from antiphon_server.session.context import Context
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import (
    Cleared,
    Committed,
    IdleTimeout,
    OverlapDismissed,
    OverlapStarted,
    SpeechStarted,
    SpeechStopped,
    TranscriptCompleted,
)
from antiphon_server.session.input.decoder import InputDecoder
from antiphon_server.session.input.detector import (
    Began,
    Ended,
    EndedInDoubt,
    Insisted,
    Resumed,
    TurnDetector,
)
from antiphon_server.session.input.transcripts import Transcripts, TurnRecord
from antiphon_server.session.interruption import is_meant, overlap_prompt
from antiphon_server.session.items import ContentPart, MessageItem
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.sentence import last_question, sounds_finished
from antiphon_server.session.settings import AudioInput, ServerVad

_SAMPLES_PER_MS = LISTEN_RATE_HZ // 1000
# A commit this soon after a detected turn is meant for that turn, and not for the silence since.
_CROSSING_SAMPLES = 2 * LISTEN_RATE_HZ
# A caller who has sent no audio during a reply cannot send its echo this long after it.
_STALE_REPLY_MS = 2000


class InputBuffer:
    def __init__(self, context: Context, transcripts: Transcripts, replies: Replies) -> None:
        self._context = context
        self._transcripts = transcripts
        self._replies = replies
        self._settings = context.settings.audio.input
        self._decoder = InputDecoder(self._settings.format)
        self._turn: TurnRecord | None = None
        self._speech_announced = False
        self._position = 0
        self._last_turn_end = 0
        self._idle_since = 0
        self._server_committed_last = False
        self._video: VideoFrames | None = None
        self._detector = self._new_detector()
        self.accepts_new_turns = True

    @property
    def in_turn(self) -> bool:
        return self._turn is not None

    @property
    def pending_bytes(self) -> int:
        """Input held here, which no turn owns yet."""
        held_samples = self._detector.held_samples if self._detector else 0
        return self._decoder.pending_bytes + 2 * held_samples

    @property
    def awaits_verdict(self) -> bool:
        return self._detector is not None and self._detector.awaits_verdict

    def append(self, data: bytes) -> Pcm:
        """Take audio. With turn detection on, returns frames whose scores `add_scores` needs."""
        return self._route(self._decoder.push(data))

    def add_scores(self, probabilities: list[float]) -> None:
        context, echo = self._context, self._context.echo
        if echo and echo.unplayed_ms and context.playout.silent_ms(context.now_s) > _STALE_REPLY_MS:
            echo.forget_reply()
        if self._detector:
            hints, engine = self._settings.transcription, self._context.engine_info
            self._detector.merges_short_turns = bool(
                hints and hints.from_file and engine.reads_windows
            )
            self._detector.add_scores(probabilities)
            self._follow_detector(self._detector)

    def show(self, frames: VideoFrames) -> None:
        """Frames wait for the next audio of a turn, and newer ones replace them."""
        self._video = frames

    def reconfigure(self, settings: AudioInput) -> Pcm:
        """Apply new settings to the audio from here on. Returns frames to score, like `append`."""
        old, self._settings = self._settings, settings
        if self._detector and settings.turn_detection:
            self._detector.configure(settings.turn_detection)
        elif self._detector:
            self._end_doubt()
            self._give_to_turn(self._release_detector())
            self._replies.withdraw_guess()
        else:
            self._detector = self._new_detector()
        if settings.format == old.format:
            return NO_SAMPLES
        tail, self._decoder = self._decoder.finish(), InputDecoder(settings.format)
        return self._route(tail)

    def commit(self) -> None:
        self._end_doubt()
        # The client's commit may cross ours on the wire, and an error would end some clients.
        raced, self._server_committed_last = self._server_committed_last, False
        just_ended = raced and self._position - self._last_turn_end < _CROSSING_SAMPLES
        remainder = self._take_remainder()
        if self._turn or not (just_ended and self._settings.turn_detection):
            self._give_to_turn(remainder)
        committed = self._close_turn(self._position)
        self._detector = self._new_detector()
        if not committed and not raced and self.accepts_new_turns:
            raise Refused(
                "input_audio_buffer_commit_empty",
                "Error committing input audio buffer: the buffer is empty.",
            )

    def commit_open_turn(self) -> None:
        if self._turn:
            self.commit()
            self._server_committed_last = True

    def clear(self) -> None:
        self._take_remainder()
        if self._turn:
            self._transcripts.drop(self._turn)
            self._replies.withdraw_guess()
        self._turn = self._video = None
        self._speech_announced = self._server_committed_last = False
        self._detector = self._new_detector()
        self._context.emit(Cleared())

    def on_draft(self, draft: Draft) -> None:
        turn, detector = self._turn, self._detector
        if detector and turn and (turn.id, turn.samples) == (draft.turn_id, draft.at_samples):
            if turn.withheld and self._is_meant(draft.text):
                self._announce(turn)
            if not turn.withheld:
                self._replies.guess(draft.text)
            finished = turn.withheld or sounds_finished(
                draft.text, self._question(), is_held_up=detector.is_held_up
            )
            detector.judge(finished=finished, has_words=has_words(draft.text))
            self._follow_detector(detector)

    def on_transcript(self) -> None:
        turn, detector = self._turn, self._detector
        if not (detector and turn and turn.withheld and turn.final):
            return
        if self._is_meant(turn.unsent):
            self._announce(turn)
        else:
            self._transcripts.drop(turn)
            self._turn, detector.in_doubt = None, False
            self._context.emit(OverlapDismissed())
        self._follow_detector(detector)

    def on_failure(self, failure: Failed) -> None:
        if self._turn is None or self._turn.id != failure.turn_id:
            return
        if self._detector:
            self.judge(finished=True)
        else:
            # The client's commit may be an hour away. Say so now, and hear what follows anew.
            self._server_committed_last = self._close_turn(self._position)

    def judge(self, *, finished: bool) -> None:
        """For when the recogniser gives no words. Speech in doubt then counts as meant."""
        if self._turn and self._turn.withheld:
            self._announce(self._turn)
        if self._detector:
            self._detector.judge(finished=finished)
            self._follow_detector(self._detector)

    def _new_detector(self) -> TurnDetector | None:
        mode = self._settings.turn_detection
        if mode is None:
            return None
        return TurnDetector(
            mode,
            self._position,
            in_turn=self.in_turn,
            gets_verdicts=self._context.engine_info.gives_drafts,
            echo=self._context.echo,
        )

    def _route(self, samples: Pcm) -> Pcm:
        self._position += len(samples)
        if self._detector:
            return self._detector.push(samples)
        self._give_to_turn(samples)
        return NO_SAMPLES

    def _release_detector(self) -> Pcm:
        detector, self._detector = self._detector, None
        return detector.release() if detector else NO_SAMPLES

    def _take_remainder(self) -> Pcm:
        tail = self._decoder.finish()
        self._position += len(tail)
        return join([self._release_detector(), tail])

    def _open_turn(self, start_samples: int) -> TurnRecord | None:
        if self._turn is None and self.accepts_new_turns:
            self._turn = self._transcripts.open(new_id("item"), start_samples=start_samples)
        return self._turn

    def _give_to_turn(self, samples: Pcm) -> None:
        if not len(samples) or not (turn := self._open_turn(self._position - len(samples))):
            return
        if self._video:
            self._transcripts.feed(turn, self._video)
            self._video = None
        self._transcripts.feed(turn, samples, len(samples))

    def _follow_detector(self, detector: TurnDetector) -> None:
        for cut in detector.cuts():
            match cut:
                case np.ndarray():
                    self._give_to_turn(cut)
                case Began():
                    self._begin_speech(detector, cut.at_samples)
                case Insisted() if self._turn:
                    self._announce(self._turn)
                case EndedInDoubt() if self._turn:
                    self._transcripts.end_audio(self._turn)
                case Pause() if self._turn:
                    self._transcripts.feed(self._turn, cut)
                    if self._turn.failure:
                        detector.judge(finished=True)
                case Pause():
                    detector.judge(finished=True)
                case Resumed():
                    self._replies.withdraw_guess()
                case Ended() if self._close_turn(cut.at_samples):
                    self._server_committed_last = True
                    self._replies.answer_turn()
        self._watch_for_idleness(detector.position)

    def _begin_speech(self, detector: TurnDetector, at_samples: int) -> None:
        context, turn = self._context, self._open_turn(at_samples)
        if turn is None:
            return
        expects_echo = context.echo is not None and context.echo.expects_echo
        if context.screens_speech and (self._replies.speaking or expects_echo):
            detector.in_doubt = True
            self._transcripts.withhold(turn, overlap_prompt(context))
            context.emit(OverlapStarted(self._start_ms(turn)))
        else:
            self._announce(turn)

    def _question(self) -> str:
        items = self._context.conversation.items
        last = items[-1] if items else None
        if isinstance(last, MessageItem) and last.role == "assistant":
            return last_question(last.heard_text)
        return ""

    def _start_ms(self, turn: TurnRecord) -> int:
        return max(turn.start_samples, self._last_turn_end) // _SAMPLES_PER_MS

    def _is_meant(self, transcript: str) -> bool:
        was_echo = self._detector is not None and self._detector.was_echo
        goes_on = self._replies.speaking
        return is_meant(transcript, self._context, was_echo=was_echo, reply_goes_on=goes_on)

    def _announce(self, turn: TurnRecord) -> None:
        if self._detector:
            self._detector.in_doubt = False
        self._speech_announced = True
        self._context.emit(SpeechStarted(turn.id, self._start_ms(turn)))
        self._replies.barge_in()
        self._transcripts.reveal(turn)

    def _end_doubt(self) -> None:
        """The turn is about to leave the detector's hands, so no verdict will come."""
        while self._detector and self._turn and self._turn.withheld:
            self._announce(self._turn)
            self._follow_detector(self._detector)

    def _close_turn(self, at_samples: int) -> bool:
        turn, self._turn = self._turn, None
        if turn is None:
            return False
        if self._speech_announced:
            self._context.emit(SpeechStopped(turn.id, at_samples // _SAMPLES_PER_MS))
        self._speech_announced = False
        self._last_turn_end = self._idle_since = at_samples
        part = ContentPart("input_audio")
        self._add_user_item(MessageItem(turn.id, "user", [part]))
        self._transcripts.commit(turn, part)
        return True

    def _add_user_item(self, item: MessageItem) -> None:
        conversation = self._context.conversation
        conversation.insert(item)
        self._context.emit(Committed(item.id, conversation.previous_id(item.id)))
        self._context.announce(item)

    def _watch_for_idleness(self, position: int) -> None:
        mode = self._settings.turn_detection
        timeout_ms = mode.idle_timeout_ms if isinstance(mode, ServerVad) else None
        if timeout_ms is None or self._turn or self._transcripts.awaited or self._replies.audible:
            self._idle_since = position
        elif position - self._idle_since >= timeout_ms * _SAMPLES_PER_MS and self.accepts_new_turns:
            item = MessageItem(
                new_id("item"), "user", [ContentPart("input_audio", "")], is_silence=True
            )
            start_ms = self._idle_since // _SAMPLES_PER_MS
            self._idle_since = position
            self._context.emit(IdleTimeout(item.id, start_ms, start_ms + timeout_ms))
            self._add_user_item(item)
            wanted = self._context.settings.wants_transcripts
            self._context.emit(TranscriptCompleted(item.id, "", 0, wanted=wanted))
            self._replies.answer_turn()
