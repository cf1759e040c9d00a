"""The metrics of all processes as one page. Each has series of its own, so that one worker's
restart does not look like a fall in everyone's counters."""

from collections.abc import Iterable, Mapping

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

FRONT = "front"
_OF_THE_WHOLE_SERVER = (
    "antiphon_max_sessions",
    "antiphon_engine_healthy",
    "antiphon_keys_file_broken",
)


class MergedMetrics(Collector):
    def __init__(self, by_process: Mapping[str, Iterable[Metric]], worker_restarts: int) -> None:
        self._by_process = by_process
        self._worker_restarts = worker_restarts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for process, families in self._by_process.items():
            for family in families:
                if family.name in _OF_THE_WHOLE_SERVER:
                    if process == FRONT:
                        yield family
                    continue
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += [
                    sample._replace(labels={**sample.labels, "worker": process})
                    for sample in family.samples
                ]
        yield from merged.values()
        text = "Times that a worker was replaced."
        yield CounterMetricFamily("antiphon_worker_restarts", text, value=self._worker_restarts)
