"""The metrics of all processes as one page."""

from collections.abc import Callable, Iterable, Sequence
from operator import add
from typing import TypeAlias

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

Families: TypeAlias = Sequence[Metric]

_OF_THE_WHOLE_SERVER = (
    "antiphon_max_sessions",
    "antiphon_engine_healthy",
    "antiphon_keys_file_broken",
    "antiphon_agent_files_broken",
)
# The limit on open files is each process's own, so the fullest process is the one to watch.
_GREATEST = ("antiphon_engine_lag_seconds", "process_open_fds", "process_max_fds")
_EARLIEST = ("_created", "process_start_time_seconds")


class MetricsPage(Collector):
    def __init__(self, families: Families, worker_restarts: int) -> None:
        self._families = families
        self._worker_restarts = worker_restarts

    def collect(self) -> Iterable[Metric]:
        yield from self._families
        text = "Times that a worker was replaced."
        yield CounterMetricFamily("antiphon_worker_restarts", text, value=self._worker_restarts)


class SummedMetrics:
    """Adds up the processes' series, so that a server has the same ones with or without workers.

    A counter that fell would read as a restart of the whole server, so a worker that is late or
    has died still counts for what it last said.
    """

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, Families]] = {}
        self._of_the_dead: Families = []

    def of(self, front: Families, workers: Sequence[Families], restarts: Sequence[int]) -> Families:
        """The whole server's metrics. A worker that has not answered has no families."""
        for index, (families, life) in enumerate(zip(workers, restarts, strict=True)):
            last_life, last = self._latest.get(index, (life, []))
            if life > last_life:
                counts = [family for family in last if family.type != "gauge"]
                self._of_the_dead, last = _combined([*self._of_the_dead, *counts]), []
            if life >= last_life:
                self._latest[index] = life, _of_one_process(families) or last
        living = [family for _, families in self._latest.values() for family in families]
        return _combined([*front, *living, *self._of_the_dead])


def _of_one_process(families: Families) -> Families:
    return [family for family in families if family.name not in _OF_THE_WHOLE_SERVER]


def _combined(families: Iterable[Metric]) -> Families:
    """One family for each name, with one sample for each series."""
    named: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, samples = named.setdefault(family.name, (family, {}))
        for sample in family.samples:
            series = sample.name, frozenset(sample.labels.items())
            value = sample.value
            if series in samples:
                value = _rule_for(sample.name)(samples[series].value, value)
            samples[series] = sample._replace(value=value)
    return [_with_samples(family, samples.values()) for family, samples in named.values()]


def _rule_for(name: str) -> Callable[[float, float], float]:
    if name in _GREATEST:
        return max
    return min if name.endswith(_EARLIEST) else add


def _with_samples(family: Metric, samples: Iterable[Sample]) -> Metric:
    copy = Metric(family.name, family.documentation, family.type)
    copy.samples = list(samples)
    return copy
