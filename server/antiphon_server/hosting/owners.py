"""Which process holds a session or a call. Its id says so, and so no table is needed anywhere."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.types import Scope

# sess_[REPLICA_][wWORKER_]RANDOM. A call's id begins with rtc_ instead.
_ID = re.compile(
    r"(?:sess|rtc)_(?:(?P<replica>[a-z0-9]{4,32})_)?(?:w(?P<worker>[0-9]{1,2})_)?[a-z0-9]+"
)
_RELAYED_TO_WORKER = re.compile(rb".*&resume=1&worker=(?P<worker>[0-9]{1,2})")
_REQUEST_LINE = re.compile(rb"GET (?P<path>[^\r?]*)\??(?P<query>[^\r]*) HTTP/1\.1\r\n")
_ROUTE = re.compile(
    r"/live/sessions$"
    r"|/(?P<kind>realtime|phone/[a-z]+)(?P<calls>/calls(?:/(?P<id>[a-z0-9_]+)(?:/[a-z]+)?)?)?$"
)

LINE_FOLLOWS_S = 2.0
"""A telephone call asks for its id and then opens its socket. It is counted for so long between."""


class SessionOwner(NamedTuple):
    replica: str | None
    worker: int | None

    @property
    def query(self) -> bytes:
        """Ends a relayed handshake's query, so that no new session is opened for it."""
        return b"&resume=1" if self.worker is None else b"&resume=1&worker=%d" % self.worker


class CallRequest(NamedTuple):
    """An HTTP request that begins a call, or is about one."""

    owner: SessionOwner | None
    """None for a call that has yet to be placed."""
    is_webrtc_offer: bool


def session_id_prefix(owner: SessionOwner) -> str:
    worker = None if owner.worker is None else f"w{owner.worker}"
    return "_".join(filter(None, ("sess", owner.replica, worker)))


def owner_to_resume(event: dict[str, Any]) -> SessionOwner | None:
    """The owner of the session that the event asks for, if it is a `session.resume`."""
    is_resume = event.get("type") == "session.resume"
    return _owner_of(str(event.get("session_id"))) if is_resume else None


def route_of(path: str) -> str:
    """The route of a session or a call, whatever prefix it came by. Empty for any other."""
    return f"/v1{route[0]}" if (route := _ROUTE.search(path)) else ""


def owner_of_call(path: str, query: bytes) -> SessionOwner | None:
    """The owner of the call that a socket joins, as a sideband or as its telephone line."""
    in_path = route["id"] if (route := _ROUTE.search(path)) else None
    return _owner_of(in_path or dict(parse_qsl(query.decode("latin-1"))).get("call_id", ""))


def call_request(scope: Scope) -> CallRequest | None:
    route = _ROUTE.search(scope["path"]) if scope.get("method") == "POST" else None
    if not route or not route["calls"]:
        return None
    if route["id"]:
        owner = _owner_of(route["id"])
        return CallRequest(owner, is_webrtc_offer=False) if owner else None
    return CallRequest(None, is_webrtc_offer=route["kind"] == "realtime")


def worker_named_in(handshake: bytes) -> int | None:
    """The only worker that can serve a socket: that of its call, or of the session it resumes."""
    if not (line := _REQUEST_LINE.match(handshake)):
        return None
    if owner := owner_of_call(line["path"].decode("latin-1"), line["query"]):
        return owner.worker
    named = _RELAYED_TO_WORKER.fullmatch(line["query"])
    return int(named["worker"]) if named else None


def _owner_of(session_or_call_id: str) -> SessionOwner | None:
    if named := _ID.fullmatch(session_or_call_id):
        return SessionOwner(named["replica"], int(named["worker"]) if named["worker"] else None)
    return None
