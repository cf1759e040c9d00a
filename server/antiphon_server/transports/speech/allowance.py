"""How much of the voice speech requests may have, so that live calls come first."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from antiphon_server.runtime.service import KeyFull, Service, Unavailable

MAX_REQUESTS = 32
# Together they then cost the voice what two callers would, if each were spoken to without a pause.
_AUDIO_S_PER_S_BESIDE_CALLS = 2
_BURST_S = 5


class Allowance:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._requests_by_key: Counter[str] = Counter()
        self._paid_until_s = float("-inf")

    @contextlib.contextmanager
    def place(self, key_name: str) -> Iterator[None]:
        """One of those that callers leave free, which a caller can still take. Raises `Refused`."""
        service, requests = self._service, self._requests_by_key
        service.admit(key_name, upload=True)
        if requests.total() >= min(MAX_REQUESTS, service.free_places()):
            message = "The server has no room for more speech now."
            raise service.counted(Unavailable("server_full", message))
        if requests[key_name] >= service.free_places(key_name):
            message = f"The key '{key_name}' has no session free."
            raise service.counted(KeyFull("key_limit_reached", message), key_name)
        requests[key_name] += 1
        try:
            yield
        finally:
            requests[key_name] -= 1

    async def spend(self, audio_s: float) -> None:
        """Waits only while someone is on a call."""
        if self._service.free_places() < self._service.max_sessions:
            now_s = asyncio.get_running_loop().time()
            self._paid_until_s = max(self._paid_until_s, now_s - _BURST_S)
            self._paid_until_s += audio_s / _AUDIO_S_PER_S_BESIDE_CALLS
            await asyncio.sleep(self._paid_until_s - now_s)
