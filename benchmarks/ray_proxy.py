"""What Ray's proxy costs: the same callers against the plain server and against Ray Serve.

    make .peers/ray/.ready && python -m benchmarks.ray_proxy

Both run the simulator with instant steps, on loopback. Prints Markdown for docs/deploy.md.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
from websockets.sync.client import connect

from antiphon_server.setup.open_files import allow_many_sockets
from antiphon_server.tools.bench.caller import CHUNK_BYTES, CHUNK_MS, Load
from antiphon_server.tools.bench.levels import run_level
from tests.peers.ray.cluster import ray_cluster
from tests.support.server import Server, server_process
from tests.support.sim_speech import speech, words

KEY = "benchmark"
SETTINGS = {
    "ANTIPHON_ENGINE": "sim",
    "ANTIPHON_API_KEY": KEY,
    "ANTIPHON_MAX_SESSIONS": "2000",
    "ANTIPHON_SIM_OPTIONS": json.dumps({"step_ms": 0}),
    "ANTIPHON_RESUME_GRACE": "0",
}
# Callers arrive, and the load processes start, before anything is measured.
SETTLE_S = 4.0
PROBE_GAP_S = 0.02
MAX_ADDED_P95_MS = 100
HEADROOM = 0.7
CALLERS = (100, 300, 1000, 3000, 10_000)


@dataclass(frozen=True)
class Level:
    streams: int
    p50_ms: float
    p95_ms: float
    cores: list[float]
    """The share of a core that each watched process used."""
    failures: int


def probe(url: str, pids: list[int], seconds: float) -> tuple[list[float], list[float]]:
    """Heartbeat round trips on one more socket, and CPU use, while the load is steady."""
    processes, trips_ms = [psutil.Process(pid) for pid in pids], []
    headers = {"Authorization": f"Bearer {KEY}"}
    with connect(Server(url).socket_url(extensions=1), additional_headers=headers, proxy=None) as s:
        s.recv(60)
        time.sleep(SETTLE_S)
        before_s, start_s = [sum(p.cpu_times()[:2]) for p in processes], time.monotonic()
        while time.monotonic() - start_s < seconds:
            sent_s = time.monotonic()
            s.send('{"type": "session.heartbeat"}')
            s.recv(60)
            trips_ms.append((time.monotonic() - sent_s) * 1000)
            time.sleep(PROBE_GAP_S)
        used_s = np.array([sum(p.cpu_times()[:2]) for p in processes]) - before_s
        return trips_ms, list(used_s / (time.monotonic() - start_s))


def measure(prober: Executor, url: str, pids: list[int], streams: int, seconds: float) -> Level:
    said = speech(words(30), 24_000).tobytes()
    said += bytes(-len(said) % CHUNK_BYTES)
    load = Load(url, KEY, said, seconds + SETTLE_S + 2, server_vad=False, replies=True)
    probing = prober.submit(probe, url, pids, seconds)
    failures = [timings.failure for timings in run_level(load, streams) if timings.failure]
    trips_ms, cores = probing.result()
    level = Level(streams, *np.percentile(trips_ms, [50, 95]), cores, len(failures))
    print(url, level, *failures[:1], file=sys.stderr)
    return level


def is_carried(plain: Level, ray: Level) -> bool:
    return not ray.failures and ray.p95_ms - plain.p95_ms <= MAX_ADDED_P95_MS


def compare(levels: list[int], seconds: float) -> list[tuple[Level, Level]]:
    pairs = []
    with (
        ray_cluster() as cluster,
        server_process(env=SETTINGS) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober,
    ):
        prober.submit(is_carried, *[Level(0, 0, 0, [], 0)] * 2).result()  # Its imports take time.
        cluster.run(env=SETTINGS, autoscaling={"max_replicas": 1})
        [replica] = cluster.replicas(1).values()
        for streams in levels:
            plain = measure(prober, server.url, [server.process.pid], streams, seconds)
            ray = measure(prober, cluster.url, [cluster.proxy.pid, replica.pid], streams, seconds)
            pairs.append((plain, ray))
            if not is_carried(plain, ray):
                break
    return pairs


def print_measured(pairs: list[tuple[Level, Level]]) -> None:
    print(
        f"On {os.cpu_count()} cores shared by the callers and the servers, with audio in "
        f"{CHUNK_MS} ms appends. Times are round trips in ms; CPU is in % of one core.\n"
    )
    print(
        "| Streams | Plain p50 / p95 | Ray p50 / p95 | Added p50 / p95 "
        "| Plain server CPU | Proxy CPU | Replica CPU | Failed callers, plain / Ray |"
    )
    print("|---" * 8 + "|")
    for plain, ray in pairs:
        added = (ray.p50_ms - plain.p50_ms, ray.p95_ms - plain.p95_ms)
        times = [(plain.p50_ms, plain.p95_ms), (ray.p50_ms, ray.p95_ms), added]
        cells = [f"{p50:.1f} / {p95:.1f}" for p50, p95 in times]
        cells += [f"{100 * share:.0f}" for share in plain.cores + ray.cores]
        print(f"| {ray.streams} | {' | '.join(cells)} | {plain.failures} / {ray.failures} |")


def print_sizing(lowest: Level, highest: Level, sessions_per_gpu: int) -> None:
    """The cost of a stream is the slope between two levels, which leaves out the probe's own."""
    proxy, replica = (np.array(highest.cores) - lowest.cores) / (highest.streams - lowest.streams)
    per_proxy = int(HEADROOM / proxy)
    per_replica = int(HEADROOM * min(1 / replica, sessions_per_gpu))
    print(
        f"\nOne proxy carried {highest.streams} streams with no failure and at most "
        f"{MAX_ADDED_P95_MS} ms added at p95. Each stream cost the proxy {100 * proxy:.2f}% of a "
        f"core, and the replica {100 * replica:.2f}%, the simulator included.\n\n"
        f"Calculated, not measured: at {HEADROOM:.0%} of its one core a proxy takes {per_proxy} "
        f"streams. A replica takes {per_replica}: {HEADROOM:.0%} of its core or of a GPU that "
        f"holds {sessions_per_gpu} sessions, whichever is less.\n"
    )
    print("| Callers at once | Replicas (GPUs) | Proxies (Ray nodes) |\n|---|---|---|")
    for callers in CALLERS:
        replicas, proxies = math.ceil(callers / per_replica), math.ceil(callers / per_proxy)
        print(f"| {callers:,} | {replicas} | {proxies} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 64, 128, 192, 256])
    parser.add_argument("--seconds", type=float, default=9, help="measured at each level")
    parser.add_argument("--sessions-per-gpu", type=int, default=116, help="for the sizing table")
    args = parser.parse_args()
    allow_many_sockets()
    pairs = compare(sorted(set(args.streams)), args.seconds)
    print_measured(pairs)
    carried = [ray for plain, ray in pairs if is_carried(plain, ray)]
    if len(carried) < 2:
        print("Fewer than two levels were carried, so there is no sizing.", file=sys.stderr)
        return 1
    print_sizing(carried[0], carried[-1], args.sessions_per_gpu)
    return 0


if __name__ == "__main__":
    sys.exit(main())
