"""Speech over a reply, and why it did or did not interrupt."""

from antiphon_server.records.layout import Json

_UNDECIDED = "The turn was cleared or the call ended before this was judged."


class Overlaps:
    def __init__(self) -> None:
        self.all: list[Json] = []
        self._undecided: Json | None = None
        self._taken_for_turn: Json | None = None
        """It has interrupted if a reply is cut before its turn ends."""
        self._reason = ""

    def begin(self, line: Json, response_id: str | None) -> None:
        self._undecided = {
            "start_ms": line["start_ms"],
            "decided_ms": line["at_ms"],
            "interrupted": False,
            "reason": _UNDECIDED,
            "item_id": None,
            "response_id": response_id,
        }
        self.all.append(self._undecided)

    def dismiss(self, line: Json) -> None:
        self._decide(line, line["reason"])

    def take_for_turn(self, line: Json, playing_id: str | None, *, may_interrupt: bool) -> None:
        if self._undecided is None and playing_id:
            self.begin(line, playing_id)
        outcome = "The reply had ended." if may_interrupt else "`interrupt_response` is off."
        self._reason = line["reason"]
        self._taken_for_turn = self._decide(line, f"{self._reason} {outcome}".lstrip())

    def on_cut(self, response_id: str) -> None:
        if overlap := self._taken_for_turn:
            overlap.update(interrupted=True, reason=self._reason, response_id=response_id)
            self._taken_for_turn = None

    def end_turn(self) -> None:
        self._undecided = self._taken_for_turn = None

    def _decide(self, line: Json, reason: str) -> Json | None:
        overlap, self._undecided = self._undecided, None
        if overlap:
            overlap.update(decided_ms=line["at_ms"], reason=reason, item_id=line.get("item_id"))
        return overlap
