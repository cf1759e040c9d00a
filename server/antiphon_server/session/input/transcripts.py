"""Delivers each turn's transcript in order, ending every committed turn exactly once."""

from dataclasses import dataclass, field

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.contract.details import NO_DETAILS, TranscriptDetails
from antiphon_engine.contract.engine import Failed, Transcript, Turn
from antiphon_engine.contract.turn_audio import TurnInput
from antiphon_server.session.context import Context
from antiphon_server.session.events import TranscriptCompleted, TranscriptDelta, TranscriptFailed
from antiphon_server.session.items import ContentPart, MessageItem
from antiphon_server.session.settings import Transcription


@dataclass(slots=True, eq=False)
class TurnRecord:
    """What is known of a turn. It holds counts and text, never audio."""

    request: Turn
    content_index: int = 0
    start_samples: int = 0
    """Where its audio begins in the session's."""
    speech_start_ms: int | None = None
    """Where turn detection found its start. None for a turn that the client's audio opened."""
    samples: int = 0
    part: ContentPart | None = None
    """Where the transcript belongs. Set by the commit."""
    committed_at_s: float = 0.0
    sent: list[str] = field(default_factory=list)
    unsent: str = ""
    audio_ended: bool = False
    final: bool = False
    details: TranscriptDetails = NO_DETAILS
    failure: Failed | None = None

    @property
    def id(self) -> str:
        return self.request.turn_id


class Transcripts:
    """Delivers each turn's text, in the order of the turns.

    Clients keep one buffer for deltas, so a turn's text waits for the turn before it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._turns: list[TurnRecord] = []
        """Those that the client knows of, in the order of their delivery."""
        self._unrevealed: list[TurnRecord] = []

    @property
    def awaited(self) -> int:
        """Committed turns whose transcript has not been delivered."""
        # They come first, so the one open turn can only be the last.
        return len(self._turns) - bool(self._turns and self._turns[-1].part is None)

    def knows(self, turn_id: str) -> bool:
        return any(turn.id == turn_id for turn in self._all())

    def open(
        self,
        turn_id: str,
        content_index: int = 0,
        *,
        start_samples: int = 0,
        expects_backchannel: bool = False,
    ) -> TurnRecord:
        """Have the engine listen to a turn. Its text gathers in `unsent` until `reveal`."""
        hints = self._context.settings.audio.input.transcription or Transcription()
        languages = hints.languages or []
        language = hints.language or (languages[0] if len(languages) == 1 else None)
        request = Turn(
            turn_id,
            language,
            hints.prompt or None,
            from_file=bool(hints.from_file),
            wants_words=bool(hints.word_times),
            keywords=tuple(hints.keywords or ()),
            temperature=hints.temperature or 0.0,
            expects_backchannel=expects_backchannel,
        )
        turn = TurnRecord(request, content_index, start_samples)
        self._unrevealed.append(turn)
        self._context.engine.open_turn(request)
        return turn

    def feed(self, turn: TurnRecord, item: TurnInput, samples: int = 0) -> None:
        turn.samples += samples
        self._context.engine.feed_turn(turn.id, item)

    def commit_as_item(self, turn: TurnRecord, after: str | None = None) -> None:
        """Add the turn to the conversation, at its end or after the named item."""
        part = ContentPart("input_audio")
        self._context.add_turn(MessageItem(turn.id, "user", [part]), after)
        self.commit(turn, part)

    def commit(self, turn: TurnRecord, part: ContentPart) -> None:
        turn.part, turn.committed_at_s = part, self._context.now_s
        # An audio item that arrives whole overtakes the turn still being spoken.
        self._turns.sort(key=lambda other: other.part is None)
        self.end_audio(turn)
        self._deliver()

    def end_audio(self, turn: TurnRecord) -> None:
        if not turn.audio_ended:
            turn.audio_ended = True
            self._context.engine.commit_turn(turn.id)

    def reveal(self, turn: TurnRecord) -> None:
        self._unrevealed.remove(turn)
        self._turns.append(turn)
        self._deliver()

    def drop(self, turn: TurnRecord) -> None:
        (self._turns if turn in self._turns else self._unrevealed).remove(turn)
        self._context.engine.drop_turn(turn.id)

    def on_transcript(self, event: Transcript) -> None:
        if turn := self._unresolved(event.turn_id):
            turn.unsent += event.text
            turn.final, turn.details = event.final, event.details
            self._deliver()

    def on_failure(self, turn_id: str, failure: Failed) -> None:
        if turn := self._unresolved(turn_id):
            turn.failure = failure
            self._context.engine.drop_turn(turn_id)
            self._deliver()

    def fail_all(self, failure: Failed) -> None:
        for turn in self._all():
            self.on_failure(turn.id, failure)

    def _all(self) -> list[TurnRecord]:
        return self._turns + self._unrevealed

    def _unresolved(self, turn_id: str) -> TurnRecord | None:
        for turn in self._all():
            if turn.id == turn_id and not turn.final and turn.failure is None:
                return turn
        return None

    def _deliver(self) -> None:
        emit, wanted = self._context.emit, self._context.settings.wants_transcripts
        while self._turns:
            turn = self._turns[0]
            if turn.unsent:
                if wanted:
                    emit(TranscriptDelta(turn.id, turn.unsent, turn.content_index))
                turn.sent.append(turn.unsent)
                turn.unsent = ""
            if turn.part is None or not (turn.final or turn.failure):
                return
            del self._turns[0]
            turn.part.text = "".join(turn.sent)
            if turn.failure:
                emit(TranscriptFailed(turn.id, turn.failure, turn.content_index))
            else:
                audio_s = turn.samples / LISTEN_RATE_HZ
                waited_s = self._context.now_s - turn.committed_at_s
                text, index = turn.part.text, turn.content_index
                details = turn.details.later_by(turn.start_samples / LISTEN_RATE_HZ)
                emit(TranscriptCompleted(turn.id, text, audio_s, index, waited_s, wanted, details))
