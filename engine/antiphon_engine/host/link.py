"""A process's connection to a model that runs in another."""

import asyncio
import contextlib
import itertools
import socket
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

import orjson

from antiphon_engine.contract.delays import STRAIN_MEMORY_S
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind, Status, encode, take_messages

Send: TypeAlias = Callable[[int, bytes], None]
"""Takes a kind and a payload. It never waits, so the sender bounds what a stream sends."""

_READ_BYTES = 1 << 18


class StreamReceiver(Protocol):
    def take(self, kind: int, payload: bytes) -> None: ...

    def lose(self) -> None:
        """The model's process has gone, and the stream with it."""


class ModelLink(ABC):
    def __init__(self) -> None:
        self.description: dict[str, Any] = {}
        """What the model said of itself when it was last ready."""
        self.counts: Counter[str] = Counter()
        self.restarts = 0
        self.ready = asyncio.Event()
        self._receivers: dict[int, StreamReceiver] = {}
        self._stream_ids = itertools.count()
        self._strained_until_s = 0.0
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._keeper: asyncio.Task[None] | None = None

    @abstractmethod
    async def _keep_connected(self) -> None:
        """Connect to the model's process, and again after each restart.

        Runs until cancelled. Raises `StartupError` if the model never becomes ready.
        """

    async def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep_connected())
        readiness = asyncio.create_task(self.ready.wait())
        try:
            await asyncio.wait([self._keeper, readiness], return_when=asyncio.FIRST_COMPLETED)
        finally:
            readiness.cancel()
        if self._keeper.done():
            self._keeper.result()

    async def aclose(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.gather(self._keeper, return_exceptions=True)

    @property
    def strained(self) -> bool:
        return time.monotonic() < self._strained_until_s

    @contextlib.contextmanager
    def open_stream(self, receiver: StreamReceiver) -> Iterator[Send]:
        """Begin a stream of messages with the model.

        With no slot free, the model keeps the stream's messages until there is one.
        """
        stream_id = next(self._stream_ids) % (1 << 32)

        def send(kind: int, payload: bytes) -> None:
            if stream_id in self._receivers:
                self._send(kind, stream_id, payload)

        if self.ready.is_set():
            self._receivers[stream_id] = receiver
        else:
            receiver.lose()
        try:
            yield send
        finally:
            send(HostKind.CLOSE, b"")
            self._receivers.pop(stream_id, None)

    def _send(self, kind: int, stream_id: int, payload: bytes) -> None:
        """Queue a message for the model.

        Messages from one pass of the event loop leave in one write.
        """
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(encode(kind, stream_id, payload))

    def _flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        return await reader.read(_READ_BYTES)

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Take one life of the process, until its socket closes."""
        self._writer, received = writer, bytearray()
        try:
            with contextlib.suppress(ConnectionError):
                while data := await self._read(reader):
                    received += data
                    for message in take_messages(received):
                        self._take(*message)
        finally:
            writer.transport.abort()
            self.ready.clear()
            while self._receivers:
                self._receivers.popitem()[1].lose()

    def _take(self, kind: int, stream_id: int, payload: bytes) -> None:
        if kind >= HostKind.FIRST_OF_MODEL:
            if receiver := self._receivers.get(stream_id):
                receiver.take(kind, payload)
        elif kind == HostKind.STATUS:
            status: Status = orjson.loads(payload)
            self.counts.update(status["counts"])
            if status["strained"]:
                self._strained_until_s = time.monotonic() + STRAIN_MEMORY_S
        elif kind == HostKind.READY:
            self.description = orjson.loads(payload)
            self.ready.set()
        else:
            raise StartupError(payload.decode())


class WorkerLink(ModelLink):
    """A worker's link to a model process that the server supervises.

    The server keeps the address open during a restart, so a connection waits for its end.
    """

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address

    async def _keep_connected(self) -> None:
        while True:
            # By hand, because uvloop cannot connect to an abstract address.
            with socket.socket(socket.AF_UNIX) as end:
                end.setblocking(False)
                if end.connect_ex(self._address):
                    raise StartupError("The server that started this worker has gone.")
                streams = await asyncio.open_unix_connection(sock=end.dup())
            await self._follow(*streams)
