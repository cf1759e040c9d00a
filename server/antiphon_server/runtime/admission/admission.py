"""The limits on callers: the server's, each key's, and those of the CPU and the models."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_server.runtime.admission.errors import KeyFull, Unavailable
from antiphon_server.runtime.admission.load_board import LoadBoard
from antiphon_server.runtime.admission.loop_lag import LoopLag
from antiphon_server.runtime.observers.metrics import Metrics
from antiphon_server.session.errors import Refused
from antiphon_server.setup.keys import ApiKey, Keys

KEY_REVOKED = "The API key has been revoked."
# With fewer sessions, a late loop has some cause other than their number.
_CROWD_SESSIONS = 64
# The board's counters: all callers, those who are streams, and then each key's callers in the
# order of the keys' numbers.
_CALLERS, _STREAMS, _CALLERS_OF_KEY = range(3)


@dataclass(slots=True)
class Place:
    """What a session is given when it is admitted."""

    key: ApiKey
    priority: Priority
    is_stream: bool = False
    """It only transcribes, so its caller need never pause, and may take more memory."""
    is_held: bool = True


class Admission:
    """Decides whether there is room.

    Only live sessions count against the limits. Background work takes no caller's place: it runs
    in the `free_places` that callers leave.
    """

    def __init__(
        self,
        engine: Engine,
        board: LoadBoard,
        metrics: Metrics,
        keys: Keys,
        given_limit: int | None,
        unhealthy: Callable[[], Unavailable | None],
    ) -> None:
        """`given_limit` is --max-sessions. `unhealthy` says why nobody at all can be served."""
        self.keys = keys
        self.loop_lag = LoopLag()
        self.call_weight = 0
        """How many sessions would take the CPU that this process's calls do."""
        self._engine = engine
        self._board = board
        self._metrics = metrics
        self._given_limit = given_limit
        self._unhealthy = unhealthy

    @property
    def max_sessions(self) -> int:
        return self._given_limit or self._engine.info.max_sessions

    @property
    def max_streams(self) -> int:
        return self._given_limit or self._engine.info.max_streams or self.max_sessions

    @property
    def callers(self) -> int:
        """The live sessions of all the server's processes."""
        return self._board.count(_CALLERS)

    def free_places(self, key_name: str = "") -> int:
        """What live callers leave of the server's places, and of a key's if one is named."""
        free = 0 if self._strained_part(self.callers) else self.max_sessions - self._taken_places()
        if (key := self.keys.get(key_name)) and key.max_sessions is not None:
            free = min(free, key.max_sessions - self._callers_of(key))
        return max(free, 0)

    def has_room(self) -> bool:
        """Whether a new caller would be admitted, if its key had room."""
        return not self._unhealthy() and self.free_places() > 0

    def check(self, key_name: str, priority: Priority = LIVE) -> None:
        """Raise the `Refused` that `admit` would, and take no place."""
        self.release(self.admit(key_name, priority))

    def check_cpu_for_call(self) -> None:
        """Raises `Refused`. Calls fill a process long before they are as many as a crowd."""
        if not self._given_limit and self.call_weight >= _CROWD_SESSIONS and self.loop_lag.is_high:
            message = "The server is full: its CPU can serve no more calls."
            raise self.counted(Unavailable("server_full", message))

    @contextlib.contextmanager
    def carrying_call(self, weight: int) -> Iterator[None]:
        self.call_weight += weight
        try:
            yield
        finally:
            self.call_weight -= weight

    def admit(self, key_name: str, priority: Priority = LIVE, *, is_stream: bool = False) -> Place:
        """Take a place, which must be given to `release`. Raises `Refused`."""
        # A key can go between a caller's handshake and its session.
        if (key := self.keys.get(key_name)) is None:
            raise self.counted(Refused("key_revoked", KEY_REVOKED))
        place = Place(key, priority._replace(key_number=key.number), is_stream)
        # Claim, then count. Two processes may both lose the last place, but never both win it.
        self._add(place, 1)
        if refusal := self._unhealthy() or self._over_limit(place):
            self.release(place)
            raise self.counted(refusal, key_name)
        return place

    def recount(self, place: Place, *, is_stream: bool) -> None:
        """Follow a session that has changed its type. It keeps its place, even past the limit."""
        if place.is_held and not place.priority.is_background:
            self._board.add(_STREAMS, is_stream - place.is_stream)
            place.is_stream = is_stream

    def release(self, place: Place) -> None:
        place.is_held = False
        self._add(place, -1)

    def counted(self, refusal: Refused, key_name: str = "") -> Refused:
        """Add a refusal to the metrics, and return it."""
        self._metrics.refusals.labels(refusal.code).inc()
        if isinstance(refusal, KeyFull):
            self._metrics.key_refusals.labels(key_name).inc()
        return refusal

    def _over_limit(self, claimed: Place) -> Unavailable | None:
        key, limit = claimed.key, claimed.key.max_sessions
        is_live = not claimed.priority.is_background
        if limit == 0 or (is_live and limit is not None and self._callers_of(key) > limit):
            message = f"The key '{key.name}' may hold at most {limit} sessions at once."
            return KeyFull("key_limit_reached", message)
        if not is_live:
            return None
        others = self.callers - 1
        if self._taken_places() > self.max_sessions:
            message = f"The server is full: it holds at most {self.max_sessions} sessions"
            if self.max_streams < self.max_sessions:
                message += f", or {self.max_streams} that only transcribe"
            return Unavailable("server_full", f"{message}.")
        if part := self._strained_part(others):
            message = f"The server is full: its {part} can serve no more than {others} sessions."
            return Unavailable("server_full", message)
        return None

    def _taken_places(self) -> int:
        """How many of the server's places are in use.

        One for each conversation. `max_streams` streams would take them all.
        """
        streams = self._board.count(_STREAMS)
        of_streams = streams and math.ceil(streams * self.max_sessions / self.max_streams)
        return self.callers - streams + of_streams

    def _strained_part(self, callers: int) -> str | None:
        # The default limit knows the engine's memory, and not how fast this machine is.
        if self._given_limit or callers < _CROWD_SESSIONS:
            return None
        if self.loop_lag.is_high:
            return "CPU"
        return "model" if self._engine.stats().strained else None

    def _callers_of(self, key: ApiKey) -> int:
        return self._board.count(_CALLERS_OF_KEY + key.number)

    def _add(self, place: Place, change: int) -> None:
        if not place.priority.is_background:
            self._board.add(_CALLERS, change)
            self._board.add(_STREAMS, change * place.is_stream)
            self._board.add(_CALLERS_OF_KEY + place.key.number, change)
