"""Follows a session's events and commands, and gives each its line and its place on the clock."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from antiphon_engine.contract.engine import Draft, EngineInfo, ReplyRequest
from antiphon_server.records import notes
from antiphon_server.records.cards.numbers import find_numbers
from antiphon_server.records.cards.watch import CardWatch, Piece, Sound, Span
from antiphon_server.records.layout import Json
from antiphon_server.records.model_input import InputTable
from antiphon_server.records.writing.encoding import Encoder, type_name
from antiphon_server.records.writing.event_log import EventLog
from antiphon_server.records.writing.replies import ReplyTrack, Stretch
from antiphon_server.records.writing.tracks import Arrival, CallerTrack, Sending, Tape
from antiphon_server.records.writing.turns import CallerTurns, Speech, Turn
from antiphon_server.session import commands, events
from antiphon_server.session.items import MessageSnapshot

# How long late audio has to catch up, before the record leaves a gap.
_CATCH_UP_MS = 3000
# A key's tone may be in the audio too, and the line reports it only when it has ended.
_KEY_TONE_MS = 1000
# Of commands. An item and new settings are in the events that follow, and images are not kept.
_UNSTORED_FIELDS = ("item", "change", "recording", "samples", "images")


class Noted(NamedTuple):
    fact: object
    at_s: float
    """Since the session opened."""


class _TooSoon(Exception):
    """Whether late audio will catch up is not known yet."""


class CallFollower:
    def __init__(
        self,
        folder: Path,
        engine: EngineInfo,
        encoder: Encoder,
        log: EventLog,
        cards: CardWatch | None,
    ) -> None:
        self.now_ms = 0
        self.tape: Tape | None = None
        """It takes the rate of the caller's audio, so it waits for the session's first sound."""
        self.turns = CallerTurns()
        self.unread_for_good: list[Span] = []
        """Speech that will get no transcript, at a time when it may well hold a card number."""
        self.waiting: list[Noted] = []
        """Late audio and all that came after it. A gap cannot be taken back, so they wait."""
        self._folder = folder
        self._encoder = encoder
        self._log = log
        self._cards = cards
        self._caller = CallerTrack()
        self._replies = ReplyTrack()
        self._inputs = InputTable(engine)
        self._asked: dict[str, ReplyRequest] = {}
        self._wall_ms = 0
        self._lead_ms = 0.0
        self._last_command: object = None
        self._has_ended = False
        """The clock has stopped, though a tool's result may still come."""

    @property
    def caller_end_ms(self) -> float:
        return self._caller.end_ms

    def follow(self, batch: Sequence[Noted], *, is_last: bool) -> None:
        facts, self.waiting = [*self.waiting, *batch], []
        may_go_on = bool(batch) and not is_last
        for index, (fact, at_s) in enumerate(facts):
            self._wall_ms = round(at_s * 1000)
            if not self._has_ended:
                self.now_ms = round(self._wall_ms + self._lead_ms)
            if isinstance(fact, commands.AppendAudio):
                try:
                    self._on_audio(fact.data, partial(self._arrivals, facts, index, may_go_on))
                except _TooSoon:
                    self.waiting = facts[index:]
                    return
            elif isinstance(fact, commands.Command):
                self._on_command(fact)
            elif not (self._on_caller_event(fact) or self._on_reply_event(fact)):
                self._on_other(fact)

    def write(self, kind: str, fields: Json, piece: Piece | None = None) -> None:
        line = {"type": kind, "at_ms": self.now_ms, "wall_ms": self._wall_ms}
        self._log.add({**line, **fields, **line}, piece)

    def write_settings(self, kind: str, fields: Json) -> None:
        settings = self._encoder.settings
        agent, stored = settings.agent, self._encoder.fields(settings)
        if agent and agent.variables:
            stored["prompt"] = {"variables": self._encoder.value(agent.variables)}
        self.write(kind, {**fields, "agent": agent and agent.name, "settings": stored})

    def _write_event(self, event: object, **placed: object) -> None:
        self.write(type_name(event), self._encoder.fields(event) | placed)

    def _open_tape(self) -> Tape:
        if self.tape is None:
            self.tape = Tape(self._folder, self._encoder.settings.audio.input.format.rate_hz)
        return self.tape

    def _on_audio(self, data: bytes, look_ahead: Callable[[], list[Arrival]]) -> None:
        settings, caller, turns = self._encoder.settings.audio.input, self._caller, self.turns
        self._last_command = None
        sending = Sending.BETWEEN_TURNS if settings.turn_detection else Sending.PUSHING_TO_TALK
        sending = Sending.IN_TURN if turns.current else sending
        from_ms, tape = caller.streamed_ms, self._open_tape()
        caller.add(tape, data, settings.format, self.now_ms, sending=sending, look_ahead=look_ahead)
        if data and sending is Sending.PUSHING_TO_TALK:
            turns.current = Turn(caller.place(from_ms))
        self._keep_up_with_audio()

    def _keep_up_with_audio(self) -> None:
        self._lead_ms = max(self._lead_ms, self._caller.end_ms - self._wall_ms)
        self.now_ms = round(self._wall_ms + self._lead_ms)

    def _arrivals(self, facts: Sequence[Noted], first: int, may_go_on: bool) -> list[Arrival]:
        """Raises `_TooSoon`."""
        audio_format = self._encoder.settings.audio.input.format
        arrivals, audio_ms = [Arrival(0, 0)], 0.0
        for fact, at_s in facts[first + 1 :]:
            if (after_ms := (at_s - facts[first].at_s) * 1000) > _CATCH_UP_MS:
                return arrivals
            if isinstance(fact, commands.AppendAudio):
                audio_ms += audio_format.duration_ms(len(fact.data))
                arrivals.append(Arrival(after_ms, audio_ms - after_ms))
        if may_go_on:
            raise _TooSoon
        return arrivals

    def _on_command(self, command: commands.Command) -> None:
        match command:
            case commands.Played(response_id, played_ms):
                if self.tape and (reply := self._replies.recent.get(response_id)):
                    began = self._replies.on_played(self.tape, reply, played_ms, self.now_ms)
                    self._write_stretch(response_id, began)
                return
            case commands.AttachPlayer():
                self._replies.has_player = True
            case commands.CommitAudio() | commands.ClearAudio() if self.tape:
                self._caller.finish(self.tape)
        self._last_command = command
        fields = self._encoder.fields(command, without=_UNSTORED_FIELDS)
        self.write(f"command.{type_name(command)}", fields)

    def _on_caller_event(self, event: object) -> bool:
        turns, caller = self.turns, self._caller
        match event:
            case events.OverlapStarted():
                turns.current = Turn(caller.place_start(event.audio_start_ms))
                self._write_event(event, start_ms=turns.current.start_ms)
            case events.OverlapDismissed(item_id=item_id):
                if item_id:
                    turns.find(item_id).is_held = True
                    turns.end(turns.find(item_id), caller.end_ms)
                else:
                    turns.drop_current(caller.end_ms)
                self._write_event(event)
            case events.SpeechStarted():
                is_new = not (turns.current or turns.knows(event.item_id))
                place = caller.place_start if is_new else caller.place
                turn = turns.find(event.item_id)
                turn.start_ms = max(round(turn.start_ms), place(event.audio_start_ms))
                self._write_event(event, start_ms=turn.start_ms)
            case events.SpeechStopped(item_id, end_ms, speech_end_ms):
                turn = turns.find(item_id)
                turn.end_ms = caller.place(end_ms, is_end=True)
                if speech_end_ms is not None:
                    turn.speech_end_ms = caller.place(speech_end_ms, is_end=True)
                self._write_event(event)
            case events.IdleTimeout():
                turns.add(event.item_id, Turn(self.now_ms, self.now_ms))
                self._write_event(event)
            case events.Committed():
                self._write_event(event)
                self._write_turn(event.item_id, turns.find(event.item_id))
            case events.Cleared():
                self._give_up_on(turns.current)
                turns.drop_current(caller.end_ms)
                self._write_event(event)
            case Draft():
                if turns.current and not find_numbers(event.text[len(turns.current.text) :]):
                    turns.current.read_ms = caller.end_ms
            case events.TranscriptDelta():
                self._hear(event.item_id, event.text)
            case events.TranscriptCompleted():
                self._on_transcript(event)
            case events.TranscriptFailed():
                self._give_up_on(turns.find(event.item_id))
                turns.resolve(event.item_id)
                self._write_event(event)
            case events.ItemAdded(item=MessageSnapshot(role="user") as item):
                self._write_event(event)
                self._on_user_item(item)
            case _:
                return False
        return True

    def _write_turn(self, item_id: str, turn: Turn) -> None:
        self.turns.end(turn, self._caller.end_ms)
        end_ms = round(turn.end_ms or 0)
        is_detected = turn.speech_end_ms is not None or turn.is_held
        by_client = isinstance(self._last_command, commands.CommitAudio) and not is_detected
        fields = {
            "item_id": item_id,
            "start_ms": round(turn.start_ms),
            "end_ms": end_ms,
            "speech_end_ms": round(turn.speech_end_ms or end_ms),
            "committed_by": "client" if by_client or turn.is_whole else "server",
            "was_held": turn.is_held,
        }
        self.write("caller_turn", fields)

    def _hear(self, item_id: str, text: str) -> None:
        turn, end_ms = self.turns.find(item_id), self._caller.end_ms
        piece = Piece(self._encoder.text(text), self.now_ms, turn.speech_of_new_text(end_ms))
        turn.text += text
        turn.read_ms = min(end_ms, turn.end_ms or math.inf)
        if self._cards:
            self._cards.add_dictated("words", item_id, piece)
        self.write(
            "transcript_delta", {"item_id": item_id, "start_ms": round(turn.start_ms)}, piece
        )

    def _on_transcript(self, event: events.TranscriptCompleted) -> None:
        # A client that wants no transcripts gets no deltas, so the record makes one of its own.
        if rest := event.text[len(self.turns.find(event.item_id).text) :]:
            self._hear(event.item_id, rest)
        is_whole = self.turns.find(event.item_id).is_whole
        start_ms = self.turns.find(event.item_id).start_ms
        self.turns.resolve(event.item_id)

        def place(at_s: float) -> float:
            return round(start_ms + at_s * 1000) if is_whole else self._caller.place(at_s * 1000)

        # A word's own text is left out, because no one word can be seen to be part of a card.
        times = [[place(word.start_s), place(word.end_s)] for word in event.details.words]
        details = self._encoder.fields(event.details, without=("words",))
        fields = self._encoder.fields(event, without=("details",))
        self.write("transcript_completed", {**fields, **details, "word_times_ms": times})

    def _on_user_item(self, item: MessageSnapshot) -> None:
        for kind, text in item.parts:
            if kind == "input_text" and text and self._cards:
                self._cards.add_dictated("words", item.id, Piece(f"{text}\n", self.now_ms))
        command = self._last_command
        if isinstance(command, commands.CreateItem) and command.item.id == item.id:
            if command.recording:
                audio_format = self._encoder.settings.audio.input.format
                tape, data = self._open_tape(), command.recording
                span = self._caller.add_whole(tape, data, audio_format, self.now_ms)
                self._keep_up_with_audio()
                self.turns.add(item.id, turn := Turn(*span, is_whole=True))
                self._write_turn(item.id, turn)
            self._last_command = None

    def _give_up_on(self, turn: Turn | None) -> None:
        if turn and self._cards and self._cards.expects_card(self.now_ms):
            self.unread_for_good.append(self.turns.unread(turn, self._caller.end_ms, is_wary=True))

    def _on_reply_event(self, event: object) -> bool:
        replies = self._replies
        match event:
            case events.AudioDelta(output, audio):
                reply = replies.recent[output.response_id]
                began = replies.add(self._open_tape(), reply, audio, self.now_ms)
                fields = {"response_id": output.response_id, "sent_ms": round(reply.sent_ms)}
                self.write("audio_delta", fields)
                self._write_stretch(output.response_id, began)
            case events.TextDelta(output, text):
                is_said = isinstance(output.item, MessageSnapshot)
                clause = replies.recent[output.response_id].begin_clause() if is_said else None
                fields = {"response_id": output.response_id, "item_id": output.item.id}
                self.write("text_delta", fields, self._written(output.item.id, text, clause))
            case events.WordsPlayed(response_id, text):
                piece = self._written(response_id, text)
                self.write("words_played", {"response_id": response_id}, piece)
            case events.ResponseCreated(response):
                replies.open(response.id, response.options.settings.audio.output.format)
                self._write_event(event)
            case events.ResponseDone(response):
                reply = replies.recent[response.id]
                reply.is_sent = True
                if self.tape:
                    replies.finish(self.tape, reply)
                for item in response.output:
                    self._complete(item.id)
                self._asked.pop(response.id, None)
                self._write_event(event)
            case events.ReplyHeard(response_id, heard_ms):
                if event.is_cut and self.tape and (cut := replies.recent.get(response_id)):
                    replies.cut(self.tape, cut, heard_ms)
                self._write_event(event)
            case events.PlaybackFinished() | events.OutputCleared():
                self._complete(event.response_id)
                self._write_event(event)
            case notes.ModelAsked(response_id, request) | notes.ModelAnswered(response_id, request):
                fields = {"response_id": response_id, "recites": bool(request.recite)}
                if not request.recite and self._asked.get(response_id) != request:
                    fields["input"] = self._encoder.value(self._inputs.describe(request))
                self._asked = {**dict(list(self._asked.items())[-8:]), response_id: request}
                self.write(type_name(event), fields)
            case _:
                return False
        return True

    def _written(self, text_id: str, text: str, sound: Sound | None = None) -> Piece:
        piece = Piece(self._encoder.text(text), self.now_ms, sound)
        if self._cards:
            self._cards.add_written(text_id, piece)
        return piece

    def _complete(self, text_id: str) -> None:
        if self._cards:
            self._cards.complete(text_id)

    def _write_stretch(self, response_id: str, began: Stretch | None) -> None:
        if began:
            places = {"from_ms": round(began.from_ms), "start_ms": round(began.start_ms)}
            self.write("reply_playing", {"response_id": response_id, **places})

    def _on_other(self, event: object) -> None:
        if isinstance(event, events.SessionUpdated):
            self._encoder.settings = event.settings
            self.write_settings("session_updated", {})
            return
        if isinstance(event, events.SessionEnded):
            self._on_end()
        elif self._cards and isinstance(digit := getattr(event, "digit", None), str):
            tone = Speech(Span(self.now_ms - _KEY_TONE_MS, self.now_ms + _KEY_TONE_MS))
            self._cards.add_dictated("keys", "", Piece(f"{digit} ", self.now_ms, tone))
        self._write_event(event)

    def _on_end(self) -> None:
        self._has_ended = True
        if self.tape:
            self._caller.finish(self.tape)
        if self._cards and self._cards.expects_card(self.now_ms):
            self.unread_for_good += self.turns.all_unread(self._caller.end_ms, is_wary=True)
        for response_id, reply in self._replies.recent.items():
            if self._replies.has_player and reply.sent_ms and not reply.is_over:
                fields = {"response_id": response_id, "played_ms": round(reply.played_ms)}
                self.write("reply_left_unplayed", fields)
