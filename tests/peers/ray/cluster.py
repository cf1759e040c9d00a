"""A real Ray cluster on loopback that runs deploy/ray.yaml, with two simulated GPUs."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from tests.support.paths import ROOT, peer_env

DEADLINE_S = 240
RAY_TOKEN = secrets.token_hex(32)
LOCAL_ONLY = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": RAY_TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback on Linux too. Otherwise Ray finds its own
    # address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
FOR_A_BUSY_MACHINE = {
    # By default, proxies and replicas yield the CPU to every other process.
    "RAY_worker_niceness": "0",
    "RAY_raylet_start_wait_time_s": "240",
    "RAY_agent_register_timeout_ms": "240000",
    "RAY_worker_register_timeout_seconds": "240",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, folder, process, answers, metrics_port):
        self.folder = folder
        self._process = process
        self._answers = answers
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.metrics_url = f"http://127.0.0.1:{metrics_port}"

    def run(self, *, env, args=None, autoscaling=None, **deployment):
        """`serve run` on deploy/ray.yaml, with the simulator and these changes."""
        config = yaml.safe_load((ROOT / "deploy" / "ray.yaml").read_text())
        config["http_options"] |= {"host": "127.0.0.1", "port": self._port}
        [app] = config["applications"]
        app["args"] |= args or {}
        app["runtime_env"]["env_vars"] |= {"ANTIPHON_ENGINE": "sim", **env}
        app["deployments"][0] |= deployment
        app["deployments"][0]["autoscaling_config"] |= autoscaling or {}
        app["deployments"][0]["ray_actor_options"]["num_cpus"] = 0
        path = self.folder / "ray.yaml"
        path.write_text(yaml.safe_dump(config))
        self._ask(run=str(path))

    def until(self, condition):
        """Ray has no event for a change of status, so it is asked for."""
        deadline_s = time.monotonic() + DEADLINE_S
        while not condition(status := self._ask()):
            assert time.monotonic() < deadline_s, f"{status}\n{self.log[-6000:]}"
            time.sleep(0.25)
        return status

    def replicas(self, count, *, without=()):
        """The process of each replica, once there are just so many and all are running."""

        def settled(status):
            states = [replica["state"] for replica in status["replicas"].values()]
            return states == ["RUNNING"] * count and status["replicas"].keys().isdisjoint(without)

        found = self.until(settled)["replicas"]
        return {name: psutil.Process(replica["pid"]) for name, replica in found.items()}

    @property
    def processes(self):
        if self._process.poll() is not None:
            return []
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]

    @property
    def proxy(self):
        [proxy] = [
            process
            for process in self.processes
            if process.is_running() and process.name().startswith("ray::ProxyActor")
        ]
        return proxy

    @property
    def log(self):
        return (self.folder / "head.log").read_text(errors="replace")

    def _ask(self, **command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        answer = self._answers.readline()
        assert answer, f"Ray ended with {self._process.wait(60)}:\n{self.log[-6000:]}"
        return json.loads(answer)


@contextlib.contextmanager
def ray_cluster():
    # Ray keeps Unix sockets here, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder, metrics_port = Path(name), free_port()
        # Even with usage statistics off, Ray asks three clouds' metadata services where it is
        # running, unless it finds this file in its home folder.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        read_fd, write_fd = os.pipe()
        settings = {"HOME": name, "ANSWERS": str(write_fd), "METRICS_PORT": str(metrics_port)}
        with (folder / "head.log").open("w") as log:
            process = subprocess.Popen(
                [peer_env("ray") / "bin/python", Path(__file__).with_name("head.py"), folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                cwd=folder,
                env=os.environ | LOCAL_ONLY | FOR_A_BUSY_MACHINE | settings,
                pass_fds=[write_fd],
            )
        os.close(write_fd)
        with open(read_fd) as answers:
            cluster = Cluster(folder, process, answers, metrics_port)
            try:
                yield cluster
            finally:
                started = cluster.processes
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    process.stdin.close()
                    process.wait(30)
                for left in started:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        left.kill()
                process.wait()
