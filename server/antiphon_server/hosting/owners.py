"""Which process holds a session. Its id says so, and so no table of sessions is needed anywhere."""

import re
from typing import Any, NamedTuple

# sess_[REPLICA_][wWORKER_]RANDOM
_SESSION_ID = re.compile(
    r"sess_(?:(?P<replica>[a-z0-9]{4,32})_)?(?:w(?P<worker>[0-9]{1,2})_)?[a-z0-9]+"
)
_RELAYED_TO_WORKER = re.compile(rb"[^\r]*&resume=1&worker=(?P<worker>[0-9]{1,2}) HTTP/1\.1\r\n")


class SessionOwner(NamedTuple):
    replica: str | None
    worker: int | None

    @property
    def query(self) -> bytes:
        """Ends a relayed handshake's query, so that no new session is opened for it."""
        return b"&resume=1" if self.worker is None else b"&resume=1&worker=%d" % self.worker


def session_id_prefix(owner: SessionOwner) -> str:
    worker = None if owner.worker is None else f"w{owner.worker}"
    return "_".join(filter(None, ("sess", owner.replica, worker)))


def owner_to_resume(event: dict[str, Any]) -> SessionOwner | None:
    """The owner of the session that the event asks for, if it is a `session.resume`."""
    if event.get("type") != "session.resume":
        return None
    if named := _SESSION_ID.fullmatch(str(event.get("session_id"))):
        return SessionOwner(named["replica"], int(named["worker"]) if named["worker"] else None)
    return None


def worker_named_in(handshake: bytes) -> int | None:
    named = _RELAYED_TO_WORKER.match(handshake)
    return int(named["worker"]) if named else None
