"""The server's CPU time for a WebRTC or telephone call, beside the same one on a WebSocket.

    python -m benchmarks.call_cost [--calls 4] [--seconds 20]

Each caller streams in real time, says five words every 5 s, and gets a spoken reply. The engine is
the simulator and its cost is in both figures, so their difference is the transport's.
"""

import argparse
import asyncio
import functools
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import numpy as np
import psutil

from antiphon_engine.audio.pcm import resample
from antiphon_server.transports.webrtc.opus import Encoder
from tests.support import webrtc
from tests.support.phone import TWILIO_FLAGS, AsteriskCall, TwilioCall
from tests.support.server import Caller, Server, server_process
from tests.support.sim_server import RATE_HZ, sim_flags
from tests.support.sim_speech import silence, speech, words

TURN_S = 5
WARM_UP_S = 2
FRAME_S = 0.02
FRAME_SAMPLES = round(FRAME_S * RATE_HZ)


def script(seconds: float) -> np.ndarray:
    said = speech(words(5), RATE_HZ)
    turn = np.concatenate([said, silence(TURN_S - len(said) / RATE_HZ, RATE_HZ)])
    return np.tile(turn, 2 * (int(seconds // TURN_S) + 2))


async def in_real_time(chunks: Sequence, each_s: float) -> AsyncIterator:
    """A caller that falls behind catches up, so the server's work is the same on a busy machine."""
    began_s = time.monotonic()
    for index, chunk in enumerate(chunks):
        await asyncio.sleep(began_s + index * each_s - time.monotonic())
        yield chunk


@functools.cache
def opus_packets(seconds: float) -> list:
    encoder = Encoder(RATE_HZ)
    frames = script(seconds).reshape(-1, FRAME_SAMPLES)
    return [packet for frame in frames for packet in encoder.encode(frame)]


@asynccontextmanager
async def on_webrtc(server: Server, seconds: float) -> AsyncIterator[Caller]:
    voice = webrtc.Voice()
    voice.recv = in_real_time(opus_packets(seconds), FRAME_S).__anext__
    async with webrtc.calling(server) as caller:
        caller.sender.replaceTrack(voice)
        yield caller


@asynccontextmanager
async def on_socket(server: Server, seconds: float, frames: int) -> AsyncIterator[Caller]:
    async def stream() -> None:
        chunks = script(seconds).reshape(-1, frames * FRAME_SAMPLES)
        async for chunk in in_real_time(chunks, frames * FRAME_S):
            await caller.say(chunk)

    async with server.connect(check=False) as caller:
        streaming = asyncio.create_task(stream())
        try:
            yield caller
        finally:
            streaming.cancel()


@asynccontextmanager
async def on_telephone(server: Server, seconds: float, carrier: type) -> AsyncIterator[None]:
    async with carrier.dial(server, agent="plain") as call, call.in_real_time():
        call.microphone = resample(script(seconds), RATE_HZ, call.rate_hz)
        yield


async def read(caller: Caller) -> None:
    while True:
        await caller.receive()


async def measure(server: Server, connections: list, seconds: float) -> str:
    """The count of replies shows whether the calls kept up with real time."""
    process = psutil.Process(server.process.pid)
    replies = -await server.metric("antiphon_responses_total", status="completed")
    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(connection) for connection in connections]
        for caller in filter(None, callers):
            stack.callback(asyncio.create_task(read(caller)).cancel)
        await asyncio.sleep(WARM_UP_S)
        before_s, began_s = sum(process.cpu_times()[:2]), time.monotonic()
        await asyncio.sleep(seconds)
        cores = (sum(process.cpu_times()[:2]) - before_s) / (time.monotonic() - began_s)
        replies += await server.metric("antiphon_responses_total", status="completed")
    return f"{100 * cores / len(callers):.1f}% of a core for each call, {replies:.0f} replies"


async def main(calls: int, seconds: float, agents: str) -> None:
    ways = {
        "WebSocket, 80 ms appends": lambda server: on_socket(server, seconds, frames=4),
        "WebSocket, 20 ms appends": lambda server: on_socket(server, seconds, frames=1),
        "WebRTC, 20 ms packets": lambda server: on_webrtc(server, seconds),
        "Asterisk's socket": lambda server: on_telephone(server, seconds, AsteriskCall),
        "Twilio's socket": lambda server: on_telephone(server, seconds, TwilioCall),
    }
    opus_packets(seconds)
    flags = ("--engine", "sim", *sim_flags(), "--agents", agents, *TWILIO_FLAGS)
    with server_process(*flags) as server:
        for name, connect in ways.items():
            cost = await measure(server, [connect(server) for _ in range(calls)], seconds)
            print(f"{name}: {cost}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plain.yaml").write_text("description: Has the default settings")
        asyncio.run(main(args.calls, args.seconds, folder))
