"""The calls that this process carries, by id, for the routes that hang one up or join it."""

from weakref import WeakValueDictionary

from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.transports.common.errors import HttpRefused


class CallDirectory:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()

    def add(self, runner: Runner) -> str:
        """List a session as a call for as long as it lasts, and return the call's id."""
        call_id = f"rtc_{runner.id.removeprefix('sess_')}"
        self._runners[call_id] = runner
        return call_id

    def find(self, call_id: str, key_name: str) -> Runner:
        """Raises `HttpRefused`. To any key but the one that made it, a call does not exist."""
        runner = self._runners.get(call_id)
        if runner and self._service.find_session(runner.id, key_name):
            return runner
        raise HttpRefused(404, "call_not_found", "There is no such call: it may have ended.")
