"""An OTLP/HTTP receiver on loopback, for the spans that a real exporter sends."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

CALLER_TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER_SPAN_ID = "00f067aa0ba902b7"
TRACEPARENT = f"00-{CALLER_TRACE_ID}-{CALLER_SPAN_ID}-01"


class Collector:
    def __init__(self):
        self.spans = []
        self.received = b""
        self._changed = threading.Condition()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.collector = self
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self._server.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def named(self, name):
        return sorted((span for span in self.spans if span.name == name), key=lambda s: s.start_ns)

    def steps_of(self, turn):
        return sorted(span.name for span in self.spans if span.parent_id == turn.id)

    def wait_for_turns(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.named("turn")) >= count, 60), self.spans
        return self.named("turn")

    def take(self, data):
        with self._changed:
            self.received += data
            for batch in ExportTraceServiceRequest.FromString(data).resource_spans:
                service = _values(batch.resource.attributes)["service.name"]
                for scope in batch.scope_spans:
                    self.spans += [_read(span, service) for span in scope.spans]
            self._changed.notify_all()


def _read(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        is_client=span.kind == span.SPAN_KIND_CLIENT,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
        attributes=_values(span.attributes),
    )


def _values(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        assert self.path == "/v1/traces"
        self.server.collector.take(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
