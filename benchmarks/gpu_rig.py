"""The servers and records of the GPU benchmarks. Everything stays on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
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


def random_weights(cache_mib, **more):
    """Engine arguments for one of several engines on a card."""
    memory = {"kv_cache_memory_bytes": cache_mib << 20, "gpu_memory_utilization": 0.05}
    return {"load_format": "dummy", **memory, **more}


def vllm_flags(engine_args):
    flags = []
    for key, value in {"disable_log_stats": True, **engine_args}.items():
        flags.append("--" + key.replace("_", "-"))
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else value)
    return flags


def cpu_seconds(server_process):
    """Of the process that owns the port, of its workers, and of its other children."""
    children = server_process.children(recursive=True)
    workers = [child for child in children if child.cmdline()[-1].endswith(".workers")]
    groups = [server_process], workers, [child for child in children if child not in workers]
    return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]


def begin_bench(url, audio, streams, seconds, report, *, server_vad=False):
    command = [sys.executable, "-m", "antiphon_server", "bench", "--url", url]
    command += ["--audio", audio, "--streams", streams, "--seconds", seconds, "--json", report]
    command += ["--server-vad"] * server_vad
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


class Server:
    def __init__(self, name, command, dialect, log_path, env=None):
        self.name, self.dialect, self.log_path = name, dialect, log_path
        self.flush_log = log_path.with_suffix(".flushes")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._started = time.monotonic()
        with log_path.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", *map(str, command), "--port", str(self.port)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | VLLM_ENV | {"BENCH_FLUSH_LOG": str(self.flush_log)} | (env or {}),
            )

    def wait(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while time.monotonic() - self._started < BOOT_TIMEOUT_S and self.process.poll() is None:
            try:
                opener.open(f"{self.url}/health", timeout=30).close()
                return self
            except OSError:
                time.sleep(0.5)
        raise RuntimeError(f"{self.name} did not start:\n{self.log_path.read_text()[-5000:]}")

    def require_running(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.log_path.read_text()[-5000:]}\n{self.name} has stopped")

    def stop(self):
        if self.process.poll() is None:
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                survivor.kill()


class Rig:
    def __init__(self, out, *, tiny=False):
        self.out, self.tiny = Path(out), tiny
        self.out.mkdir(parents=True, exist_ok=True)
        self.servers = []
        self._started = time.monotonic()
        self._writing = threading.Lock()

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
        size = "tiny" if self.tiny else size
        folder = self.out / f"voxtral-{size}"
        with self._writing:
            if not folder.is_dir():
                writer = ROOT / "tests/peers/vllm/checkpoint.py"
                subprocess.run([sys.executable, writer, size, folder], check=True)
        return folder

    def antiphon(self, name, model, vllm_args, flags, env):
        """Its Voxtral has the real model's rhythm."""
        command = ["antiphon_server", "serve", "--engine", "voxtral", "--model", model, *flags]
        # The debug level adds vLLM's log, and nothing for each event.
        command += ["--vllm-args", json.dumps(vllm_args), "--log-level", "debug"]
        paths = (ROOT / "benchmarks/gpu_site", ROOT, os.getenv("PYTHONPATH"))
        path = os.pathsep.join(str(each) for each in paths if each)
        return self._start(name, command, "openai", env | {"PYTHONPATH": path})

    def vllm(self, name, model, engine_args, *flags):
        command = [VLLM_SERVER, "--model", model, "--host", "127.0.0.1", *flags]
        return self._start(name, command + vllm_flags(engine_args), "vllm")

    def stock(self, name, model, engine_args):
        flags = ["--served-model-name", "voxtral"]
        flags += ["--tokenizer-mode", "mistral", "--config-format", "mistral"]
        flags += ["--no-enable-prefix-caching", "--mm-processor-cache-gb", "0"]
        return self.vllm(name, model, engine_args, *flags)

    def _start(self, name, command, dialect, env=None):
        server = Server(name, command, dialect, self.out / f"{name}.log", env)
        self.servers.append(server)
        return server
