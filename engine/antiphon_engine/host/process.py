"""The inside of a model's process: `python -m MODULE SERVER_FD LISTENER_FD`."""

import gc
import itertools
import math
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Protocol

import orjson

from antiphon_engine.contract.delays import SmoothedDelay
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import (
    HEARTBEAT_S,
    HostKind,
    HostMessage,
    Status,
    encode,
    take_messages,
)

# How often a model looks for the result of work that it has given to the GPU.
GPU_POLL_S = 0.0001
LATENESS_SMOOTHING = 0.05

_READ_BYTES = 1 << 18
# A worker that is this far behind has frozen.
_MAX_UNSENT_BYTES = 64 << 20
_STRAIN_NOTICE_S = 0.1
_RETRY_S = 0.002
_SHORTEST_POLL_S = 0.001
# A stream's id here is its peer's number, above the id that the peer gave it.
_PEER_SHIFT = 32
_CREDENTIALS = struct.Struct("iII")


class HostedModel(Protocol):
    description: Mapping[str, Any]
    slots: int
    """How many streams it can have open."""
    strained_late_s: float
    """Work that keeps finishing later than this leaves no room for another stream."""
    counts: Counter[str]
    """Events for the server's metrics. The host empties it."""

    def wait_s(self, now_s: float) -> float:
        """How long `step` and `report` will have nothing to do without input. Idle is infinite."""

    def apply(self, kind: int, stream_id: int, payload: bytes) -> None:
        """Take a message of the model's own kinds, or a `CLOSE`."""

    def step(self, now_s: float) -> float | None:
        """Start or finish a little work, without waiting for a GPU. If any finished, how late."""

    def report(self, now_s: float) -> Iterable[HostMessage]: ...


class _Peer:
    """The server or a worker. Nothing waits on it, so a frozen one holds up no other."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.received = bytearray()
        self.unsent = bytearray()

    def read(self) -> bool:
        """Take what the peer has sent. False once it has gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionError:
            return False
        self.received += data
        return bool(data)

    def flush(self) -> bool:
        try:
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            return len(self.unsent) < _MAX_UNSENT_BYTES
        except ConnectionError:
            return False
        return True


class _Slots:
    """Passes messages to the model. Those of a stream that has no slot yet are kept in order."""

    def __init__(self, model: HostedModel) -> None:
        self._model = model
        self._open: set[int] = set()
        self._waiting: dict[int, list[HostMessage]] = {}

    def pass_on(self, kind: int, stream_id: int, payload: bytes) -> None:
        if kind == HostKind.CLOSE:
            self._close(stream_id)
        elif stream_id in self._open or len(self._open) < self._model.slots:
            self._open.add(stream_id)
            self._model.apply(kind, stream_id, payload)
        else:
            self._waiting.setdefault(stream_id, []).append((kind, stream_id, payload))

    def close_all_of(self, peer_number: int) -> None:
        for stream_id in [*self._waiting, *self._open]:
            if stream_id >> _PEER_SHIFT == peer_number:
                self._close(stream_id)

    def _close(self, stream_id: int) -> None:
        self._waiting.pop(stream_id, None)
        if stream_id in self._open:
            self._open.remove(stream_id)
            self._model.apply(HostKind.CLOSE, stream_id, b"")
            if self._waiting:
                for message in self._waiting.pop(next(iter(self._waiting))):
                    self.pass_on(*message)


class _Host:
    def __init__(self, model: HostedModel, server: _Peer, listener: socket.socket) -> None:
        self._model = model
        self._slots = _Slots(model)
        self._server = server
        self._listener = listener
        self._peers: dict[int, _Peer] = {}
        self._numbers_by_fd: dict[int, int] = {}
        self._peer_numbers = itertools.count()
        self._readable = select.poll()
        self._readable.register(listener, select.POLLIN)
        self._admit(server)

    def run(self) -> NoReturn:
        model = self._model
        lateness = SmoothedDelay(model.strained_late_s, LATENESS_SMOOTHING)
        strained, status_at_s = False, 0.0
        while True:
            longest_s = _RETRY_S if self._flush() else HEARTBEAT_S
            wait_s = model.wait_s(time.monotonic())
            if wait_s == math.inf:
                strained = lateness.is_over_limit_after(0)
            self._receive(min(wait_s, longest_s))
            if (late_s := model.step(time.monotonic())) is not None:
                strained = lateness.is_over_limit_after(late_s)
            now_s = time.monotonic()
            messages = model.report(now_s)
            if model.counts or now_s - status_at_s >= (
                _STRAIN_NOTICE_S if strained else HEARTBEAT_S
            ):
                self._queue_status(strained)
                status_at_s = now_s
            for kind, stream_id, payload in messages:
                number, own_id = divmod(stream_id, 1 << _PEER_SHIFT)
                self._peers[number].unsent += encode(kind, own_id, payload)

    def _receive(self, wait_s: float) -> None:
        if 0 < wait_s < _SHORTEST_POLL_S:
            time.sleep(wait_s)
        for fd, _ in self._readable.poll(int(max(0, wait_s) / _SHORTEST_POLL_S)):
            if fd == self._listener.fileno():
                self._accept()
            elif (peer := self._peers[number := self._numbers_by_fd[fd]]).read():
                for kind, stream_id, payload in take_messages(peer.received):
                    self._slots.pass_on(kind, number << _PEER_SHIFT | stream_id, payload)
            else:
                self._drop(number)

    def _flush(self) -> bool:
        """Write what waits to be sent, and say whether any is left."""
        for number in [n for n, peer in self._peers.items() if peer.unsent and not peer.flush()]:
            self._drop(number)
        return any(peer.unsent for peer in self._peers.values())

    def _queue_status(self, strained: bool) -> None:
        for peer in self._peers.values():
            counts = dict(self._model.counts) if peer is self._server else {}
            status = Status(strained=strained, counts=counts)
            peer.unsent += encode(HostKind.STATUS, 0, orjson.dumps(status))
        self._model.counts.clear()

    def _accept(self) -> None:
        end, _ = self._listener.accept()
        # An abstract socket has no permissions, so other users are kept out here.
        credentials = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            self._admit(_Peer(end))
        else:
            end.close()

    def _admit(self, peer: _Peer) -> None:
        number = self._numbers_by_fd[peer.socket.fileno()] = next(self._peer_numbers)
        self._peers[number] = peer
        self._readable.register(peer.socket, select.POLLIN)
        peer.unsent += encode(HostKind.READY, 0, orjson.dumps(self._model.description))

    def _drop(self, number: int) -> None:
        peer = self._peers.pop(number)
        if peer is self._server:
            _end_process_group()
        self._readable.unregister(peer.socket)
        del self._numbers_by_fd[peer.socket.fileno()]
        peer.socket.close()
        self._slots.close_all_of(number)


def capture_stderr() -> None:
    """Send it to the server's log from here on. Until now it was the terminal, for downloads."""
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())


def serve(load: Callable[[Any], HostedModel], explain: Callable[[Exception], str]) -> NoReturn:
    """Run a model until the server's socket closes.

    `load` takes the program's options. `explain` gives one line on what it has raised.
    """
    to_server, listener = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    for end in (to_server, listener):
        end.set_inheritable(False)
    # A service manager signals every process at once, and the server still has turns to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_with_server, args=(to_server,), daemon=True).start()
    server, model = _Peer(to_server), None
    try:
        while not (options := next(take_messages(server.received), None)):
            server.read()
        model = load(orjson.loads(options[2]))
        gc.collect()
        gc.freeze()
        _Host(model, server, listener).run()
    except Exception as error:
        print(traceback.format_exc(), flush=True)
        if model is None:
            cause = str(error) if isinstance(error, StartupError) else explain(error)
            to_server.sendall(encode(HostKind.FAULT, 0, cause.encode(errors="replace")))
    # An orderly exit can hang on a broken GPU, and the server waits for this one to restart.
    os._exit(1)


def _end_with_server(to_server: socket.socket) -> None:
    """End this process when the server does.

    In a thread, so that not even a server killed during a download leaves anything behind.
    """
    hang_up = select.poll()
    hang_up.register(to_server, select.POLLHUP)
    hang_up.poll()
    _end_process_group()


def _end_process_group() -> None:
    """Kill this process, and any compilers that it has started."""
    os.killpg(os.getpid(), signal.SIGKILL)
