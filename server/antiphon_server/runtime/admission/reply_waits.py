"""Notices when the language model and the voice have no time left for another caller.

A back end may be slow by nature, so no fixed wait says that it is overloaded. Its waits under load
are compared with its own waits when few callers were asking.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from antiphon_engine.contract.delays import STRAIN_MEMORY_S

# Waits are counted in steps of 13%, so that the counts of several processes can be added.
_STEPS_S = np.geomspace(0.02, 40, 64)
_COUNTS = np.dtype(
    [("askers", np.uint32), *((row, np.uint32, len(_STEPS_S)) for row in ("quiet", "recent"))]
)
COUNTS_BYTES = _COUNTS.itemsize

_BUSY_CALLERS = 32
_FEWEST_QUIET_REPLIES = 20
_MOST_QUIET_REPLIES = 128
_LATE_FACTOR = 1.5
# With the silence that ends a turn, this is about 800 ms from the end of speech.
_NEVER_LATE_S = 0.22
_LATE_SHARE = 0.1
_FEWEST_LATE_CALLERS = 8
# Near capacity, lateness comes in waves that outlast the recent waits.
_CEILING_MEMORY_S = 30.0


class _Noted(NamedTuple):
    at_s: float
    step: int = 0


class _Recent:
    """One entry for each session, so that no single caller can shut the others out."""

    def __init__(self) -> None:
        self._oldest_first: dict[str, _Noted] = {}

    def add(self, session_id: str, noted: _Noted) -> None:
        self._oldest_first.pop(session_id, None)
        self._oldest_first[session_id] = noted
        self._forget_old()

    def steps(self) -> list[int]:
        self._forget_old()
        return [noted.step for noted in self._oldest_first.values()]

    def _forget_old(self) -> None:
        entries, since_s = self._oldest_first, _now_s() - STRAIN_MEMORY_S
        while entries and entries[oldest := next(iter(entries))].at_s < since_s:
            del entries[oldest]


class ReplyWaits:
    """Follows the time that the engine takes from a turn's end to the reply's first audio."""

    def __init__(self, counts_elsewhere: Callable[[], Iterable[bytes]]) -> None:
        """`counts_elsewhere` gives the `counts` of other processes that use the same models."""
        self._counts_elsewhere = counts_elsewhere
        self._quiet_steps: deque[int] = deque(maxlen=_MOST_QUIET_REPLIES)
        self._asked = _Recent()
        self._answered = _Recent()
        self._ceiling_callers = 0
        self._ceiling_until_s = 0.0

    def begin(self, session_id: str, waited_s: float = 0) -> Callable[[], None]:
        """A reply has been asked for. Call the result at its first audio, if it has any."""
        asked_at_s = _now_s()
        self._asked.add(session_id, _Noted(asked_at_s))
        # Decided now, since the first of a crowd to be answered are its luckiest.
        is_quiet = self._all_counts()["askers"].sum() < _BUSY_CALLERS

        def end() -> None:
            step = int(_STEPS_S[:-1].searchsorted(waited_s + _now_s() - asked_at_s))
            self._answered.add(session_id, _Noted(_now_s(), step))
            if is_quiet:
                self._quiet_steps.append(step)

        return end

    def counts(self) -> bytes:
        quiet, recent = (
            np.bincount(np.array(steps, int), minlength=len(_STEPS_S))
            for steps in (self._quiet_steps, self._answered.steps())
        )
        return np.array((len(self._asked.steps()), quiet, recent), _COUNTS).tobytes()

    def is_full_at(self, callers: int) -> bool:
        """Replies are late, or lately were with no more callers than this."""
        counts = self._all_counts()
        if counts["askers"].sum() < _BUSY_CALLERS:
            return False
        if _are_late(counts["quiet"].sum(axis=0), counts["recent"].sum(axis=0)):
            self._ceiling_callers, self._ceiling_until_s = callers, _now_s() + _CEILING_MEMORY_S
        return callers >= self._ceiling_callers and _now_s() < self._ceiling_until_s

    def _all_counts(self) -> np.ndarray:
        return np.frombuffer(b"".join([self.counts(), *self._counts_elsewhere()]), _COUNTS)


def _are_late(quiet: np.ndarray, recent: np.ndarray) -> bool:
    if quiet.sum() < _FEWEST_QUIET_REPLIES:
        return False
    quiet_p95_s = _STEPS_S[quiet.cumsum().searchsorted(0.95 * quiet.sum())]
    limit_s = max(_LATE_FACTOR * quiet_p95_s, _NEVER_LATE_S)
    # The step that holds the limit has waits on both sides of it.
    late = recent[_STEPS_S.searchsorted(limit_s) + 1 :].sum()
    return bool(late >= max(_LATE_SHARE * recent.sum(), _FEWEST_LATE_CALLERS))


def _now_s() -> float:
    return asyncio.get_running_loop().time()
