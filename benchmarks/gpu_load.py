"""Loads one server with `antiphon bench`, and records each level with what it took."""

import contextlib
import json
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil

from antiphon_engine.contract.delays import STRAIN_MEMORY_S

_WARM_UP_CALLERS, _WARM_UP_S = 8, 4
# The agent load has long instructions that all calls share, and longer replies.
_AGENT_FLAGS = ["--prompt-words", 1500, "--reply-tokens", 40]
_AGENT_SECONDS_RATIO = 45 / 24
# For the load's start and its last replies. The bench gives up on a reply well before this.
_OVERRUN_S = 120
_SAMPLE_S = 2


class Loader:
    def __init__(self, rig, args, server, chat=None):
        self._rig, self._args, self._server = rig, args, server
        self._servers = [server, chat] if chat else [server]
        self._rested_at_s = 0.0
        rig.record(part=server.name, ready=True, gpu_mib=_gpu_mib(self._processes()))

    def warm_up(self, load):
        self._run(load, _WARM_UP_CALLERS, _WARM_UP_S)

    def find_capacity(self, load, levels, runs=1):
        """Leaves out a level below one that has held in every run, or above one that has not."""
        held, missed = 0, float("inf")
        seconds = self._args.seconds * (_AGENT_SECONDS_RATIO if load == "agent" else 1)
        for callers in levels:
            if held < callers < missed:
                verdicts = [self._holds(load, callers, seconds) for _ in range(runs)]
                held, missed = (callers, missed) if all(verdicts) else (held, callers)

    def _holds(self, load, callers, seconds):
        row = self._run(load, callers, seconds)
        self._rig.record(part=self._server.name, load=load, seconds=seconds, **row)
        if not row["holds"]:
            # Or the next run's callers would be refused for this one's lateness.
            self._rested_at_s = time.monotonic() + STRAIN_MEMORY_S
        return row["holds"]

    def _flags(self, load, seconds):
        if load == "streams":
            return ["--dialect", self._server.dialect, "--audio", self._args.audio]
        flags = ["--conversations", "--server-vad"]
        flags += [*_AGENT_FLAGS, "--ramp-seconds", seconds / 3] if load == "agent" else []
        return flags + (["--audio", *self._args.sentences] if self._args.sentences else [])

    def _run(self, load, callers, seconds):
        """A load that gives no figures is a level that did not hold."""
        server = self._server
        for needed in self._servers:
            needed.require_running()
        time.sleep(max(0, self._rested_at_s - time.monotonic()))
        report = self._rig.out / f"{server.name}-{load}-{callers}.json"
        report.unlink(missing_ok=True)
        server.flush_log.write_text("")
        command = [sys.executable, "-m", "antiphon_server", "bench", "--url", server.url]
        command += ["--streams", callers, "--seconds", seconds, "--json", report]
        command = list(map(str, command + self._flags(load, seconds)))
        with psutil.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as bench:
            try:
                usage = self._watch(bench, seconds)
                complaint = bench.communicate(timeout=_OVERRUN_S)[1]
            finally:
                _kill_if_running(bench)
        if not report.exists():
            return {"streams": callers, "holds": False, "error": complaint[-1500:]}
        return json.loads(report.read_text())["levels"][0] | usage | _flushes(server.flush_log)

    def _watch(self, bench, seconds):
        """Each kind of process's cores and peak GPU memory, once all the callers are in."""
        time.sleep(seconds / 3)
        processes, peak_mib = self._processes(bench), Counter()
        began_s, before = time.monotonic(), _cpu_seconds(processes)
        while time.monotonic() < began_s + seconds * 2 / 3:
            time.sleep(_SAMPLE_S)
            peak_mib |= _gpu_mib(processes)
        spent, window_s = _cpu_seconds(processes) - before, time.monotonic() - began_s
        cores = {kind: round(spent_s / window_s, 2) for kind, spent_s in spent.most_common()}
        return {"cores": cores, "gpu_mib": peak_mib}

    def _processes(self, bench=None):
        """Each with its kind: its module, or the name of the server that it serves."""
        kinds = {}
        for server in self._servers:
            for process in [server.process, *server.process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    modules = (word for word in process.cmdline() if word.startswith("antiphon_"))
                    kinds[process] = next(modules, server.name)
        return kinds | dict.fromkeys([bench, *bench.children()] if bench else [], "load")


def _cpu_seconds(processes):
    spent = Counter()
    for process, kind in processes.items():
        with contextlib.suppress(psutil.Error):
            spent[kind] += sum(process.cpu_times()[:2])
    return spent


def _gpu_mib(processes):
    query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,nounits"
    kinds, used = {str(process.pid): kind for process, kind in processes.items()}, Counter()
    for pid, _, mib in (line.partition(", ") for line in subprocess.getoutput(query).splitlines()):
        if pid in kinds:
            used[kinds[pid]] += int(mib)
    return used


def _flushes(log):
    flushes = [json.loads(line) for line in log.read_text().splitlines()]
    if not flushes:
        return {}
    names = "passes", "trial_passes", "ms"
    passes, trial_passes, took_ms = ([flush[name] for flush in flushes] for name in names)
    p50, p95 = np.percentile(took_ms, [50, 95]).round().tolist()
    return {
        "flush_passes": {"mean": round(np.mean(passes), 1), "max": max(passes)},
        "trial_passes": {"mean": round(np.mean(trial_passes), 1)},
        "flush_ms": {"p50": p50, "p95": p95},
    }


def _kill_if_running(process):
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
