"""Which work goes first, where a model has a queue."""

from typing import NamedTuple


class Priority(NamedTuple):
    """A sort key: live work before background work, and then the earliest deadline.

    Admission gives each session one, and its engine passes it to every model.
    """

    is_background: bool = False
    """Nobody is on a call for it, as with an upload or a speech request."""
    due_s: float = 0.0
    """When the reply's audio so far runs out, by `time.monotonic`, which processes share."""
    key_number: int = 0
    """Stands for the API key whose work this is, so that a queue can be shared among keys."""

    def after(self, audio_s: float, now_s: float) -> "Priority":
        """The priority of what follows that much more audio."""
        return self._replace(due_s=max(self.due_s, now_s) + audio_s)


LIVE = Priority()
BACKGROUND = Priority(is_background=True)
