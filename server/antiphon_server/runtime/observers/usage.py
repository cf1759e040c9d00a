"""What one session has had of the engine, counted under the name of its key."""

import logging

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.contract.engine import Usage
from antiphon_server.runtime.observers.metrics import Metrics

log = logging.getLogger(__name__)


class UsageMeter:
    def __init__(self, metrics: Metrics, key_name: str, reply_rate_hz: int) -> None:
        self._key_name = key_name
        self._reply_rate_hz = reply_rate_hz
        self._heard_counter = metrics.heard.labels(key_name)
        self._spoken_counter = metrics.spoken.labels(key_name)
        self._input_counter = metrics.tokens.labels(key_name, "input")
        self._output_counter = metrics.tokens.labels(key_name, "output")
        self._heard_samples = self._spoken_samples = self._input_tokens = self._output_tokens = 0

    def add_heard(self, samples: int) -> None:
        self._heard_samples += samples
        self._heard_counter.inc(samples / LISTEN_RATE_HZ)

    def add_spoken(self, samples: int) -> None:
        self._spoken_samples += samples
        self._spoken_counter.inc(samples / self._reply_rate_hz)

    def add_tokens(self, usage: Usage) -> None:
        self._input_tokens += usage.input_tokens
        self._output_tokens += usage.output_tokens
        self._input_counter.inc(usage.input_tokens)
        self._output_counter.inc(usage.output_tokens)

    def log_totals(self) -> None:
        totals = {
            "key": self._key_name,
            "heard_s": round(self._heard_samples / LISTEN_RATE_HZ, 3),
            "spoken_s": round(self._spoken_samples / self._reply_rate_hz, 3),
            "input_tokens": self._input_tokens,
            "output_tokens": self._output_tokens,
        }
        text = " ".join(f"{name}={value}" for name, value in totals.items())
        log.info("Usage: %s", text, extra={"fields": totals})
