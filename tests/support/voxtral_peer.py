"""Voxtral on real vLLM for the CPU, by default with the tiny random checkpoint."""

import asyncio
import atexit
import contextlib
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.parts import Progress
from antiphon_engine.contract.priority import LIVE
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.voxtral.built_in import BuiltInVoxtral
from antiphon_engine.voxtral.messages import VoxtralOptions
from tests.support.paths import ROOT, peer_env

DEADLINE_S = 500
CPU_ENV = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONDONTWRITEBYTECODE": "",
}
# In float32, rounding never decides between two tokens. Small blocks make the window slide often.
VLLM_ARGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 28,
}


def python():
    return str(peer_env("vllm") / "bin/python")


@functools.cache
def tiny_checkpoint():
    folder = tempfile.mkdtemp(prefix="voxtral-tiny-")
    atexit.register(shutil.rmtree, folder)
    subprocess.run([python(), ROOT / "tests/peers/vllm/checkpoint.py", "tiny", folder], check=True)
    return folder


@contextlib.asynccontextmanager
async def built_in(max_model_len, max_sessions=None, *, model=None, delay_ms=None, **vllm_args):
    """A started recogniser in this process, with its model's process in vLLM's environment."""
    options = VoxtralOptions(
        str(model or tiny_checkpoint()),
        max_model_len,
        max_sessions,
        VLLM_ARGS | vllm_args,
        delay_ms,
    )
    recogniser = BuiltInVoxtral(options, ModelHosts())
    try:
        await recogniser.start()
        yield recogniser
    finally:
        await recogniser.aclose()


class Watched:
    """Puts a running recogniser in a cascade, and keeps each segment with its audio."""

    def __init__(self, recogniser):
        self._recogniser = recogniser
        self.segments = []

    def __getattr__(self, name):
        return getattr(self._recogniser, name)

    async def start(self):
        pass

    aclose = start

    @contextlib.asynccontextmanager
    async def open_segment(self, turn, priority=LIVE):
        async with self._recogniser.open_segment(turn, priority) as segment:
            chunks, feed = [], segment.feed
            segment.feed = lambda samples: (chunks.append(samples), feed(samples))
            self.segments.append((segment, chunks))
            yield segment

    def cascade(self):
        return Cascade("voxtral", self, None, None, VoiceDetector())


class StockVllm:
    """vLLM's own server. It boots in the background until `wait`."""

    def __init__(self, max_model_len, log_path: Path, model=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._log_path = f"http://127.0.0.1:{port}", log_path
        flags = f"""--host 127.0.0.1 --port {port} --max-model-len {max_model_len} --max-num-seqs 4
            --tokenizer-mode mistral --config-format mistral --load-format mistral --dtype float32
            --enforce-eager --kv-cache-memory-bytes {1 << 28} --served-model-name voxtral
            --no-enable-prefix-caching --mm-processor-cache-gb 0""".split()
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        module = "vllm.entrypoints.launchers.api_server.entry"
        with log_path.open("w") as log:
            self.process = psutil.Popen(
                [python(), "-m", module, "--model", model or tiny_checkpoint(), *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | CPU_ENV | env,
            )

    async def wait(self):
        deadline = time.monotonic() + DEADLINE_S
        async with httpx.AsyncClient(trust_env=False) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.HTTPError):
                    return (await http.get(f"{self.url}/health")).raise_for_status()
                await asyncio.sleep(0.5)
        raise AssertionError(f"vLLM did not start:\n{self._log_path.read_text()[-4000:]}")

    def kill(self):
        if self.process.poll() is None:
            for member in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.wait()


async def rest_of(segment):
    """End the segment, and give the text that is still to come."""
    segment.end()
    async with asyncio.timeout(DEADLINE_S):
        return "".join([output.text async for output in segment if isinstance(output, Progress)])


async def until_draft(segment, silent_samples=0):
    """Pause, and give the text that comes before the draft, and the draft."""
    segment.pause(silent_samples)
    text = ""
    async with asyncio.timeout(DEADLINE_S):
        while isinstance(output := await anext(segment), Progress):
            text += output.text
    return text, output


async def transcribe(recogniser, pcm):
    async with recogniser.open_segment(Turn("turn")) as segment:
        segment.feed(pcm)
        return await rest_of(segment)
