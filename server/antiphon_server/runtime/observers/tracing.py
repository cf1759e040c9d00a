"""Turns traces on when OpenTelemetry's standard variables ask. Otherwise nothing is imported."""

import logging
import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from antiphon_server.runtime.observers.spans import Tracing

log = logging.getLogger(__name__)

caller_trace_var: ContextVar[Mapping[str, str]] = ContextVar("caller_trace")
"""The `traceparent` and `tracestate` of the request in hand."""


def tracing_from_environment() -> "Tracing | None":
    """The tracing that the `OTEL_` variables ask for, if any.

    A cluster may set these variables for every program, so a wrong one never stops a start.
    """
    exporters = _variable("OTEL_TRACES_EXPORTER") or (_otlp_variable("ENDPOINT") and "otlp")
    if "otlp" not in exporters or _variable("OTEL_SDK_DISABLED") == "true":
        return None
    if _otlp_variable("PROTOCOL") not in ("", "http/protobuf"):
        log.warning("There will be no traces: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf")
        return None
    try:
        from antiphon_server.runtime.observers.spans import Tracing

        return Tracing()
    except ImportError:
        log.warning("There will be no traces: install the `traces` extra")
    except ValueError as error:
        log.warning("There will be no traces: an OTEL_ variable is wrong (%s)", error)
    return None


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
