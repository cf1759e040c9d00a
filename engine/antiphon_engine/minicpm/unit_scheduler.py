"""Decides what the model is given next. No I/O, and no clock of its own.

The model acts only when it is given a unit: it listens, or it says a second of a reply. So each
unit waits for the answer to the one before, and silent units fill in where the caller sends none.
"""

from collections import deque

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm
from antiphon_engine.minicpm.units import SILENCE, TurnUnits, Unit

LISTENS_AS_ANSWER = 3
"""How often the model must listen after a turn's end before that counts as its answer."""
UNIT_S = 1.0
LULL_S = 2.0
_MAX_UNANSWERED_UNITS = 4


class UnitScheduler:
    def __init__(self) -> None:
        self.turns: deque[TurnUnits] = deque()
        self.speaking = False
        self.muted = False
        """Nobody hears the reply that is under way."""
        self.mid_turn: TurnUnits | None = None
        """The turn that gave the latest unit, while it has more to give."""
        self._listens_left = 0
        self._withdrawn = False
        self._unanswered = 0
        self._running_late = False
        self._sent_at_s = self._active_at_s = 0.0
        self._expecting_since_s: float | None = None

    @property
    def settled(self) -> bool:
        """The model has had its say on every committed turn."""
        return not (self.speaking or self._listens_left or any(turn.ended for turn in self.turns))

    @property
    def expecting(self) -> bool:
        return self._expecting_since_s is not None

    def silent_for_s(self, now_s: float) -> float:
        """How long the model has owed an answer."""
        return 0.0 if self._expecting_since_s is None else now_s - self._expecting_since_s

    @property
    def lead_in(self) -> Pcm:
        """The start of the next unit, if it should be sent ahead of the rest.

        During a reply vLLM-Omni inserts a second of silence whenever a unit is a moment late,
        unless it holds part of one. That would chop up whatever the caller says over the reply.
        """
        if self.speaking and self.mid_turn:
            return self.mid_turn.upcoming[:1]
        return NO_SAMPLES

    def add(self, turn: TurnUnits) -> None:
        # A recording sent as an item must not wait for a turn that the caller keeps open.
        overtakes = bool(self.turns) and self.turns[-1].awaits_input and not self.turns[-1].ended
        self.turns.insert(len(self.turns) - overtakes, turn)

    def next_unit(self, now_s: float, *, asked: bool) -> Unit | None:
        """The unit to send now, if any. `asked`: the caller is waiting for a reply."""
        if self._unanswered and not self._overdue(now_s):
            return None
        nudge = self._unanswered > 0 and not self.speaking
        self._retire_turns()
        if self.turns and self.turns[0].waiting:
            self.mid_turn = self.turns[0]
            unit = self.mid_turn.take()
            self._withdrawn = not self.mid_turn.wants_answer
        elif nudge or self._needs_silence(now_s, prompting=asked and self._listens_left > 0):
            unit, self.mid_turn = SILENCE, None
        else:
            return None
        self._unanswered += 1
        self._sent_at_s = self._active_at_s = now_s
        if self._expecting_since_s is None:
            self._expecting_since_s = now_s
        return unit

    def _overdue(self, now_s: float) -> bool:
        """Whether to give up waiting for the last unit's answer."""
        if self.speaking:
            # During a reply, a unit that the model only listens to is never answered.
            return now_s - self._sent_at_s >= UNIT_S
        # A reply's first units may give no sound yet, and then only another unit brings it on.
        # A model that is just slow gets time to catch up.
        wait_s = 3 * LULL_S if self._running_late else LULL_S
        return self._unanswered < _MAX_UNANSWERED_UNITS and now_s - self._sent_at_s >= wait_s

    def _retire_turns(self) -> None:
        while self.turns and self.turns[0].ended and not self.turns[0].waiting:
            turn = self.turns.popleft()
            if turn.begun and not turn.cleared:
                self._listens_left = LISTENS_AS_ANSWER
            self.mid_turn = None

    def _needs_silence(self, now_s: float, *, prompting: bool) -> bool:
        if self.mid_turn:
            return (self.speaking or prompting) and now_s - self._sent_at_s >= LULL_S
        if self.speaking:
            # vLLM-Omni paces a reply itself. One that nobody hears is hurried to its end.
            return self.muted or now_s - self._active_at_s >= LULL_S
        return prompting

    def listened(self, *, ends_turn: bool = False) -> None:
        """The model has answered with silence.

        `ends_turn`: a reply ended with no sound, which answers every unit that it took.
        """
        self._listens_left = max(0, self._listens_left - 1)
        self._unanswered = 0 if ends_turn else max(0, self._unanswered - 1)
        self._running_late = self._unanswered > 0
        if not self._unanswered:
            self._expecting_since_s = None

    def began_reply(self, now_s: float) -> None:
        self.speaking, self.muted = True, self._withdrawn
        self._listens_left = 0
        self._expecting_since_s = now_s

    def spoke(self, now_s: float) -> None:
        self._unanswered, self._running_late = 0, False
        self._active_at_s = self._expecting_since_s = now_s

    def ended_reply(self) -> None:
        self.speaking = self.muted = False
        self._unanswered, self._running_late = 0, False
        self._expecting_since_s = None

    def withdraw_request(self) -> None:
        """The answer to the turns committed so far is no longer wanted."""
        self._withdrawn = True
        for turn in self.turns:
            turn.wants_answer &= not turn.ended

    def renew_request(self) -> None:
        self._withdrawn = False
        for turn in self.turns:
            turn.wants_answer = True

    def restart(self) -> None:
        """A new upstream session takes over, and has heard nothing."""
        self.ended_reply()
        self._listens_left = 0
        self.mid_turn = None
