"""Where the socket side's CPU goes, with one process and with workers.

    python -m benchmarks.workers [--streams 128] [--seconds 30]
    python -m benchmarks.workers --webrtc-calls 8

For streams, the server is the Voxtral engine, with a stand-in for vLLM that sleeps 8 ms a step.
The calls are those of `call_cost`, on the simulator, and each process has one UDP port for all.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from benchmarks import call_cost
from benchmarks.gpu_rig import begin_bench, cpu_seconds
from tests.support.paced_voxtral import paced_voxtral
from tests.support.paths import FIXTURES
from tests.support.server import server_process
from tests.support.sim_server import sim_flags
from tests.support.webrtc import candidates, free_udp_range, ports_flag

SPEECH = FIXTURES / "capital.wav"


def measure(workers: int, server_vad: bool, streams: int, seconds: float) -> str:
    flags = ("--workers", str(workers), "--max-sessions", str(streams))
    with paced_voxtral(*flags, step_ms=8) as server, tempfile.TemporaryDirectory() as folder:
        front, report = psutil.Process(server.process.pid), Path(folder, "report.json")
        with begin_bench(server.url, SPEECH, streams, seconds, report, server_vad=server_vad):
            time.sleep(seconds * 0.3)
            before = cpu_seconds(front)
            time.sleep(window_s := seconds * 0.6)
            cores = [(b - a) / window_s for a, b in zip(before, cpu_seconds(front), strict=True)]
        [level] = json.loads(report.read_text())["levels"]
    return (
        f"--workers {workers}, {'server_vad' if server_vad else 'manual'}: "
        f"{cores[0]:.2f} cores in the port's process, {cores[1]:.2f} in workers; "
        f"p95 {level['transcript_ms']['p95']:.0f} ms, {level['failed_streams']} streams failed"
    )


async def spread_calls(workers: int, calls: int, seconds: float) -> str:
    """The count of replies shows whether the calls kept up with real time."""
    flags = ("--workers", str(workers), *ports_flag(free_udp_range(workers + 1)), *sim_flags())
    with server_process("--engine", "sim", *flags) as server:
        front = psutil.Process(server.process.pid)
        processes = [front, *front.children()]
        async with AsyncExitStack() as stack:
            callers = []
            for _ in range(calls):
                callers.append(
                    await stack.enter_async_context(call_cost.on_webrtc(server, seconds))
                )
                stack.callback(asyncio.create_task(call_cost.read(callers[-1])).cancel)
            await asyncio.sleep(call_cost.WARM_UP_S)
            before_s = [sum(process.cpu_times()[:2]) for process in processes]
            replied = sum(len(caller.all("response.done")) for caller in callers)
            await asyncio.sleep(seconds)
            replies = sum(len(caller.all("response.done")) for caller in callers) - replied
            calls_at = Counter(dict(candidates(c.answer))["127.0.0.1"] for c in callers)
            shares = []
            for process, cpu_s in zip(processes, before_s, strict=True):
                held = sum(calls_at[udp.laddr.port] for udp in process.net_connections("udp"))
                cores = (sum(process.cpu_times()[:2]) - cpu_s) / seconds
                shares.append(f"{held} calls on {cores:.2f} cores")
    return (
        f"--workers {workers}: the front has {shares[0]}; "
        f"workers have {', '.join(shares[1:]) or 'none'}; "
        f"{replies} replies to {calls * seconds / call_cost.TURN_S:.0f} turns"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--webrtc-calls", type=int, help="make so many calls, and no streams")
    args = parser.parse_args()
    if args.webrtc_calls:
        for workers in (1, 2, 4):
            print(asyncio.run(spread_calls(workers, args.webrtc_calls, args.seconds)), flush=True)
    else:
        for server_vad in (False, True):
            for workers in (1, 2):
                print(measure(workers, server_vad, args.streams, args.seconds), flush=True)
