"""Keeps the model's state after a reply, so that the next prompt pays only for what is new."""

import threading
from collections.abc import Sequence

from antiphon_engine.smollm.model import State


class PrefixCache:
    """Keeps the model's state after recent prompts.

    Thread-safe. A state in it is never written to, and the longest unused goes first.
    """

    def __init__(self, empty: State, budget_bytes: int) -> None:
        self._empty = empty
        self._budget_bytes = budget_bytes
        self._states: list[State] = []
        self._lock = threading.Lock()

    def best(self, ids: Sequence[int]) -> tuple[State, int]:
        """The state that begins with the most of `ids`, and how many those are."""
        with self._lock:
            states = [self._empty, *self._states]
        return max(((s, _common_tokens(s.ids, ids)) for s in states), key=lambda pair: pair[1])

    def keep(self, state: State) -> None:
        if state.keys_and_values.nbytes > self._budget_bytes:
            return
        with self._lock:
            states = [s for s in self._states if s.ids != state.ids[: len(s.ids)]] + [state]
            while sum(s.keys_and_values.nbytes for s in states) > self._budget_bytes:
                del states[0]
            self._states = states


def _common_tokens(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
