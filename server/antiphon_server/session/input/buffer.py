"""The input audio buffer: decodes audio, and routes each sample to one turn or none."""

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.contract.engine import Draft, Failed
from antiphon_engine.contract.turn_audio import VideoFrames
from antiphon_server.session.context import Context
from antiphon_server.session.errors import Refused
from antiphon_server.session.input.decoder import InputDecoder
from antiphon_server.session.input.detection import TurnDetection
from antiphon_server.session.input.transcripts import Transcripts
from antiphon_server.session.input.turns import Turns
from antiphon_server.session.output.replies import Replies
from antiphon_server.session.settings import AudioInput

# A commit this soon after a detected turn is meant for that turn, and not for the silence since.
_CROSSING_SAMPLES = 2 * LISTEN_RATE_HZ


class InputBuffer:
    def __init__(self, context: Context, transcripts: Transcripts, replies: Replies) -> None:
        self._context = context
        self._transcripts = transcripts
        self._replies = replies
        self._turns = Turns(context, transcripts, replies)
        self._settings = context.settings.audio.input
        self._decoder = InputDecoder(self._settings.format)
        self._position = 0
        self._idle_since = 0
        context.judges.end_of_turn.configure(self._settings)
        self._detection = self._new_detection()

    @property
    def at_rest(self) -> bool:
        return not (self._turns.current or self._turns.holds_assents or self._context.keys)

    @property
    def pending_bytes(self) -> int:
        """Input held here, which no turn owns yet."""
        held_samples = self._detection.detector.held_samples if self._detection else 0
        return self._decoder.pending_bytes + 2 * held_samples

    @property
    def awaits_verdict(self) -> bool:
        return self._detection is not None and self._detection.awaits_verdict

    @property
    def is_paused_in_speech(self) -> bool:
        return self._detection is not None and self._detection.is_paused_in_speech

    def append(self, data: bytes) -> Pcm:
        """Take audio. With turn detection on, returns frames whose scores `add_scores` needs."""
        return self._route(self._decoder.push(data))

    def add_scores(self, probabilities: list[float]) -> None:
        if self._detection:
            self._detection.add_scores(probabilities)
            self._watch_for_idleness(self._detection.detector.position)

    def show(self, frames: VideoFrames) -> None:
        self._turns.show(frames)

    def reconfigure(self, settings: AudioInput) -> Pcm:
        """Apply new settings to the audio from here on. Returns frames to score, like `append`."""
        old, self._settings = self._settings, settings
        if self._detection and not settings.turn_detection:
            self._detection.confirm_all("Turn detection was turned off.")
            self._turns.deliver_assents(may_answer=False)
            self._turns.add_unsorted(self._stop_detection(), self._position)
            self._replies.withdraw_speculation()
        self._context.judges.end_of_turn.configure(settings)
        if self._detection and settings.turn_detection:
            self._detection.detector.configure(settings.turn_detection)
        else:
            self._detection = self._new_detection()
        if settings.format == old.format:
            return NO_SAMPLES
        tail, self._decoder = self._decoder.finish(), InputDecoder(settings.format)
        return self._route(tail)

    def commit(self, *, by_server: bool = False) -> None:
        turns = self._turns
        if self._detection:
            self._detection.confirm_all("The audio was committed.")
        turns.deliver_assents(may_answer=False)
        # The client's commit may cross ours on the wire, and an error would end some clients.
        raced = turns.take_server_commit()
        just_ended = raced and self._position - turns.last_end_samples < _CROSSING_SAMPLES
        remainder = self._take_remainder()
        if turns.current or not (just_ended and self._settings.turn_detection):
            turns.add_unsorted(remainder, self._position)
        self._detection = self._new_detection()
        if turns.current:
            turns.commit(self._position, by_server=by_server)
        elif not raced and turns.accepts_new:
            raise Refused(
                "input_audio_buffer_commit_empty",
                "Error committing input audio buffer: the buffer is empty.",
            )

    def drain(self, *, commits_open_turn: bool) -> None:
        """Start no more turns."""
        if commits_open_turn and self._turns.current:
            self.commit(by_server=True)
        elif commits_open_turn:
            self.deliver_assents()
        self._turns.refuse_new()

    def deliver_assents(self) -> None:
        """The session is ending, so what is held cannot wait for the reply to play."""
        self._turns.deliver_assents(may_answer=False)

    def clear(self) -> None:
        self._take_remainder()
        self._turns.clear()
        self._detection = self._new_detection()

    def on_draft(self, draft: Draft) -> None:
        if self._detection:
            self._detection.on_draft(draft)

    def on_transcript(self) -> None:
        if self._detection:
            self._detection.on_transcript()

    def on_failure(self, failure: Failed) -> None:
        turn = self._turns.current
        if turn is None or turn.id != failure.turn_id:
            return
        if self._detection:
            self._detection.do_without_words("The recogniser failed.", is_finished=True)
        else:
            # The client's commit may be an hour away. Say so now, and hear what follows anew.
            self._turns.commit(self._position, by_server=True)

    def on_stall(self) -> None:
        """No audio is coming to pass the time that held assents wait for."""
        if not (self._replies.speaking or self._replies.busy):
            self._turns.deliver_assents()

    def on_deadline(self) -> None:
        if self._detection:
            self._detection.do_without_words("The recogniser was too slow.", is_finished=False)

    def _new_detection(self) -> TurnDetection | None:
        if mode := self._settings.turn_detection:
            return TurnDetection(self._context, self._turns, self._replies, mode, self._position)
        return None

    def _route(self, samples: Pcm) -> Pcm:
        self._position += len(samples)
        if self._detection:
            return self._detection.detector.push(samples)
        self._turns.add_unsorted(samples, self._position)
        return NO_SAMPLES

    def _stop_detection(self) -> Pcm:
        detection, self._detection = self._detection, None
        return detection.detector.release() if detection else NO_SAMPLES

    def _take_remainder(self) -> Pcm:
        tail = self._decoder.finish()
        self._position += len(tail)
        return join([self._stop_detection(), tail])

    def _watch_for_idleness(self, position: int) -> None:
        mode = self._settings.turn_detection
        default_ms = self._context.default_idle_timeout_ms
        timeout_ms = (mode.idle_timeout_ms or default_ms) if mode else None
        if timeout_ms is None or self._is_busy():
            self._idle_since = position
            return
        since = max(self._idle_since, self._turns.last_end_samples)
        if (position - since) * 1000 >= timeout_ms * LISTEN_RATE_HZ and self._turns.accepts_new:
            self._idle_since = position
            self._turns.commit_silence(since, timeout_ms)
            self._replies.answer_turn()

    def _is_busy(self) -> bool:
        return (
            not self.at_rest or bool(self._transcripts.awaited) or self._replies.caller_is_waiting
        )
