"""How many callers Ray holds, beside the plain server with as many workers, and where the CPU goes.

    make .peers/ray/.ready && python -m benchmarks.ray_proxy

Both run the simulator with instant steps, on loopback, one after the other. Callers talk in real
time and get spoken replies. Each capacity is found by bisection. Prints Markdown.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from antiphon_server.setup.open_files import allow_many_sockets
from antiphon_server.tools.bench.caller import Workload, chunk_bytes
from antiphon_server.tools.bench.levels import run_level
from antiphon_server.tools.bench.report import Level, Report
from tests.peers.ray.cluster import ray_cluster
from tests.support.server import server_process
from tests.support.sim_speech import speech, words

KEY = "benchmark"
SETTINGS = {
    "ANTIPHON_ENGINE": "sim",
    "ANTIPHON_API_KEY": KEY,
    "ANTIPHON_MAX_SESSIONS": "10000",
    "ANTIPHON_SIM_OPTIONS": json.dumps({"step_ms": 0}),
    "ANTIPHON_RESUME_GRACE": "0",
}
PARTS = ("Callers", "Front", "Workers", "Ray's proxy", "Rest of Ray", "Other programs", "Idle")
HEADROOM = 0.7


@dataclass(frozen=True)
class Measured:
    level: Level
    cores: dict[str, float]
    """The cores that each of `PARTS` used."""


def cpu_seconds(part_by_pid: dict[int, str]) -> Counter[str]:
    """Any process of ours that has no part is one of the callers'."""
    used_s = Counter({"Idle": psutil.cpu_times().idle})
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            used_s[part_by_pid.get(process.pid, "Callers")] += sum(process.cpu_times()[:2])
    return used_s


def profile(part_by_pid: dict[int, str], seconds: float) -> dict[str, float]:
    """Over the second half of a level, when every caller has arrived."""
    time.sleep(seconds / 2)
    before_s, start_s = cpu_seconds(part_by_pid), time.monotonic()
    time.sleep(seconds / 2)
    after_s, window_s = cpu_seconds(part_by_pid), time.monotonic() - start_s
    cores = {part: (after_s[part] - before_s[part]) / window_s for part in PARTS}
    return cores | {"Other programs": max(0, os.cpu_count() - sum(cores.values()))}


def bisect(url: str, part_by_pid: dict[int, str], args: argparse.Namespace) -> list[Measured]:
    said = speech(words(30), 24_000).tobytes()
    said += bytes(-len(said) % chunk_bytes("openai"))
    load = Workload(url, KEY, said, args.seconds, server_vad=False, replies=True)
    report = Report(
        turn_detection="manual",
        silence_wait_ms=0,
        replies=True,
        seconds=args.seconds,
        limit_ms=args.limit_ms,
    )
    (low, high), measured = args.between, []
    with ThreadPoolExecutor(1) as profiler:
        for _ in range(args.steps):
            streams = (low + high) // 2
            cores = profiler.submit(profile, part_by_pid, args.seconds)
            level = report.add(run_level(load, streams))
            measured.append(Measured(level, cores.result()))
            print(url, streams, "held" if level.holds else "did not hold", file=sys.stderr)
            low, high = (streams, high) if level.holds else (low, streams)
    return sorted(measured, key=lambda one: one.level.streams)


def parts_of_server(front: psutil.Process) -> dict[int, str]:
    return {front.pid: "Front"} | {worker.pid: "Workers" for worker in front.children()}


def measure_both(args: argparse.Namespace) -> dict[str, list[Measured]]:
    env = SETTINGS | {"ANTIPHON_WORKERS": str(args.workers)}
    # Ray is not running yet, since even an idle cluster would take CPU from the baseline.
    with server_process(env=env) as server:
        plain = bisect(server.url, parts_of_server(psutil.Process(server.process.pid)), args)
    with ray_cluster() as cluster:
        cluster.run(env=env, autoscaling={"max_replicas": 1})
        [replica] = cluster.replicas(1).values()
        parts = {process.pid: "Rest of Ray" for process in cluster.processes}
        parts |= {cluster.proxy.pid: "Ray's proxy"} | parts_of_server(replica)
        return {"Plain": plain, "Ray": bisect(cluster.url, parts, args)}


def print_table(runs: dict[str, list[Measured]]) -> None:
    columns = ["Server", "Callers at once", "Holds", "First audio p50 / p95, ms", "Failed", *PARTS]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, run in runs.items():
        for measured in run:
            level, wait = measured.level, measured.level.first_audio_ms
            cells = [name, level.streams, "yes" if level.holds else "no"]
            cells += [f"{wait.p50:.0f} / {wait.p95:.0f}" if wait else "-", level.failed_streams]
            cells += [f"{100 * measured.cores[part]:.0f}" for part in PARTS]
            print(f"| {' | '.join(map(str, cells))} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--between", type=int, nargs=2, default=[0, 512], metavar="CALLERS")
    parser.add_argument("--steps", type=int, default=5, help="of the bisection")
    parser.add_argument("--seconds", type=float, default=12, help="of talk at each step")
    parser.add_argument("--limit-ms", type=float, default=500, help="to first audio, at p95")
    args = parser.parse_args()
    allow_many_sockets()
    runs = measure_both(args)
    print(
        f"With {args.workers} workers, on {os.cpu_count()} cores shared by the callers and the "
        f"servers. A level holds if no caller fails and p95 is within {args.limit_ms:g} ms. "
        "CPU is in % of one core.\n"
    )
    print_table(runs)
    held = [[one for one in run if one.level.holds] for run in runs.values()]
    if not all(held):
        print("A server held no level. Try a lower --between.", file=sys.stderr)
        return 1
    plain, ray = (run[-1] for run in held)
    proxy_share = ray.cores["Ray's proxy"] / ray.level.streams
    print(
        f"\nRay held {ray.level.streams} callers and the plain server {plain.level.streams}: a "
        f"ratio of {ray.level.streams / plain.level.streams:.2f}. Each caller cost Ray's proxy "
        f"{proxy_share:.2%} of a core, so by calculation one proxy takes "
        f"{HEADROOM / proxy_share:.0f} at {HEADROOM:.0%} of its core."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
