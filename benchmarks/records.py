"""What recording calls costs, and how quickly records open.

    python -m benchmarks.records cost [--calls 128] [--seconds 30] [--rounds 2] [--workers 2]
    python -m benchmarks.records reading [--records 100000] [--minutes 60]

`cost` has `antiphon bench` hold conversations with the simulator, without and with `--record` in
turn. `reading` records one long call and one short one, copies the short one's summary and events
to fill the list, and times the routes of a server that has just started. The files are in the
operating system's cache.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from antiphon_server.records import layout
from tests.support.command import FAST_SIM
from tests.support.records import RATE_HZ, recorded_call
from tests.support.server import server_process
from tests.support.sim_speech import silence, speech, words
from tests.support.virtual_time import on_virtual_time

TURN_S = 6


def cpu_seconds(front: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (front, *front.children(recursive=True)))


def converse(calls: int, seconds: int, workers: int, *, is_recorded: bool) -> tuple[float, dict]:
    """The server's share of a core for each call while all are under way, and the bench's level."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--record", f"{folder}/records") if is_recorded else ()
        # With no limit given, a machine that is this busy would refuse some callers.
        flags += ("--max-sessions", str(calls))
        with server_process("--engine", "sim", "--workers", str(workers), *flags) as server:
            report, process = Path(folder, "report.json"), psutil.Process(server.process.pid)
            command = [sys.executable, "-m", "antiphon_server", "bench", "--url", server.url]
            command += ["--conversations", "--server-vad", "--json", str(report)]
            command += ["--streams", str(calls), "--seconds", str(seconds)]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
                time.sleep(0.45 * seconds)
                before_s = cpu_seconds(process)
                time.sleep(window_s := 0.5 * seconds)
                share = (cpu_seconds(process) - before_s) / window_s / calls
            assert not asyncio.run(server.metric("antiphon_incomplete_records_total"))
        level = json.loads(report.read_text())["levels"][0]
        served = calls - level["failed_streams"]
        assert len(list(Path(folder).rglob(layout.AUDIO))) >= served * is_recorded
        return share * calls / served, level


def cost(calls: int, seconds: int, rounds: int, workers: int) -> None:
    shares: dict[bool, list[float]] = {False: [], True: []}
    for index in range(2 * rounds):
        is_recorded = index % 4 in (1, 2)  # So that a machine which warms up favours neither.
        share, level = converse(calls, seconds, workers, is_recorded=is_recorded)
        shares[is_recorded].append(share)
        waits = level["first_audio_ms"]
        print(
            f"{'recorded' if is_recorded else 'unrecorded':>10}: {share:.2%} of a core for each"
            f" call, first audio p50 {waits['p50']:.0f} ms, p95 {waits['p95']:.0f} ms,"
            f" {level['turns']} turns, {level['failed_streams']} failed callers",
            flush=True,
        )
    added = statistics.mean(shares[True]) - statistics.mean(shares[False])
    print(f"Recording adds {added:.2%} of a core for each call")


@on_virtual_time
async def record_call(folder: Path, turns: int, made: list[Path]) -> None:
    """Its turns are committed by the caller, since an hour of voice detection would be slow."""
    async with recorded_call(folder, turn_detection=None) as call:
        for turn in range(turns):
            await call.caller.say(silence(TURN_S - 2, RATE_HZ), chunk_bytes=32_000)
            await call.caller.say(speech(words(5, turn), RATE_HZ), chunk_bytes=32_000)
            await call.caller.send("input_audio_buffer.commit")
            await call.caller.respond()
            call.caller.events.clear()
            call.write()
    made.append(call.record.folder)


def fill(model: Path, count: int) -> None:
    """Older copies of a record, one every 20 s, without its audio."""
    summary = json.loads((model / layout.SUMMARY).read_text())
    for number in range(count):
        copy = model.with_name(f"sess_{number:020x}")
        copy.mkdir()
        started_at = summary["started_at"] - 20 * (number + 1)
        own = summary | {"id": copy.name, "started_at": started_at}
        (copy / layout.SUMMARY).write_text(json.dumps(own))
        # A file may have only so many links.
        if number % 50_000 == 0:
            events = copy / layout.EVENTS
            events.write_bytes((model / layout.EVENTS).read_bytes())
        else:
            (copy / layout.EVENTS).hardlink_to(events)
        entry = layout.index_path(copy, started_at)
        entry.parent.mkdir(exist_ok=True)
        entry.touch()


def reading(count: int, minutes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        made: list[Path] = []
        record_call(Path(name), 10, made)
        record_call(Path(name), minutes * 60 // TURN_S, made)
        fill(made[0], count)
        long, middle_ms = f"/v1/calls/{made[1].name}", minutes * 30_000
        requests = {
            f"The first page of {count} records": "/v1/calls",
            "A page from the middle, by time": f"/v1/calls?until={time.time() - 10 * count}",
            "A search that finds nothing": "/v1/calls?q=nowhere",
            f"A call of {minutes} minutes": long,
            "Its waveform": f"{long}/peaks",
            "30 s of its audio": f"{long}/audio?from_ms={middle_ms}&to_ms={middle_ms + 30_000}",
        }
        with (
            server_process(*FAST_SIM, "--record", name) as server,
            httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
        ):
            for label, path in requests.items():
                answers = [http.get(path).raise_for_status() for _ in range(5)]
                times_ms = [answer.elapsed.total_seconds() * 1000 for answer in answers]
                print(
                    f"{label}: {times_ms[0]:.0f} ms at first, then a median of"
                    f" {statistics.median(times_ms[1:]):.0f} ms, {len(answers[0].content):,} bytes",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "reading"])
    parser.add_argument("--calls", type=int, default=128)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--minutes", type=int, default=60)
    args = parser.parse_args()
    if args.what == "cost":
        cost(args.calls, args.seconds, args.rounds, args.workers)
    else:
        reading(args.records, args.minutes)
