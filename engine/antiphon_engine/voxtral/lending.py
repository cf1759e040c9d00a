"""The server's end of a worker's use of the host process. `borrowed.py` is the other."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass

import orjson

from antiphon_engine.contract.errors import BackendError, RecogniserRestarting
from antiphon_engine.voxtral.embedded import EmbeddedVoxtral
from antiphon_engine.voxtral.link import Command, Report, take_commands
from antiphon_engine.voxtral.linked import Send

_READ_BYTES = 1 << 20


@dataclass(slots=True)
class _Stream:
    """A `Reader` that adds to the worker's next report."""

    worker_stream_id: int
    loan: "_Loan"
    send: Send | None = None

    def advance(self, steps: int, text: str) -> None:
        self.loan.news.setdefault("progress", []).append((self.worker_stream_id, steps, text))

    def offer_draft(self, at_samples: int, text: str) -> None:
        self.loan.news.setdefault("drafts", []).append((self.worker_stream_id, at_samples, text))

    def fail(self, error: BackendError) -> None:
        """The report of the fault fails all of the worker's streams."""


class _Loan:
    def __init__(self, voxtral: EmbeddedVoxtral, writer: asyncio.StreamWriter) -> None:
        self.news: Report = {}
        self._voxtral = voxtral
        self._writer = writer
        self._streams: dict[int, tuple[_Stream, asyncio.Task[None]]] = {}

    async def take_commands(self, reader: asyncio.StreamReader, tasks: asyncio.TaskGroup) -> None:
        received = bytearray()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(_READ_BYTES):
                received += data
                for command, stream_id, payload in take_commands(received):
                    if command == Command.OPEN:
                        stream = _Stream(stream_id, self)
                        self._streams[stream_id] = stream, tasks.create_task(self._hold(stream))
                    elif command == Command.CLOSE:
                        self._streams.pop(stream_id)[1].cancel()
                    elif send := self._streams[stream_id][0].send:
                        send(Command(command), bytes(payload))
        for _, holder in self._streams.values():
            holder.cancel()

    def pass_on(self, report: Report) -> None:
        news, self.news = self.news, {}
        if "ready" in report:
            news["ready"] = report["ready"]
        if "fault" in report:
            news["fault"] = report["fault"]
        if "strained" in report:
            news["strained"] = True
        if news:
            self._write(news)

    async def _hold(self, stream: _Stream) -> None:
        """Keep the stream's slot until cancelled."""
        with contextlib.suppress(RecogniserRestarting):
            async with self._voxtral.open_stream(stream) as stream.send:
                self._write({"opened": [stream.worker_stream_id]})
                await asyncio.Future()

    def _write(self, report: Report) -> None:
        # Reports answer audio, so a worker that has stopped is soon sent no more.
        if not self._writer.is_closing():
            self._writer.write(orjson.dumps(report, option=orjson.OPT_APPEND_NEWLINE))


async def lend(voxtral: EmbeddedVoxtral, to_worker: socket.socket) -> None:
    """Serve one worker until its socket closes, and then free its slots."""
    reader, writer = await asyncio.open_unix_connection(sock=to_worker, limit=_READ_BYTES)
    loan = _Loan(voxtral, writer)
    voxtral.watchers.add(loan.pass_on)
    try:
        if voxtral.healthy:
            loan.pass_on({"ready": voxtral.capacity})
        async with asyncio.TaskGroup() as tasks:
            await loan.take_commands(reader, tasks)
    finally:
        voxtral.watchers.discard(loan.pass_on)
        writer.transport.abort()
