"""How soon speech is wanted, so that a voice with a queue serves whoever is waiting."""

from typing import NamedTuple


class Priority(NamedTuple):
    """The lesser goes first."""

    is_background: bool = False
    """Nobody is on a call for it."""
    due_s: float = 0.0
    """When the reply's audio so far runs out, by `time.monotonic`, which processes share."""

    def after(self, audio_s: float, now_s: float) -> "Priority":
        """The need for what follows that much more audio."""
        return self._replace(due_s=max(self.due_s, now_s) + audio_s)


AT_ONCE = Priority()
