"""Observers follow a session's events, so neither its rules nor its transports know of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from antiphon_engine.contract.engine import EngineInfo
from antiphon_engine.contract.priority import Priority
from antiphon_server.session.events import TimedEvent
from antiphon_server.session.settings import SessionSettings


@dataclass(frozen=True, slots=True)
class NewSession:
    """What is known of a session when it is admitted."""

    id: str
    key_name: str
    priority: Priority
    settings: SessionSettings
    engine: EngineInfo
    caller_trace: Mapping[str, str]
    """The `traceparent` and `tracestate` of the request that opened it."""


Observer: TypeAlias = Callable[[TimedEvent], None]
"""Gets each event, ending with `SessionEnded`. It must not wait or raise."""

ObserverFactory: TypeAlias = Callable[[NewSession], Observer]
"""Called once for each session, in the `contextvars` context that the session will run in."""
