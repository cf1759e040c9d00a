"""Which tokens Whisper may write next."""

from dataclasses import dataclass

import numpy as np

from antiphon_engine.local.weights import Floats


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum())
    return logprobs


@dataclass(frozen=True, slots=True)
class Rules:
    """The vocabulary is text, `end_id`, control tokens, and from `first_time_id` the times."""

    end_id: int
    first_time_id: int
    suppressed_ids: list[int]
    blank_ids: list[int]
    timed: bool = False
    """Each sentence stands between the times of its start and its end."""

    def logprobs(self, logits: Floats, tokens: tuple[int, ...]) -> Floats:
        """Of what may follow `tokens`."""
        logits = logits.copy()
        logits[self.suppressed_ids] = -np.inf
        logits[self.end_id + 1 : self.first_time_id if self.timed else None] = -np.inf
        if not tokens:
            logits[self.blank_ids] = -np.inf
        if self.timed:
            self._keep_time(logits, tokens)
        return log_softmax(logits)

    def _keep_time(self, logits: Floats, tokens: tuple[int, ...]) -> None:
        words, times = logits[: self.first_time_id], logits[self.first_time_id :]
        last_steps = next((t - self.first_time_id for t in tokens[::-1] if t > self.end_id), 0)
        are_times = [token > self.end_id for token in tokens[-2:]]
        if not tokens:
            words[:] = times[_LATEST_START_STEPS + 1 :] = -np.inf
        elif all(are_times):
            times[:] = -np.inf
        elif are_times[-1]:
            words[: self.end_id] = times[:last_steps] = -np.inf
        else:
            times[: last_steps + 1] = -np.inf
        # The chance of a time is spread over its neighbours.
        if np.logaddexp.reduce(times) > words.max():
            words[:] = -np.inf


_LATEST_START_STEPS = 50
