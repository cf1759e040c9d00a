"""Runs vLLM-Omni with scripted stages (see peer/), and reads back what its model was given."""

import base64
import json
import os
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np

from tests.support.paths import peer_env
from tests.support.polling import until

PEER = Path(__file__).with_name("peer")
DEADLINE_S = 120


def peer_command(script, *arguments):
    return [str(peer_env("omni") / "bin/python"), str(PEER / script), *map(str, arguments)]


def peer_environ():
    environ = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return environ


def script(**fields):
    """Instructions that tell the scripted model how to behave: see `Script` in peer/stages.py."""
    return json.dumps(fields)


class Omni:
    def __init__(self):
        self._process = None
        self._earlier_sessions = 0

    def ensure_running(self):
        if self._process and self._process.poll() is None:
            return
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            self.url = f"ws://127.0.0.1:{self.port}"
            self._process = subprocess.Popen(
                peer_command("serve.py", listener.fileno()),
                pass_fds=[listener.fileno()],
                env=peer_environ(),
            )
        # The request waits in the socket's backlog until the server is up.
        health = f"http://127.0.0.1:{self.port}/health"
        httpx.get(health, timeout=400, trust_env=False).raise_for_status()
        self._earlier_sessions = 0

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    async def sessions(self):
        """Those opened since `forget_sessions`, each with `units`, `acks` and `closed`."""
        async with httpx.AsyncClient(timeout=DEADLINE_S, trust_env=False, verify=False) as http:
            url = f"http://127.0.0.1:{self.port}/sessions?start={self._earlier_sessions}"
            sessions = (await http.get(url)).json()
        for unit in (unit for session in sessions for unit in session["units"]):
            unit["pcm"] = np.frombuffer(base64.b64decode(unit["pcm"]), "<i2")
        return sessions

    async def forget_sessions(self):
        self._earlier_sessions += len(await self.sessions())

    async def units(self):
        """What the first stage received in the only session."""
        (session,) = await self.sessions()
        return session["units"]

    async def wait_until(self, condition):
        async def met():
            return condition(sessions := await self.sessions()) and sessions

        return await until(met, DEADLINE_S)

    async def wait_for_units(self, count):
        await self.wait_until(lambda sessions: sessions and len(sessions[-1]["units"]) >= count)


def loud(seconds, start=1000):
    """Speech to the scripted model. No sample is zero, and each tells where it came from."""
    return (start + np.arange(round(seconds * 16_000)) % 997).astype(np.int16)


def sounds(units):
    """The units' audio, without silence."""
    pcm = np.concatenate([unit["pcm"] for unit in units])
    return pcm[pcm != 0]
