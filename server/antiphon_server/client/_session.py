"""A session as its user sees it: audio and events in, events out."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pybase64

from antiphon_engine.audio import pcm as codec
from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_server.client_socket.endpoint import Endpoint, Event
from antiphon_server.client_socket.errors import ClientError
from antiphon_server.client_socket.resuming import ResumingSocket, apply_settings, open_socket

_Audio: TypeAlias = str | os.PathLike[str] | bytes | Iterable[bytes] | AsyncIterable[bytes]

CHUNK_MS = 80


class Session:
    """An open session, made by `connect`. Iterate over it for the server's events."""

    def __init__(self, socket: ResumingSocket, settings: Event) -> None:
        self.id: str = settings["id"]
        self._socket = socket
        audio_format = settings["audio"]["input"]["format"]
        self._encoding: codec.Encoding = audio_format["type"]
        self._rate_hz: int = audio_format.get("rate", codec.G711_RATE_HZ)
        self._bytes_per_s = self._rate_hz * codec.bytes_per_sample(self._encoding)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """The next event. Cancelling the wait loses none."""
        try:
            return await self._socket.receive()
        except ClientError as error:
            if error.code == "client_closed":
                raise StopAsyncIteration from None
            raise

    async def send(self, event: Mapping[str, Any]) -> None:
        """Send any client event. Waits while the server is behind."""
        await self._socket.send(event)

    async def stream(self, audio: _Audio, *, realtime: bool = False) -> None:
        """Append an audio file, or raw audio in the input format that the session opened with.

        With `realtime`, each piece goes when a microphone would have finished recording it.
        """
        if isinstance(audio, str | os.PathLike):
            audio = await asyncio.to_thread(self._decode, Path(audio))
        size = self._bytes_per_s * CHUNK_MS // 1000
        due_s = time.monotonic()
        async for chunk in _chunks(audio):
            # A slice of an array of samples would count samples, not bytes.
            data = chunk if isinstance(chunk, bytes) else memoryview(chunk).tobytes()
            for start in range(0, len(data), size):
                piece = data[start : start + size]
                due_s += len(piece) / self._bytes_per_s
                if realtime:
                    await asyncio.sleep(due_s - time.monotonic())
                encoded = pybase64.b64encode_as_string(piece)
                await self.send({"type": "input_audio_buffer.append", "audio": encoded})

    async def commit(self) -> None:
        """End the turn here, without waiting for turn detection."""
        await self.send({"type": "input_audio_buffer.commit"})

    async def acknowledge(self, response_id: str, played_ms: int) -> None:
        """Report how much of a reply has been played. The model remembers only that much."""
        await self.send(
            {"type": "playback.ack", "response_id": response_id, "played_ms": played_ms}
        )

    def _decode(self, path: Path) -> bytes:
        try:
            return codec.encode(read_audio(path, rate_hz=self._rate_hz), self._encoding)
        except AudioFileError as error:
            raise ClientError("invalid_audio_file", f"{path}: {error}") from error


async def _chunks(audio: bytes | Iterable[bytes] | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(audio, bytes | bytearray | memoryview | np.ndarray):
        yield bytes(audio)
    elif isinstance(audio, AsyncIterable):
        async for chunk in audio:
            yield chunk
    else:
        # In a thread, because an iterator over a microphone or a pipe blocks.
        chunks = iter(audio)
        while (following := await asyncio.to_thread(lambda: next(chunks, None))) is not None:
            yield following


@contextlib.asynccontextmanager
async def connect(
    url: str = "http://127.0.0.1:8000",
    *,
    api_key: str | None = None,
    settings: Mapping[str, Any] | None = None,
    resume_timeout_s: float = 30,
) -> AsyncIterator[Session]:
    """Open a session, with `settings` as its first `session.update`. Raises `ClientError`.

    After a dropped connection the session resumes by itself, trying for `resume_timeout_s`.
    """
    transcription = bool(settings and settings.get("type") == "transcription")
    async with open_socket(
        Endpoint(url, api_key), transcription=transcription, resume_timeout_s=resume_timeout_s
    ) as socket:
        yield Session(socket, await apply_settings(socket, settings))
