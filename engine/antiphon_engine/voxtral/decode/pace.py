"""Notices when the model has no time left for another stream."""

from antiphon_engine.contract.delays import SmoothedDelay

# A final transcript waits for 17 steps, so at this pace it is near 500 ms by the time it arrives.
_STRAINED_STEP_S = 0.021
_SMOOTHING = 0.05


class Pace:
    """Follows the time from one step to the next, with all the host's work between them."""

    def __init__(self) -> None:
        self._last_pass_s = 0.0
        self._step = SmoothedDelay(_STRAINED_STEP_S, _SMOOTHING)

    def is_strained(self, now_s: float, *, back_to_back: bool) -> bool:
        """Call it after each pass of the host's loop. One that waited for audio shows slack."""
        took_s = now_s - self._last_pass_s if back_to_back else 0
        self._last_pass_s = now_s
        return self._step.is_over_limit_after(took_s)
