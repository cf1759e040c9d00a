"""Servers, loads and records for benchmarks/gpu.py. Everything stays on loopback."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
from websockets.asyncio.client import connect
from websockets.sync import client as blocking

from antiphon_engine.audio.files import read_audio

ROOT = Path(__file__).resolve().parents[1]
GIB = 1 << 30
BOOT_TIMEOUT_S = 900
VLLM_SERVER = "vllm.entrypoints.launchers.api_server.entry"
VLLM_ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
STOCK_GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512]


def random_weights(kv_gib, **more):
    """Engine arguments for one of several full-size engines on a card."""
    memory = {"kv_cache_memory_bytes": int(kv_gib * GIB), "gpu_memory_utilization": 0.05}
    return {"load_format": "dummy", **memory, **more}


def vllm_flags(engine_args):
    flags = []
    for key, value in {"disable_log_stats": True, **engine_args}.items():
        flags.append("--" + key.replace("_", "-"))
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else value)
    return flags


def given_flags(**values):
    """Leaves to the program each that is 0 or absent."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return [word for flag in given.items() for word in flag]


def narrow_down(levels, load):
    """Leaves out a level below one that has held, or above one that has not."""
    held, missed = 0, float("inf")
    for streams in levels:
        if held < streams < missed:
            held, missed = (streams, missed) if load(streams)["holds"] else (held, streams)


def gpu_use():
    return subprocess.getoutput(
        "nvidia-smi --query-gpu=utilization.gpu,memory.used --format=csv,noheader"
    )


def checkout_env(checkout):
    """Makes a server run the code in that folder."""
    folders = [Path(checkout).resolve() / name for name in ("server", "engine")]
    if not all(folder.is_dir() for folder in folders):
        raise FileNotFoundError(f"{checkout} is not a checkout of Antiphon")
    paths = [*map(str, folders), os.getenv("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def cpu_seconds(server_process):
    """Of the process that owns the port, of its workers, and of its other children."""
    children = server_process.children(recursive=True)
    workers = [child for child in children if child.cmdline()[-1].endswith(".workers")]
    groups = [server_process], workers, [child for child in children if child not in workers]
    return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]


def begin_bench(url, audio, streams, seconds, report, *, server_vad=False, dialect="openai"):
    command = [sys.executable, "-m", "antiphon_server", "bench", "--url", url]
    command += ["--audio", audio, "--streams", streams, "--seconds", seconds, "--json", report]
    command += ["--dialect", dialect] + ["--server-vad"] * server_vad
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


class Server:
    def __init__(self, name, command, dialect, log_path, env=None):
        self.name, self.dialect, self.log_path = name, dialect, log_path
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.socket_url = f"ws://127.0.0.1:{self.port}/v1/realtime?intent=transcription"
        self._started = time.monotonic()
        with log_path.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", *map(str, command), "--port", str(self.port)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | VLLM_ENV | (env or {}),
            )

    def get(self, path):
        """Takes a path, or a whole `Request`."""
        target = self.url + path if isinstance(path, str) else path
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(target, timeout=30) as response:
            return response.read().decode()

    def wait(self):
        while time.monotonic() - self._started < BOOT_TIMEOUT_S and self.process.poll() is None:
            try:
                self.get("/health")
                return self
            except OSError:
                time.sleep(0.5)
        raise RuntimeError(f"{self.name} did not start:\n{self.log_path.read_text()[-5000:]}")

    def require_running(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.log_path.read_text()[-5000:]}\n{self.name} has stopped")

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    @contextmanager
    def silent_sessions(self, count):
        with ExitStack() as sessions:
            for _ in range(count):
                sessions.enter_context(blocking.connect(self.socket_url, proxy=None)).recv(10)
            yield

    def gpu_mib(self):
        query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,nounits"
        rows = [line.split(", ") for line in subprocess.getoutput(query).splitlines()]
        family = {str(child.pid) for child in self.process.children(recursive=True)}
        return sum(int(row[1]) for row in rows if row[0] in family)

    def stop(self):
        if self.process.poll() is None:
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                survivor.kill()


class Rig:
    def __init__(self, out, audio):
        self.out, self.audio = Path(out), audio
        self.out.mkdir(parents=True, exist_ok=True)
        self.servers = []
        self._started = time.monotonic()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.stop()

    def record(self, **row):
        row["at_s"] = round(time.monotonic() - self._started)
        print(json.dumps(row), flush=True)
        with (self.out / "results.jsonl").open("a") as results:
            print(json.dumps(row), file=results)

    def checkpoint(self, size):
        folder = self.out / f"voxtral-{size}"
        if not folder.is_dir():
            writer = ROOT / "tests/peers/vllm/checkpoint.py"
            subprocess.run([sys.executable, writer, size, folder], check=True)
        return folder

    def start(self, name, command, dialect, env=None):
        self.servers.append(Server(name, command, dialect, self.out / f"{name}.log", env))
        return self.servers[-1]

    def antiphon(self, name, model, vllm_args, *flags, env=None):
        command = ["antiphon_server", "serve", "--engine", "voxtral", "--transcribe-only", *flags]
        # The debug level adds vLLM's log, and nothing for each event.
        command += ["--model", model, "--vllm-args", json.dumps(vllm_args), "--log-level", "debug"]
        return self.start(name, command, "openai", env)

    def stock(self, name, model, engine_args, env=None):
        command = [VLLM_SERVER, "--model", model]
        command += ["--host", "127.0.0.1", "--served-model-name", "voxtral"]
        command += ["--tokenizer-mode", "mistral", "--config-format", "mistral"]
        command += ["--no-enable-prefix-caching", "--mm-processor-cache-gb", "0"]
        return self.start(name, command + vllm_flags(engine_args), "vllm", env)

    def baseline(self, model, kv_gib):
        engine_args = random_weights(
            kv_gib,
            dtype="bfloat16",
            max_model_len=2048,
            max_num_seqs=256,
            max_num_batched_tokens=2048,
            compilation_config={"cudagraph_capture_sizes": STOCK_GRAPH_SIZES},
        )
        return self.stock("stock", model, engine_args)

    def begin_load(self, server, streams, seconds, *, server_vad=False):
        """Returns the load's process, and a function that waits for its figures."""
        report = self.out / f"{server.name}-{streams}{'-vad' * server_vad}.json"
        report.unlink(missing_ok=True)
        options = {"server_vad": server_vad, "dialect": server.dialect}
        bench = begin_bench(server.url, self.audio, streams, seconds, report, **options)

        def figures():
            bench.wait()
            return json.loads(report.read_text())["levels"][0]

        return bench, figures

    def warm(self):
        running = [each for each in self.servers if each.dialect and each.process.poll() is None]
        for bench, _ in [self.begin_load(server, 4, 8.2) for server in running]:
            bench.wait()

    def load(self, server, streams, seconds=30, *, server_vad=False, **labels):
        _, figures = self.begin_load(server, streams, seconds, server_vad=server_vad)
        busy = _busy_cores(server, seconds)
        row = figures()
        self.record(server=server.name, server_vad=server_vad, **labels, **row, **busy)
        return row

    def pcm(self, seconds, rate_hz):
        return np.resize(read_audio(Path(self.audio), rate_hz=rate_hz), seconds * rate_hz)

    def long_stream(self, server, seconds):
        """One turn sent as fast as it is taken. Random weights give a word in every step, so
        text arrives at the rate of steps."""
        arrivals = asyncio.run(_send_fast(server.socket_url, self.pcm(seconds, 24000).tobytes()))
        tenth = len(arrivals) // 10

        def step_ms(part):
            characters = sum(size for _, size in part[1:])
            steps = characters / sum(size for _, size in arrivals) * (seconds * 12.5 + 10)
            return round(1000 * (part[-1][0] - part[0][0]) / steps, 2)

        self.record(
            server=server.name,
            long_stream_s=seconds,
            first_step_ms=step_ms(arrivals[: tenth + 1]),
            last_step_ms=step_ms(arrivals[-tenth - 1 :]),
            wall_s=round(arrivals[-1][0] - arrivals[0][0], 1),
            rollovers=server.metric("antiphon_rollovers_total"),
        )


def _busy_cores(server, seconds):
    """In the middle three fifths of a load that has just begun."""
    time.sleep(seconds / 5)
    before = cpu_seconds(server.process)
    time.sleep(window_s := seconds * 3 / 5)
    names = ("socket_cores", "worker_cores", "engine_cores")
    spent = zip(names, before, cpu_seconds(server.process), strict=True)
    cores = {name: round((end - start) / window_s, 2) for name, start, end in spent}
    return cores | {"gpu": gpu_use()}


async def _send_fast(url, pcm):
    async with asyncio.timeout(300), connect(url, proxy=None, max_size=None) as caller:

        async def talk():
            session = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}
            await caller.send(json.dumps({"type": "session.update", "session": session}))
            for start in range(0, len(pcm), 48000):
                audio = base64.b64encode(pcm[start : start + 48000]).decode()
                await caller.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            await caller.send(json.dumps({"type": "input_audio_buffer.commit"}))

        talking, arrivals = asyncio.create_task(talk()), []
        async for message in caller:
            event = json.loads(message)
            if event["type"].endswith(".delta"):
                arrivals.append((time.monotonic(), len(event["delta"])))
            elif event["type"].endswith(".completed"):
                break
            elif event["type"].endswith(("error", ".failed")):
                raise RuntimeError(message)
        await talking
        return arrivals
