"""A record's events as JSON Lines. Its last lines are written again when their masking changes."""

import fcntl
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from antiphon_server.records import layout
from antiphon_server.records.cards.watch import CardWatch, Piece
from antiphon_server.records.layout import Json

_SMALLEST_CARD_NUMBER = 10**12
# Lines refer to each other by these, so they must stay as they are.
_OWN_NAMES = frozenset({"type", "id", "item_id", "previous_item_id", "response_id", "call_id"})


@dataclass(slots=True)
class _Line:
    fields: Json
    piece: Piece | None
    """It gives the line's `text`."""
    has_numbers: bool
    shown: Json | None = None
    data: bytes = b""


class EventLog:
    """The file is locked while it is open, which is how any process knows that the call is live."""

    def __init__(self, folder: Path, cards: CardWatch | None) -> None:
        self._cards = cards
        self._revision = 0
        self._unsettled: list[_Line] = []
        self._settled_bytes = self._size_bytes = 0
        self._file = layout.create_file(folder / layout.EVENTS)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        except OSError:
            self.close()
            raise

    def add(self, fields: Json, piece: Piece | None = None) -> None:
        found: list[bool] = []
        if (cards := self._cards) and piece is None:

            def learn(text: str) -> str:
                found.append(cards.learn(text, fields["at_ms"]))
                return text

            _with_texts(fields, learn)
        self._unsettled.append(_Line(fields, piece, any(found)))

    def flush(self) -> None:
        revision = self._cards.revision if self._cards else 0
        is_revised, self._revision = revision != self._revision, revision
        offset = self._settled_bytes
        changed: list[bytes] = []
        for line in self._unsettled:
            if self._render(line, is_revised) or changed:
                changed.append(line.data)
            else:
                offset += len(line.data)
        if data := b"".join(changed):
            layout.write_at(self._file, data, offset)
            if offset + len(data) < self._size_bytes:
                os.ftruncate(self._file, offset + len(data))
            self._size_bytes = offset + len(data)

    def settle(self, before_ms: float) -> list[Json]:
        """After `flush`: the lines from before a time, which will never be written again."""
        lines = self._unsettled
        count = next(
            (index for index, line in enumerate(lines) if line.fields["at_ms"] >= before_ms),
            len(lines),
        )
        self._settled_bytes += sum(len(line.data) for line in lines[:count])
        self._unsettled = lines[count:]
        return [line.shown for line in lines[:count] if line.shown]

    def close(self) -> None:
        os.close(self._file)

    def _render(self, line: _Line, is_revised: bool) -> bool:
        """Returns whether it has changed."""
        cards, shown = self._cards, line.shown
        if line.piece:
            if shown is None or shown["text"] != line.piece.shown:
                shown = line.fields | {"text": line.piece.shown}
        elif cards and line.has_numbers and (shown is None or is_revised):
            shown = _with_texts(line.fields, lambda text: cards.mask(text, line.fields["at_ms"]))
        shown = shown or line.fields
        if shown is line.shown:
            return False
        old, line.shown = line.data, shown
        line.data = orjson.dumps(shown, option=orjson.OPT_APPEND_NEWLINE)
        return line.data != old


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which each text that may hold a card number is changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            name: each if name in _OWN_NAMES else _with_texts(each, change)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_with_texts(each, change) for each in value]
    if isinstance(value, int) and value >= _SMALLEST_CARD_NUMBER:
        return value if (text := change(str(value))) == str(value) else text
    return value
