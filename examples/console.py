"""What the Python examples share: raw 24 kHz PCM on stdin and stdout, and a log on stderr.

    arecord -qt raw -f S16_LE -r 24000 | python openai_sdk.py | aplay -qt raw -f S16_LE -r 24000

Wear headphones, or the agent may hear itself. The one argument is the server's address.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator

ADDRESS = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000"
KEY = os.environ.get("ANTIPHON_API_KEY", "unused")
LIVE = os.environ.get("LIVE") == "1"
RATE_HZ = 24_000
_CHUNK_MS = 40
_BYTES_PER_MS = 2 * RATE_HZ // 1000


def log(who: str, text: object = "") -> None:
    print(f"{who}: {text}", file=sys.stderr, flush=True)


def weather_in(city: str) -> str:
    log("tool", city)
    return f"It is 21 degrees in {city}."


async def microphone() -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(sys.stdin.buffer.read, _CHUNK_MS * _BYTES_PER_MS):
        yield chunk


class Speaker:
    """Writes audio no faster than it is played, so that an interruption can stop it."""

    def __init__(self) -> None:
        self.played_ms = 0
        self._waiting = bytearray()
        self._playing: asyncio.Task[None] | None = None

    def play(self, pcm: bytes) -> None:
        self._waiting += pcm
        if self._playing is None or self._playing.done():
            self._playing = asyncio.create_task(self._write())

    def stop(self) -> bool:
        """Drop what has not been played, and say whether there was any."""
        was_playing = bool(self._waiting)
        self._waiting.clear()
        return was_playing

    async def finish(self) -> None:
        if self._playing:
            await asyncio.shield(self._playing)

    async def _write(self) -> None:
        due_s = time.monotonic()
        while chunk := self._waiting[: _CHUNK_MS * _BYTES_PER_MS]:
            del self._waiting[: len(chunk)]
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            self.played_ms += len(chunk) // _BYTES_PER_MS
            due_s += len(chunk) / _BYTES_PER_MS / 1000
            await asyncio.sleep(due_s - time.monotonic())
