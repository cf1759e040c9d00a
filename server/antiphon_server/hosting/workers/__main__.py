"""The life of a worker. It takes no signals: it ends when the front process hangs up."""

import asyncio
import contextlib
import pickle
import signal
import socket
import sys
import zlib

import uvicorn
import uvloop

from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.process import prepare_process, start_server
from antiphon_server.hosting.server import hosted
from antiphon_server.hosting.workers.control import (
    HEARTBEAT_S,
    ControlSocket,
    Packet,
    PacketKind,
    WorkerSetup,
)
from antiphon_server.hosting.workers.handover import adopt
from antiphon_server.hosting.workers.load_table import LoadTable
from antiphon_server.hosting.workers.member import PoolMember


async def _work(setup: WorkerSetup, control_fd: int, callers_fd: int, loads_fd: int) -> None:
    assert setup.config.workers
    loads = LoadTable(loads_fd, setup.config.workers)
    member = PoolMember(setup.config, setup.hosts, setup.replica, setup.index, loads, setup.keys)
    member.service.agents.replace(setup.agents)
    to_front = ControlSocket(socket.socket(fileno=control_fd))
    callers = ControlSocket(socket.socket(fileno=callers_fd))
    tasks: set[asyncio.Task[None]] = set()

    async def follow(source: ControlSocket) -> None:
        while packet := await source.receive():
            task = asyncio.create_task(_handle(packet, member, server))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def run() -> None:
        try:
            await start_server(member)
        except Exception as error:
            cause = str(error) if isinstance(error, StartupError) else repr(error)
            to_front.send(PacketKind.FAULT, cause[:10_000].encode(errors="replace"))
        else:
            await asyncio.gather(_beat(member, to_front), follow(callers))

    async with hosted(member, None) as server:
        running = asyncio.create_task(run())
        await follow(to_front)
        running.cancel()
        await asyncio.wait([running])
    for task in tasks:
        task.cancel()


async def _beat(member: PoolMember, to_front: ControlSocket) -> None:
    while True:
        member.post_load()
        to_front.send(PacketKind.HEARTBEAT)
        await asyncio.sleep(HEARTBEAT_S)


async def _handle(packet: Packet, member: PoolMember, server: uvicorn.Server) -> None:
    # The kernel leaves the socket out for a process that has no room for another file.
    attached = packet.attached
    if packet.kind is PacketKind.CALLER:
        handover = pickle.loads(packet.payload)
        if attached:
            await adopt(member, server, attached, handover)
        else:
            member.count_closed(handover)
    elif packet.kind is PacketKind.DRAIN:
        await member.drain()
        _answer(attached, b"")
    elif packet.kind is PacketKind.METRICS:
        # Each key adds series, and the answer must fit in one packet.
        _answer(
            attached,
            zlib.compress(pickle.dumps(list(member.service.metrics.registry.collect())), 1),
        )
    elif packet.kind is PacketKind.KEYS:
        member.service.replace_keys(pickle.loads(packet.payload))
    elif packet.kind is PacketKind.AGENTS and packet.payload:
        member.service.agents.replace(pickle.loads(packet.payload))


def _answer(asker: socket.socket | None, payload: bytes) -> None:
    if asker:
        with contextlib.closing(ControlSocket(asker)) as control:
            control.send(PacketKind.ANSWER, payload)


def main() -> None:
    # A service manager may signal every process at once, and the front must lead the drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    setup, fds = pickle.load(sys.stdin.buffer)
    prepare_process(setup.config)
    uvloop.run(_work(setup, *fds))


if __name__ == "__main__":
    main()
