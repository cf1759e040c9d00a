"""Both speakers' words as timed fragments, which a client joins with nothing between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from antiphon_engine.text.spacing import separator
from antiphon_server.session.output.playback import Playback
from antiphon_server.transports.common.parsing import Json


class _Fragments:
    def __init__(self, event_type: str, send: Callable[[Json], None]) -> None:
        self._event_type = event_type
        self._send = send
        self._last_text = self._last_source_id = ""

    def send(self, source_id: str, text: str, start_ms: int, end_ms: int) -> None:
        if source_id != self._last_source_id:
            text = separator(self._last_text, text) + text
        self._last_text, self._last_source_id = text, source_id
        self._send(
            {"type": self._event_type, "delta": text, "start_ms": start_ms, "end_ms": end_ms}
        )


@dataclass(slots=True)
class _Span:
    """The part of a turn that has no text yet."""

    start_ms: int
    end_ms: int | None = None


class InputTranscript:
    """A fragment runs from the one before it to where the turn had got when its text came."""

    def __init__(self, send: Callable[[Json], None]) -> None:
        self._fragments = _Fragments("session.input_transcript.delta", send)
        self._turns: dict[str, _Span] = {}
        self._last_turn_end_ms = 0

    def begin_turn(self, turn_id: str, at_ms: int) -> None:
        self._turns[turn_id] = _Span(at_ms)

    def end_turn(self, turn_id: str, at_ms: int) -> None:
        span = self._span(turn_id)
        if span.end_ms is None:
            span.end_ms = self._last_turn_end_ms = at_ms

    def add(self, turn_id: str, text: str, received_ms: int) -> None:
        span = self._span(turn_id)
        end_ms = max(span.start_ms, received_ms if span.end_ms is None else span.end_ms)
        self._fragments.send(turn_id, text, span.start_ms, end_ms)
        span.start_ms = end_ms

    def forget(self, turn_id: str) -> None:
        self._turns.pop(turn_id, None)

    def _span(self, turn_id: str) -> _Span:
        # With no turn detection, one turn begins where the last one ended.
        return self._turns.setdefault(turn_id, _Span(self._last_turn_end_ms))


@dataclass(slots=True)
class _Telling:
    playback: Playback
    told_chars: int = 0
    told_until_ms: int | None = None


class OutputTranscript:
    """A word is sent once it has been played, by the rule that also cuts the model's history."""

    def __init__(self, send: Callable[[Json], None]) -> None:
        self._fragments = _Fragments("session.output_transcript.delta", send)
        self._replies: dict[str, _Telling] = {}

    def begin_reply(self, playback: Playback) -> None:
        self._replies[playback.reply_id] = _Telling(playback)

    def advance(self, reply_id: str, played_ms: int, start_ms: int, end_ms: int) -> None:
        """The stretch of the timeline from `start_ms` to `end_ms` took a reply to `played_ms`."""
        if (telling := self._replies.get(reply_id)) is None:
            return
        if telling.told_until_ms is None:
            telling.told_until_ms = start_ms
        # A copy, because the session's own cursors move only by commands.
        playback = copy.copy(telling.playback)
        playback.acknowledge(played_ms, played_ms)
        if text := playback.heard_text()[telling.told_chars :]:
            self._fragments.send(reply_id, text, telling.told_until_ms, end_ms)
            telling.told_chars += len(text)
            telling.told_until_ms = end_ms

    def finish(self, reply_id: str, at_ms: int) -> None:
        """All of a reply's audio has been played, so any words that had none go too."""
        if telling := self._replies.get(reply_id):
            self.advance(reply_id, telling.playback.sent_ms, at_ms, at_ms)
            self.forget(reply_id)

    def forget(self, reply_id: str) -> None:
        self._replies.pop(reply_id, None)
