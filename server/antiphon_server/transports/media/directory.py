"""The calls that this process carries, by id, for the routes that hang one up or join it."""

import re
from weakref import WeakValueDictionary

from antiphon_engine.contract.ids import new_id
from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.transports.common.errors import HttpRefused


class NoSuchCall(HttpRefused):
    def __init__(self) -> None:
        super().__init__(404, "call_not_found", "There is no such call: it may have ended.")


class CallDirectory:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()
        self._prefix = _as_call(service.session_id_prefix)

    def new_id(self) -> str:
        """For a call that has no session yet. Like a session's id, it names this process."""
        return new_id(self._prefix)

    def could_issue(self, call_id: str) -> bool:
        return bool(re.fullmatch(f"{self._prefix}_[0-9a-f]{{20}}", call_id))

    def add(self, runner: Runner, call_id: str | None = None) -> str:
        """List a session as a call for as long as it lasts, and return the call's id."""
        call_id = call_id or _as_call(runner.id)
        self._runners[call_id] = runner
        return call_id

    def find(self, call_id: str, key_name: str) -> Runner:
        """A call, by its id.

        Raises `NoSuchCall`. To any key but the one that made it, a call does not exist.
        """
        runner = self._runners.get(call_id)
        if runner and self._service.find_session(runner.id, key_name):
            return runner
        raise NoSuchCall


def _as_call(session_id: str) -> str:
    return f"rtc{session_id.removeprefix('sess')}"
