"""Notices when the model has no time left for another stream."""

from antiphon_engine.contract.delays import SmoothedDelay

_SMOOTHING = 0.05


class StepTimeMonitor:
    """Follows the time from one step to the next, with all the host's work between them,
    and the lateness of a model whose work has deadlines."""

    def __init__(self, strained_step_s: float) -> None:
        self._last_pass_s = 0.0
        self._step = SmoothedDelay(strained_step_s, _SMOOTHING)

    def is_strained(self, now_s: float, *, back_to_back: bool, late_s: float = 0) -> bool:
        """Call it after each pass of the host's loop. One that waited for audio shows slack."""
        took_s = now_s - self._last_pass_s if back_to_back else 0
        self._last_pass_s = now_s
        return self._step.is_over_limit_after(max(took_s, late_s))
