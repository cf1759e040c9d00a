"""The life of a worker. It takes no signals: it ends when the front process closes its channel."""

import asyncio
import contextlib
import pickle
import signal
import socket
import sys

import uvicorn
import uvloop

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.borrowed import BorrowedVoxtral
from antiphon_server.hosting.process import freeze_loaded_objects, prepare_process
from antiphon_server.hosting.server import hosted
from antiphon_server.hosting.workers.board import Board
from antiphon_server.hosting.workers.channel import HEARTBEAT_S, Channel, Kind, Message, Setup
from antiphon_server.hosting.workers.handover import adopt
from antiphon_server.hosting.workers.member import MemberService
from antiphon_server.hosting.workers.tunnel import hold


def _build_service(setup: Setup, to_front: Channel) -> MemberService:
    def send_tunnel(holder: int, tunnel: socket.socket) -> bool:
        return to_front.send(Kind.TUNNEL, bytes([holder]), tunnel.fileno())

    config, voxtral = setup.config, None
    if setup.voxtral_fd is not None:
        to_host = socket.socket(fileno=setup.voxtral_fd)
        voxtral = BorrowedVoxtral(config.model, config.max_model_len, to_host)
    board = Board(setup.board_fd, config.workers)
    return MemberService(config, voxtral, setup.index, board, send_tunnel)


async def _work(setup: Setup, to_front: Channel) -> None:
    service = _build_service(setup, to_front)
    tasks: set[asyncio.Task[None]] = set()
    async with hosted(service, None) as server:
        running = asyncio.create_task(_start_and_beat(service, to_front))
        while message := await to_front.receive():
            task = asyncio.create_task(_obey(message, service, server))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        running.cancel()
        await asyncio.wait([running])
    for task in tasks:
        task.cancel()


async def _start_and_beat(service: MemberService, to_front: Channel) -> None:
    try:
        await service.start()
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else repr(error)
        to_front.send(Kind.FAULT, cause[:10_000].encode(errors="replace"))
        return
    freeze_loaded_objects()
    while True:
        service.post()
        to_front.send(Kind.HEARTBEAT)
        await asyncio.sleep(HEARTBEAT_S)


async def _obey(message: Message, service: MemberService, server: uvicorn.Server) -> None:
    # The kernel leaves the socket out for a process that has no room for another file.
    attached = message.attached
    if message.kind is Kind.CALLER:
        if attached:
            await adopt(server, attached, message.payload)
        service.count_closed_socket()
    elif message.kind is Kind.TUNNEL and attached:
        await hold(service, attached)
    elif message.kind is Kind.DRAIN:
        await service.drain()
        _answer(attached, b"")
    elif message.kind is Kind.METRICS:
        _answer(attached, pickle.dumps(list(service.metrics.registry.collect())))


def _answer(asker: socket.socket | None, payload: bytes) -> None:
    if asker:
        with contextlib.closing(Channel(asker)) as channel:
            channel.send(Kind.ANSWER, payload)


def main() -> None:
    # A service manager may signal every process at once, and the front must lead the drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    setup: Setup = pickle.load(sys.stdin.buffer)
    prepare_process(setup.config)
    uvloop.run(_work(setup, Channel(socket.socket(fileno=setup.channel_fd))))


if __name__ == "__main__":
    main()
