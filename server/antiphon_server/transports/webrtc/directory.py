"""Finds a call by its id, without loading aiortc."""

from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.transports.common.errors import HttpRefused


class CallMarker:
    """Marks the transport that makes a session a call."""

    def __init__(self, runner: Runner) -> None:
        self.id = f"rtc_{runner.id.removeprefix('sess_')}"


def find_call(service: Service, call_id: str, key_name: str) -> Runner:
    """Raises `HttpRefused`. To any key but the one that made it, a call does not exist."""
    runner = service.find_session(f"sess_{call_id.removeprefix('rtc_')}", key_name)
    if runner and any(isinstance(t, CallMarker) and t.id == call_id for t in runner.transports):
        return runner
    raise HttpRefused(404, "call_not_found", "There is no such WebRTC call: it may have ended.")
