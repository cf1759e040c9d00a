"""However a client stalls or leaves, its connection and its place come back."""

import asyncio
import contextlib
import socket

import pytest
from starlette.responses import StreamingResponse
from websockets.frames import Frame, Opcode

from antiphon_server.hosting import socket_protocol
from antiphon_server.hosting.server import SingleProcess
from antiphon_server.session.limits import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, MIB
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, serving
from tests.support.sim_server import gauge_reaches, simulating
from tests.support.sim_speech import speech, words

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
NEVER_CATCHES_UP = {"fault": "stall", "deadline_s": 5000}


@contextlib.asynccontextmanager
async def raw(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        async with asyncio.timeout(DEADLINE_S):
            yield reader, writer
    finally:
        writer.transport.abort()


async def until_dropped(writer, drip):
    """Go on sending, as a slow client does, until the server has closed the connection."""
    with contextlib.suppress(ConnectionError):
        while True:
            writer.write(drip)
            await writer.drain()
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("sent", [b"", HEALTH[:30], HEALTH + HEALTH[:30]], ids=len)
async def test_a_connection_that_sends_nothing_or_half_a_header_is_closed(sent):
    async with serving(http_s=0.2) as server, raw(server) as (reader, writer):
        writer.write(sent)
        with contextlib.suppress(ConnectionResetError):
            await reader.read()


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nX-Slow: ",
        HEALTH + b"GET /health HTTP/1.1\r\nX-Slow: ",
        b"POST /nowhere HTTP/1.1\r\nContent-Length: 999999\r\n\r\n",
        b"POST /v1/realtime/client_secrets HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 9999\r\n\r\n",
    ],
    ids=["header", "second header", "unwanted body", "wanted body"],
)
async def test_a_drip_of_bytes_does_not_put_off_the_deadline(start):
    async with serving(http_s=0.2) as server, raw(server) as (_, writer):
        writer.write(start)
        await until_dropped(writer, b"x")


@pytest.mark.parametrize("chunks", [1, 1000], ids=["whole", "streamed"])
async def test_a_client_that_does_not_read_its_answer_is_dropped(monkeypatch, chunks):
    async def long_answer(scope, receive, send):
        await StreamingResponse([bytes(16 * MIB // chunks)] * chunks)(scope, receive, send)

    monkeypatch.setattr("antiphon_server.hosting.server.create_app", lambda *_: long_answer)
    async with serving(http_s=0.2) as server, raw(server) as (_, writer):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        writer.transport.pause_reading()
        writer.write(HEALTH)
        await until_dropped(writer, b"\r\n")


async def test_a_header_with_no_end_is_refused_at_the_limit():
    async with serving() as server, raw(server) as (reader, writer):
        writer.write(b"GET /health HTTP/1.1\r\nX-Long: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
        answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 400") and str(MAX_HEADER_BYTES).encode() in answer


async def test_the_deadline_spares_a_socket_and_a_slow_answer(monkeypatch):
    async def slow_scrape(process):
        async with raw(server) as (silent, _):
            with contextlib.suppress(ConnectionResetError):
                await silent.read()
        return process.service.metrics.registry

    monkeypatch.setattr(SingleProcess, "scrape", slow_scrape)
    async with serving(http_s=2) as server, server.connect() as caller:
        assert (await server.request("GET", "/metrics")).is_success
        await caller.sync()


@pytest.mark.parametrize(
    ("leaves", "query"),
    [
        ("hangs up", {}),
        ("hangs up", {"extensions": 1}),
        ("drops", {}),
        ("drops", {"extensions": 1}),
    ],
)
async def test_a_caller_who_leaves_behind_queued_audio_frees_its_place(leaves, query):
    timeouts = {"resume_grace_s": 600 if leaves == "hangs up" else 0, "ping_s": 600}
    async with simulating(timeouts=timeouts, **NEVER_CATCHES_UP) as server:
        async with server.connect(turn_detection=None, **query) as caller:
            await caller.say(speech(words(1), 24_000).tobytes().ljust(15 * MIB, b"\1"), 5 * MIB)
            await (await caller.socket.ping())
            if leaves == "drops":
                caller.socket.transport.abort()
        await gauge_reaches(server, "antiphon_sessions", 0)


async def test_a_caller_who_vanishes_while_its_socket_is_not_being_read_is_found_out(monkeypatch):
    monkeypatch.setattr(socket_protocol, "MAX_READ_AHEAD_BYTES", 1000)
    async with simulating(timeouts={"ping_s": 0.5}, **NEVER_CATCHES_UP) as server:
        async with server.connect(turn_detection=None) as caller:
            await caller.say(bytes(MIB), 48_000)
            caller.socket.transport.abort()
        await gauge_reaches(server, "antiphon_sessions", 0)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (b"\x81\xff" + (MAX_MESSAGE_BYTES + 1).to_bytes(8) + bytes(4), 1009),
        (Frame(Opcode.TEXT, b"{}").serialize(mask=False), 1002),
        (Frame(Opcode.TEXT, b"\xff").serialize(mask=True), 1007),
    ],
    ids=["too large", "not masked", "not UTF-8"],
)
async def test_a_client_that_is_still_sending_learns_why_it_is_closed(bad, code):
    async with serving(*INSTANT) as server, server.connect() as caller:
        # Like a client with one thread, this reads nothing until it has sent everything.
        caller.socket.transport.pause_reading()
        caller.socket.transport.write(
            bad + Frame(Opcode.BINARY, bytes(16 * MIB)).serialize(mask=True)
        )
        await caller.socket.drain()
        caller.socket.transport.resume_reading()
        await caller.socket.wait_closed()
        assert caller.socket.close_code == code
        await gauge_reaches(server, "antiphon_sessions", 0)


async def test_a_client_that_pings_and_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(socket_protocol, "MAX_MESSAGE_BYTES", 100_000)
    pings = Frame(Opcode.PING, bytes(125)).serialize(mask=True) * 4000
    async with serving(ping_s=600) as server, server.connect() as caller:
        transport = caller.socket.transport
        transport.pause_reading()

        async def dropped():
            if not (transport.is_closing() or transport.get_write_buffer_size()):
                transport.write(pings)
            return transport.is_closing()

        await until(dropped, DEADLINE_S)
