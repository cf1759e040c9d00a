"""Copies a replica's metrics into Ray's, because `GET /metrics` reaches only one replica."""

from prometheus_client.registry import Collector
from ray.util.metrics import Gauge


class MetricsExport:
    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._gauges: dict[str, Gauge] = {}

    def update(self, scraped: Collector) -> None:
        for family in scraped.collect():
            for name, labels, value, *_ in family.samples:
                if name.startswith("antiphon_") and not name.endswith("_created"):
                    tags = labels | {"replica": self._replica}
                    if name not in self._gauges:
                        self._gauges[name] = Gauge(name, family.documentation, tuple(tags))
                    self._gauges[name].set(value, tags)
