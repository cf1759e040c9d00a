"""Prometheus metrics. docs/operations.md lists them."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from antiphon_engine.contract.engine import Engine
from antiphon_server.session import events
from antiphon_server.session.items import ServerCallItem

_LATENCY_BUCKETS_S = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30)


class Metrics:
    """One process's registry, and the series that it counts."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.sessions = self._counter("sessions_opened", "Sessions admitted.")
        self.resumes = self._counter("resumes", "Sessions resumed on a new socket.")
        self.refusals = self._counter("refusals", "Callers turned away.", "reason")
        self.refused_events = self._counter("refused_events", "Client events refused.", "code")
        self.phone_calls = self._counter("phone_calls", "Telephone calls ended.", "outcome")
        self.turns = self._counter("turns", "Committed turns that have ended.", "status")
        self.responses = self._counter("responses", "Responses that have ended.", "status")
        self.key_sessions = Gauge(
            "antiphon_key_sessions", "Open sessions of a key.", ["key"], registry=self.registry
        )
        self.key_refusals = self._counter("key_refusals", "Callers past their key's limit.", "key")
        self.heard = self._counter("heard_seconds", "Audio given to the listening model.", "key")
        self.spoken = self._counter("spoken_seconds", "Audio made for replies.", "key")
        self.tokens = self._counter("tokens", "The language model's tokens.", "key", "direction")
        self.tool_listings = self._counter("tool_listings", "Listings of MCP tools.", "status")
        self.tool_calls = self._counter("tool_calls", "Calls of server tools.", "kind", "status")
        self.tool_call = self._histogram("tool_call", "How long a call to an MCP server ran.")
        self.keys_file_broken = Gauge(
            "antiphon_keys_file_broken", "1 while an edit cannot be used.", registry=self.registry
        )
        self.incomplete_records = self._counter(
            "incomplete_records", "Calls whose record was given up.", "reason"
        )
        self.agent_files_broken = Gauge(
            "antiphon_agent_files_broken", "Files that cannot be used.", registry=self.registry
        )
        self.commit_to_final = self._histogram(
            "commit_to_final", "From a turn's commit to its final transcript."
        )
        self.first_audio = self._histogram(
            "first_audio", "From a turn's commit to the first audio of the reply."
        )

    def watch(self, engine: Engine, count_sessions: Callable[[], tuple[int, int]]) -> None:
        """Read the engine, and the open and most sessions, at each scrape."""
        self.registry.register(_LiveValues(engine, count_sessions))

    def count_record_fault(self, reason: str) -> None:
        self.incomplete_records.labels(reason).inc()

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"antiphon_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        name = f"antiphon_{name}_seconds"
        return Histogram(name, text, buckets=_LATENCY_BUCKETS_S, registry=self.registry)


class _LiveValues(Collector):
    def __init__(self, engine: Engine, count_sessions: Callable[[], tuple[int, int]]) -> None:
        self._engine = engine
        self._count_sessions = count_sessions

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        open_sessions, max_sessions = self._count_sessions()
        for name, text, value in (
            ("sessions", "Open sessions, with those that may yet resume.", open_sessions),
            ("max_sessions", "The most sessions that are admitted.", max_sessions),
            ("engine_healthy", "1 when the engine can serve.", self._engine.healthy),
            ("engine_requests", "Open requests to the listening model.", stats.open_requests),
            ("engine_lag_seconds", "The most audio that any turn has waiting.", stats.lag_s),
        ):
            yield GaugeMetricFamily(f"antiphon_{name}", text, value=value)
        for name, text, value in (
            ("rollovers", "Times that a long turn moved to a new request.", stats.rollovers),
            ("blank_restarts", "Requests restarted for giving no text.", stats.blank_restarts),
            ("engine_restarts", "Times that the engine was restarted.", stats.engine_restarts),
            ("end_tokens", "End tokens that the model gave in mid-stream.", stats.end_tokens),
        ):
            yield CounterMetricFamily(f"antiphon_{name}", text, value=value)


class KeyMetrics(Collector):
    """What one team may see. The server's totals are left out, since they hold others' usage."""

    def __init__(self, everything: Collector, key_name: str) -> None:
        self._everything = everything
        self._key_name = key_name

    def collect(self) -> Iterator[Metric]:
        for family in self._everything.collect():
            own = Metric(family.name, family.documentation, family.type)
            own.samples = [s for s in family.samples if s.labels.get("key") == self._key_name]
            if own.samples:
                yield own


class SessionMeter:
    """Times one session's turns and replies from its events."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._unanswered_since_s: float | None = None
        self._called_at_s: dict[str, float] = {}

    def observe(self, timed: events.TimedEvent) -> None:
        event, at_s = timed
        match event:
            case events.TranscriptDelta():
                pass
            case events.AudioDelta() if self._unanswered_since_s is not None:
                self._metrics.first_audio.observe(at_s - self._unanswered_since_s)
                self._unanswered_since_s = None
            case events.Committed():
                self._unanswered_since_s = at_s
            case events.TranscriptCompleted():
                self._metrics.turns.labels("completed").inc()
                self._metrics.commit_to_final.observe(event.waited_s)
            case events.TranscriptFailed():
                self._metrics.turns.labels("failed").inc()
            case events.ResponseDone():
                self._unanswered_since_s = None
                self._metrics.responses.labels(event.response.status).inc()
            case events.ToolListingEnded(item):
                self._metrics.tool_listings.labels("failed" if item.error else "completed").inc()
            case events.ToolCallStarted(events.Output(item=ServerCallItem() as call)):
                if call.server_label:
                    self._called_at_s[call.id] = at_s
            case events.ToolCallEnded(events.Output(item=ServerCallItem() as call)):
                kind = "mcp" if call.server_label else call.name
                self._metrics.tool_calls.labels(kind, "failed" if call.error else "completed").inc()
                if call.id in self._called_at_s:
                    self._metrics.tool_call.observe(at_s - self._called_at_s.pop(call.id))
