"""Both speakers' words as timed fragments, which a client joins with nothing between them."""

from collections.abc import Callable
from dataclasses import dataclass

from antiphon_engine.text.spacing import separator
from antiphon_server.transports.common.parsing import Json


class Fragments:
    """Sends one speaker's fragments, with a space where one turn or reply follows another."""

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
    """Sends the caller's words as timed fragments.

    A fragment runs from the one before it to where the turn had got when its text came.
    """

    def __init__(self, send: Callable[[Json], None]) -> None:
        self._fragments = Fragments("session.input_transcript.delta", send)
        self._turns: dict[str, _Span] = {}
        self._last_turn_end_ms = 0

    @property
    def is_complete(self) -> bool:
        """No turn is open or waiting for its text."""
        return not self._turns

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
