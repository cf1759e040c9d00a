"""The `conversations` part of benchmarks/gpu.py: Voxtral, a chat model and a voice on one card."""

import contextlib
import json
import shlex
import subprocess
import sys
import time
from collections import Counter

import gpu_chat_model
import psutil
from gpu_rig import (
    STOCK_GRAPH_SIZES,
    VLLM_SERVER,
    checkout_env,
    given_flags,
    gpu_use,
    narrow_down,
    random_weights,
    vllm_flags,
)

from antiphon_engine.contract.delays import STRAIN_MEMORY_S

# Enough replies for admission to learn the usual wait, and too few to count as a crowd.
_WARM_UP_CALLS = 24
_WARM_UP_S = 10
# For the load's start and its last replies. The bench gives up on a reply well before this.
_OVERRUN_S = 120


def add_arguments(parser):
    add = parser.add_argument_group("conversations").add_argument
    add("--tts-model", help="the voice, such as kokoro (default: the server's own)")
    add("--calls", type=int, nargs="*", default=[192, 256, 128, 16, 24, 8])
    add("--sentences", nargs="+", default=[], help="files of one sentence each")
    add("--talk-kv-gib", type=float, help="Voxtral's KV cache (default: what is free)")
    add("--chat-kv-gib", type=float, default=4)
    add("--chat-args", type=json.loads, default={}, help="more arguments for the chat engine")
    add("--serve-flags", type=shlex.split, default=[], help="more flags for `antiphon serve`")
    add("--overload-ramp-s", type=float, default=30, help="0 leaves the overload out")


def conversations(rig, args, ours):
    chat = start_chat(rig, args)
    voxtral = rig.checkpoint("full")
    yield
    # Antiphon does not start without its chat server.
    command = ["antiphon_server", "serve", "--engine", "voxtral", "--model", voxtral]
    command += ["--llm-url", f"{chat.wait().url}/v1"]
    vllm_args = random_weights(args.talk_kv_gib) if args.talk_kv_gib else {"load_format": "dummy"}
    command += ["--vllm-args", json.dumps(vllm_args | args.vllm_args), *args.serve_flags]
    command += given_flags(tts_model=args.tts_model, workers=args.workers, max_sessions=args.places)
    server = rig.start("talk", command, "openai", checkout_env(args.checkout)).wait()
    yield
    calls = Calls(rig, args, server, chat)
    held = calls.find_capacity(args.calls)
    if held and args.overload_ramp_s:
        calls.overload(held)
    narrow_down(args.streams, lambda streams: rig.load(server, streams, args.seconds))
    server.stop()
    chat.stop()


def start_chat(rig, args):
    model = args.chat_model or gpu_chat_model.write(rig.out / "chat-model")
    engine_args = random_weights(
        args.chat_kv_gib,
        max_model_len=4096,
        max_num_seqs=256,
        max_num_batched_tokens=2048,
        compilation_config={"cudagraph_capture_sizes": STOCK_GRAPH_SIZES},
    )
    command = [VLLM_SERVER, "--model", model, "--host", "127.0.0.1"]
    return rig.start("chat", command + vllm_flags(engine_args | args.chat_args), None)


class Calls:
    """Loads one server with conversations, and records each level."""

    def __init__(self, rig, args, server, chat):
        self._rig, self._args, self._server, self._chat = rig, args, server, chat
        self._rested_at_s = 0.0

    def find_capacity(self, levels):
        """Returns the figures of the highest level that held, if any did."""
        rig, server, held = self._rig, self._server, {}
        places = int(server.metric("antiphon_max_sessions"))
        memory = {"gpu_mib": server.gpu_mib(), "chat_gpu_mib": self._chat.gpu_mib()}
        rig.record(server=server.name, places=places, **memory)
        self._load("warm-up", min(_WARM_UP_CALLS, places, max(levels, default=1)), _WARM_UP_S)
        self._load("manual", 1, self._args.seconds, server_vad=False)

        def load(calls):
            row = self._load("level", calls, self._args.seconds)
            if row["holds"]:
                held[calls] = row
            return row

        # Not among the others, where one slow reply of its few would rule them all out.
        load(1)
        narrow_down([min(calls, places) for calls in levels], load)
        rig.record(server=server.name, conversations_held=max(held, default=0))
        return held[max(held)] if held else None

    def overload(self, held):
        """Half as many again. They come gradually, as admission must hear replies to judge."""
        ramp_s = self._args.overload_ramp_s
        seconds = ramp_s + self._args.seconds * 2 / 3
        row = self._load("overload", (held["streams"] * 3 + 1) // 2, seconds, ramp_s=ramp_s)
        if wait := row.get("first_audio_ms"):
            self._rig.record(
                server=self._server.name,
                admitted=row["streams"] - row["refused_streams"],
                p95_over_held=round(wait["p95"] / held["first_audio_ms"]["p95"], 2),
            )

    def _load(self, run, calls, seconds, *, server_vad=True, ramp_s=None):
        """A load that gives no figures is recorded as one that did not hold."""
        rig, server = self._rig, self._server
        for needed in (server, self._chat):
            needed.require_running()
        time.sleep(max(0, self._rested_at_s - time.monotonic()))
        report = rig.out / f"{server.name}-{run}-{calls}.json"
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "antiphon_server", "bench", "--conversations"]
        command += given_flags(url=server.url, streams=calls, seconds=seconds, ramp_seconds=ramp_s)
        command += ["--json", report] + ["--server-vad"] * server_vad
        command += ["--audio", *self._args.sentences] if self._args.sentences else []
        bench = psutil.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        try:
            families = {"antiphon": server.process, "chat": self._chat.process, "load": bench}
            busy = _busy_cores(families, bench, ramp_s or seconds / 3, seconds)
            complaint = bench.communicate(timeout=_OVERRUN_S)[1]
        except subprocess.TimeoutExpired:
            complaint = "The load did not end."
        finally:
            _kill_if_running(bench)
        if report.exists():
            row = json.loads(report.read_text())["levels"][0]
        else:
            row = {"streams": calls, "holds": False, "error": complaint[-1500:]}
        rig.record(server=server.name, run=run, server_vad=server_vad, **row, **busy)
        if not row["holds"] and run == "level":
            # Or the next level's callers would be refused for this one's lateness.
            self._rested_at_s = time.monotonic() + STRAIN_MEMORY_S
        return row


def _kill_if_running(process):
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _busy_cores(families, bench, from_s, until_s):
    """By kind of process, from when all the callers are in. Nothing if the load ends early."""
    readings = []
    for wait_s in (from_s, until_s - from_s):
        with contextlib.suppress(psutil.TimeoutExpired):
            bench.wait(wait_s)
            return {}
        readings.append(_cpu_seconds(families))
    before, after = readings
    cores = Counter()
    for (kind, pid), spent_s in after.items():
        cores[kind] += (spent_s - before.get((kind, pid), 0)) / (until_s - from_s)
    busy = {kind: round(share, 2) for kind, share in cores.most_common() if share >= 0.01}
    return {"cores": busy, "gpu": gpu_use()}


def _cpu_seconds(families):
    spent = {}
    for family, parent in families.items():
        with contextlib.suppress(psutil.Error):
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    words = process.cmdline()
                    name = words[words.index("-m") + 1] if "-m" in words else process.name()
                    kind = family if process is parent else f"{family}: {name}"
                    spent[kind, process.pid] = sum(process.cpu_times()[:2])
    return spent
