"""A real Asterisk, started as compose would start it, and the real softphones that call it."""

import asyncio
import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import soundfile

from antiphon_engine.audio import pcm
from tests.peers.deploy.docker_files import PHONE, compose_services, dockerfile_of, instructions
from tests.support import polling
from tests.support.paths import peer_env
from tests.support.server import DEADLINE_S

KEY = "phone;key:0123456789"
PASSWORDS = {"softphone": "soft-0123456789abcdef", "desk": "desk-0123456789abcdef"}
SETTINGS = {
    "ANTIPHON_API_KEY": KEY,
    "SOFTPHONE_PASSWORD": PASSWORDS["softphone"],
    "DESK_PASSWORD": PASSWORDS["desk"],
}
RATE_HZ = 8000


class Program:
    """A child process, and the lines that it has printed."""

    def __init__(self, process):
        self.process, self.log = process, []

    async def printed(self, text):
        async def has_it():
            found = [line for line in self.log if text in line]
            assert found or self.process.returncode is None, "".join(self.log)
            return found

        return (await polling.until(has_it, DEADLINE_S))[0]


@contextlib.asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        **options,
    )
    program = Program(process)

    async def follow():
        async for line in process.stdout:
            program.log.append(line.decode(errors="replace"))
            print(program.log[-1], end="")  # For the report of a test that fails.

    following = asyncio.create_task(follow())
    try:
        yield program
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await following


def asterisk_command(folder, settings):
    """The container's command and environment, given these lines of docker/.env."""
    service = compose_services(folder, ("compose.cpu.yaml", PHONE), SETTINGS | settings)["asterisk"]
    [mount], [entrypoint] = service["volumes"], instructions(dockerfile_of(service), "ENTRYPOINT")
    command = [word.replace(mount["target"], mount["source"]) for word in json.loads(entrypoint)]
    environment = {
        name: value for name, value in service["environment"].items() if value is not None
    }
    return command, environment | {
        "ASTERISK_ROOT": str(peer_env("phone") / "root"),
        "PATH": f"{peer_env('phone') / 'bin'}:{os.environ['PATH']}",
        "TMPDIR": str(folder),
    }


@contextlib.asynccontextmanager
async def asterisk(folder, *, edit_routes=str, **settings):
    command, environment = await asyncio.to_thread(asterisk_command, folder, settings)
    routes = Path(command[-1]).with_name("routes.conf")
    routes.write_text(edit_routes(routes.read_text()))
    async with running(*command, env=environment) as program:
        await program.printed("Asterisk Ready")
        yield program


class Softphone:
    """baresip, driven through its `ctrl_tcp` module."""

    def __init__(self, folder, reader, writer):
        self._folder, self._reader, self._writer = folder, reader, writer
        self._clips = 0

    async def command(self, command, params=""):
        body = json.dumps({"command": command, "params": params}).encode()
        self._writer.write(b"%d:%s," % (len(body), body))

    async def until(self, kind):
        async with asyncio.timeout(DEADLINE_S):
            while True:
                size = int((await self._reader.readuntil(b":"))[:-1])
                message = json.loads((await self._reader.readexactly(size + 1))[:-1])
                assert message.get("ok", True), message
                if message.get("type") == kind:
                    return message
                assert message.get("type") != "CALL_CLOSED", message

    async def dial(self, number):
        await self.command("dial", number)
        await self.until("CALL_ESTABLISHED")

    async def say(self, samples):
        self._clips += 1
        await self.command("ausrc", f"aufile,{_clip(self._folder / f'{self._clips}.wav', samples)}")

    async def press(self, digits):
        await self.command("sndcode", digits)

    async def heard(self):
        """What the last call brought, once it has closed."""
        await self.command("listcalls")  # By its answer, the call's files have been closed.
        await self.until(None)
        newest = max(self._folder.glob("dump-*-dec.wav"))
        return soundfile.read(newest, dtype="int16")[0]


def _clip(path, samples):
    """baresip hangs up at the end of a file, so a long silence follows."""
    soundfile.write(path, pcm.join([samples, np.zeros(300 * RATE_HZ, np.int16)]), RATE_HZ)
    return path


@contextlib.asynccontextmanager
async def softphone(folder, user, control_port):
    """Registered with Asterisk, on G.711. It answers any call at once."""
    shutil.rmtree(folder := folder / user, ignore_errors=True)
    folder.mkdir()
    modules = ("g711", "aufile", "aubridge", "sndfile")
    settings = [
        f"module_path {peer_env('phone')}/root/usr/lib/baresip/modules",
        "net_interface 127.0.0.1",
        "sip_listen 127.0.0.1:0",
        f"ctrl_tcp_listen 127.0.0.1:{control_port}",
        f"audio_source aufile,{_clip(folder / 'silence.wav', pcm.NO_SAMPLES)}",
        "audio_player aubridge,nowhere",
        "audio_alert aubridge,nowhere",
        f"snd_path {folder}",
        *(f"module {name}.so" for name in modules),
        *(f"module_app {name}.so" for name in ("account", "menu", "ctrl_tcp")),
    ]
    (folder / "config").write_text("\n".join(settings) + "\n")
    account = f"<sip:{user}@127.0.0.1>;auth_pass={PASSWORDS[user]};answermode=auto"
    (folder / "accounts").write_text(account + "\n")
    async with running(peer_env("phone") / "bin/baresip", "-f", folder) as program:
        await program.printed("200 OK")
        reader, writer = await asyncio.open_connection("127.0.0.1", control_port)
        with contextlib.closing(writer):
            yield Softphone(folder, reader, writer)
