"""A caller in the dialect of `vllm serve`: a commit opens a turn, and a final one ends it."""

import asyncio
import contextlib
import random
import time

import orjson
import pybase64
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from antiphon_server.client import ClientError, Event
from antiphon_server.client_socket.endpoint import close_error, parse_event
from antiphon_server.client_socket.errors import error_in
from antiphon_server.tools.bench.caller import TURN_TIMEOUT_S, Caller, Timings, Workload, too_slow


class VllmCaller(Caller):
    def __init__(
        self, socket: ClientConnection, load: Workload, timings: Timings, rng: random.Random
    ) -> None:
        super().__init__(load, timings, rng)
        self._socket = socket
        self._answered = asyncio.Event()
        self._answered.set()

    async def send(self, event: Event) -> None:
        # Reading finds the closed socket too, after any error that says why.
        with contextlib.suppress(ConnectionClosed):
            await self._socket.send(orjson.dumps(event), text=True)

    async def listen(self) -> None:
        while True:
            try:
                event = parse_event(await self._socket.recv(decode=False))
            except ConnectionClosed as closed:
                raise close_error(closed) from None
            if event["type"] == "error":
                raise error_in(event)
            if event["type"] == "transcription.done":
                if self._answered.is_set():
                    raise ClientError("early_end", "The server ended a turn before its commit.")
                self._timings.transcript_ms.append((time.monotonic() - self._due_s) * 1000)
                self._answered.set()

    async def _say(self, seconds: float) -> None:
        await self.send({"type": "input_audio_buffer.commit"})
        await super()._say(seconds)

    async def _append(self, chunk: bytes) -> None:
        audio = pybase64.b64encode_as_string(chunk)
        await self.send({"type": "input_audio_buffer.append", "audio": audio})

    async def _finish_turn(self) -> None:
        self._answered.clear()
        await self.send({"type": "input_audio_buffer.commit", "final": True})
        try:
            async with asyncio.timeout(TURN_TIMEOUT_S):
                await self._answered.wait()
        except TimeoutError:
            raise too_slow() from None
        self._due_s = time.monotonic()
