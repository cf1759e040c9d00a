"""Estimates what the caller's speaker is playing, for a caller who does not say."""

from collections import Counter, deque
from dataclasses import dataclass


@dataclass(slots=True)
class _Stretch:
    reply_id: str
    unplayed_ms: float


class PlayoutClock:
    """Each chunk plays from the later of its sending and the end of the chunk before it."""

    def __init__(self) -> None:
        self._queue: deque[_Stretch] = deque()
        self._played_until_s = 0.0
        self._silent_ms = 0.0

    def add(self, reply_id: str, duration_ms: int, now_s: float) -> None:
        self._play_until(now_s)
        self._silent_ms = 0
        if self._queue and self._queue[-1].reply_id == reply_id:
            self._queue[-1].unplayed_ms += duration_ms
        else:
            self._queue.append(_Stretch(reply_id, duration_ms))

    def unplayed_ms(self, now_s: float) -> Counter[str]:
        """For each reply that has any audio left."""
        self._play_until(now_s)
        unplayed: Counter[str] = Counter()
        for stretch in self._queue:
            unplayed[stretch.reply_id] += round(stretch.unplayed_ms)
        return unplayed

    def silent_ms(self, now_s: float) -> float:
        """How long ago the last audio ran out."""
        self._play_until(now_s)
        return self._silent_ms

    def skip_to(self, reply_id: str, now_s: float) -> None:
        """The caller has played some of this reply, and so all that came before it."""
        if reply_id in self.unplayed_ms(now_s):
            while self._queue[0].reply_id != reply_id:
                self._queue.popleft()

    def drop(self, reply_id: str, now_s: float) -> int:
        """Takes a reply's audio off the clock, and returns how much that was, in ms."""
        dropped_ms = self.unplayed_ms(now_s)[reply_id]
        self._queue = deque(stretch for stretch in self._queue if stretch.reply_id != reply_id)
        return dropped_ms

    def _play_until(self, now_s: float) -> None:
        elapsed_ms, self._played_until_s = (now_s - self._played_until_s) * 1000, now_s
        while self._queue and self._queue[0].unplayed_ms <= elapsed_ms:
            elapsed_ms -= self._queue.popleft().unplayed_ms
        if self._queue:
            self._queue[0].unplayed_ms -= elapsed_ms
        else:
            self._silent_ms += elapsed_ms
