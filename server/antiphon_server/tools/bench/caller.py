"""One caller, who says turns of 4 to 12 s in real time, in whichever dialect."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from antiphon_server.client import ClientError

CHUNK_MS = 80
CHUNK_S = CHUNK_MS / 1000
TURN_TIMEOUT_S = 15.0
_TURN_S = (4.0, 12.0)

DialectName = Literal["openai", "vllm"]
RATES_HZ: dict[DialectName, int] = {"openai": 24_000, "vllm": 16_000}


@dataclass(frozen=True, slots=True)
class Workload:
    url: str
    api_key: str | None = field(repr=False)
    speech: bytes = field(repr=False)
    """PCM at the dialect's rate, a whole number of chunks long."""
    seconds: float
    server_vad: bool
    replies: bool
    dialect: DialectName = "openai"
    model: str = ""
    """The name that a server in vLLM's dialect wants to be told."""
    sentences: tuple[bytes, ...] = field(default=(), repr=False)
    """Given these, callers hold conversations with them, and `speech` is not used."""
    ramp_s: float | None = None
    prompt_words: int = 0
    """The length of the instructions that all conversations share."""
    reply_tokens: int = 24

    @property
    def arrivals_s(self) -> float:
        """Callers arrive at random within this time, so that their turns do not end together."""
        default_s = min(10, self.seconds / 3) if self.sentences else min(4, self.seconds / 6)
        return self.ramp_s or default_s

    @property
    def longest_call_s(self) -> float:
        """The longest that a call can last.

        A conversation's last turn may begin as the time runs out.
        """
        sentence_s = max(map(len, self.sentences), default=0) / 2 / RATES_HZ[self.dialect]
        return self.seconds + sentence_s + 3 * TURN_TIMEOUT_S


def chunk_bytes(dialect: DialectName) -> int:
    return 2 * RATES_HZ[dialect] * CHUNK_MS // 1000


@dataclass(slots=True)
class Timings:
    transcript_ms: list[float] = field(default_factory=list)
    first_audio_ms: list[float] = field(default_factory=list)
    send_lag_ms: list[float] = field(default_factory=list)
    """For each turn, how late its last chunk left: the load generator's share of the wait."""
    failure: str | None = None
    refused: bool = False
    reply_ms: list[float] = field(default_factory=list)
    """In a conversation, the length of each reply."""
    stalled_replies: int = 0


class Caller(ABC):
    """One simulated caller, in any dialect.

    Turn lengths, pacing and the clock are here, so that the dialects' figures compare.
    """

    def __init__(self, load: Workload, timings: Timings, rng: random.Random) -> None:
        self._load = load
        self._timings = timings
        self._rng = rng
        self._due_s = time.monotonic()
        """When the latest chunk was due to be sent."""

    async def talk(self, end_s: float) -> None:
        shortest_s = min(_TURN_S[0], self._load.seconds / 2)
        while True:
            await self._say(max(shortest_s, min(end_s - self._due_s, self._rng.uniform(*_TURN_S))))
            await self._finish_turn()
            if end_s - self._due_s < shortest_s:
                break

    async def _say(self, seconds: float) -> None:
        speech, size = self._load.speech, chunk_bytes(self._load.dialect)
        starts = (index * size % len(speech) for index in range(max(1, int(seconds / CHUNK_S))))
        await self._send_speech(speech[start : start + size] for start in starts)

    async def _send_speech(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            await self._send_when_due(chunk)
        self._timings.send_lag_ms.append(max(0, time.monotonic() - self._due_s) * 1000)

    async def _send_when_due(self, chunk: bytes) -> None:
        await self._let_pass(len(chunk) / 2 / RATES_HZ[self._load.dialect])
        await self._append(chunk)

    async def _let_pass(self, seconds: float) -> None:
        self._due_s += seconds
        await asyncio.sleep(self._due_s - time.monotonic())

    @abstractmethod
    async def listen(self) -> None:
        """Read the server's events and time them, until cancelled. Raises `ClientError`."""

    @abstractmethod
    async def _append(self, chunk: bytes) -> None: ...

    @abstractmethod
    async def _finish_turn(self) -> None: ...


def too_slow() -> ClientError:
    return ClientError("timeout", f"A turn had no answer within {TURN_TIMEOUT_S:g} s.")
