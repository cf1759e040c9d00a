"""How much of the voice each key's speech requests may have, so that live calls come first."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterator

from antiphon_engine.contract.priority import BACKGROUND
from antiphon_server.runtime.admission.admission import Admission
from antiphon_server.runtime.admission.errors import KeyFull, Unavailable

MAX_REQUESTS_PER_KEY = 32
# A key's requests then cost the voice what two callers would, if spoken to without a pause.
_AUDIO_S_PER_S_BESIDE_CALLS = 2
_BURST_S = 5


class SpeechAllowance:
    """Limits the speech requests of each key.

    Every count here is a key's own, so no key can use up another's.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._requests: Counter[str] = Counter()
        self._paid_until_s: dict[str, float] = {}

    @contextlib.contextmanager
    def slot(self, key_name: str) -> Iterator[None]:
        """Reserve a slot for a request. It does not count against live calls. Raises `Refused`."""
        admission, requests = self._admission, self._requests[key_name]
        admission.check(key_name, BACKGROUND)
        if requests >= min(MAX_REQUESTS_PER_KEY, admission.free_places()):
            message = "The server has no room for more speech with this key now."
            raise admission.counted(Unavailable("server_full", message))
        if requests >= admission.free_places(key_name):
            message = f"The key '{key_name}' has no session free."
            raise admission.counted(KeyFull("key_limit_reached", message), key_name)
        self._requests[key_name] += 1
        try:
            yield
        finally:
            self._requests[key_name] -= 1

    async def spend(self, key_name: str, audio_s: float) -> None:
        """Wait until the key may have that much more audio. With no call on, that is at once."""
        if not self._admission.callers:
            return
        now_s, cost_s = asyncio.get_running_loop().time(), audio_s / _AUDIO_S_PER_S_BESIDE_CALLS
        paid_until_s = max(self._paid_until_s.get(key_name, -math.inf), now_s - _BURST_S) + cost_s
        self._paid_until_s[key_name] = paid_until_s
        try:
            await asyncio.sleep(paid_until_s - now_s)
        except asyncio.CancelledError:
            # A request that is abandoned while it waits leaves no debt to the key's next one.
            self._paid_until_s[key_name] -= cost_s
            raise
