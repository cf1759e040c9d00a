"""Runs a program from examples/ with a microphone on its stdin, through a recording relay."""

import asyncio
import collections
import contextlib
import functools
import json
import os
import shutil
import time
from pathlib import Path

from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from tests.support.live import check_live_event
from tests.support.openai_types import check_server_event
from tests.support.paths import ROOT, peer_env
from tests.support.server import fixture
from tests.support.sim_speech import speech

KEY = "peer-test-key"
DEADLINE_S = 180
_GUARD = Path(__file__).parent / "guard"
_CHUNK_S = 0.04
_CHUNK_BYTES = 1920


async def start_example(name, address, folder, **env):
    """The environment is bare, so that no key, proxy or collector of the machine's is used."""
    clients, program = peer_env("clients"), ROOT / "examples" / name
    command = [clients / "bin" / "python", program]
    if name.endswith(".mjs"):
        # Node looks for packages beside the program.
        (folder / "node_modules").symlink_to(clients / "node_modules")
        command = ["node", "--import", _GUARD / "loopback.mjs", shutil.copy(program, folder)]
    env.setdefault("ANTIPHON_API_KEY", KEY)
    env |= {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "PYTHONPATH": str(_GUARD),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OTEL_SDK_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    return await asyncio.create_subprocess_exec(*command, address, env=env, cwd=folder, **pipes)


class Call:
    """What one run of an example sent, received, played and logged."""

    def __init__(self, server):
        self.sent, self.received, self.log = [], [], []
        self.played = bytearray()
        self._by_type = collections.defaultdict(list)
        self._server = server
        self._speech = bytearray()
        self._changed = asyncio.Event()
        self._delayed = None

    def say(self, name):
        self._speech += fixture(name).tobytes()

    def say_words(self, text):
        self._speech += speech(text, 24_000).tobytes()

    @contextlib.asynccontextmanager
    async def slow_tools(self):
        """The client's items and requests reach the server only when this is left."""
        self._delayed = delayed = []
        yield
        while delayed:
            await delayed[0]()
            del delayed[0]
        self._delayed = None

    def events(self, kind):
        return self._by_type[kind]

    def logged(self, who):
        return [line.removeprefix(f"{who}: ") for line in self.log if line.startswith(f"{who}: ")]

    async def until(self, condition):
        try:
            async with asyncio.timeout(DEADLINE_S):
                while not condition():
                    self.check_no_errors()
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise AssertionError(f"still waiting\n{self}") from None

    def check_no_errors(self):
        faults = ("error:", "Traceback", "| ERROR", "exited")
        assert not self.events("error"), self
        assert not any(fault in line for line in self.log for fault in faults), self

    def __repr__(self):
        events = [e for e in self.sent + self.received if not e["type"].endswith("delta")]
        lines = [json.dumps(event)[:300] for event in events if "append" not in event["type"]]
        return "\n".join([*lines, *self.log])

    async def relay(self, client):
        url = self._server.url.replace("http", "ws", 1) + client.request.path
        headers = {"Authorization": client.request.headers["Authorization"]}
        async with connect(url, additional_headers=headers, proxy=None, max_size=None) as server:
            await asyncio.gather(
                self._pass_on(client, server, self.sent),
                self._pass_on(server, client, self.received),
            )

    async def _pass_on(self, source, sink, record):
        with contextlib.suppress(ConnectionClosed):
            async for message in source:
                record.append(event := json.loads(message))
                self._by_type[event["type"]].append(event)
                self._changed.set()
                if self._delayed is not None and event["type"].endswith(".create"):
                    self._delayed.append(functools.partial(sink.send, message))
                else:
                    await sink.send(message)
        await sink.close()

    async def speak(self, stdin):
        """A microphone: real time, and silence when nothing is being said."""
        await self.until(lambda: self.events("session.created") or self.events("session.started"))
        due_s = time.monotonic()
        while True:
            stdin.write(self._speech[:_CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0"))
            del self._speech[:_CHUNK_BYTES]
            due_s += _CHUNK_S
            await asyncio.sleep(due_s - time.monotonic())

    async def listen(self, stdout):
        while chunk := await stdout.read(1 << 16):
            self.played += chunk
            self._changed.set()

    async def read_log(self, process):
        async for line in process.stderr:
            self.log.append(line.decode().rstrip())
            self._changed.set()
        if code := await process.wait():
            self.log.append(f"exited with {code}")
            self._changed.set()


@contextlib.asynccontextmanager
async def calling(name, server, folder, **env):
    """On leaving, the example must end cleanly, with no error seen and every event valid."""
    call = Call(server)
    async with serve(call.relay, "127.0.0.1", 0, max_size=None, ping_interval=None) as relay:
        address = f"127.0.0.1:{relay.sockets[0].getsockname()[1]}"
        process = await start_example(name, address, folder, **env)
        speaking = asyncio.create_task(call.speak(process.stdin))
        reading = asyncio.gather(call.listen(process.stdout), call.read_log(process))
        try:
            await call.until(
                lambda: call.events("session.updated") or call.events("session.started")
            )
            yield call
            speaking.cancel()
            process.stdin.close()
            await asyncio.wait_for(asyncio.shield(reading), DEADLINE_S)
        finally:
            speaking.cancel()
            if process.returncode is None:
                process.kill()
            await reading
            print(call)  # Pytest shows this if the test fails.
    call.check_no_errors()
    check = check_live_event if call.events("session.started") else check_server_event
    for event in call.received:
        check(event)
