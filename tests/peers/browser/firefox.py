"""Debian's Firefox, driven by WebDriver BiDi, since Playwright drives only its own build."""

import asyncio
import contextlib
import itertools
import json
import os
import re

from websockets.asyncio.client import connect

from tests.support.polling import until
from tests.support.server import DEADLINE_S

# Remote control turns off updates and telemetry. Whatever is left can resolve no name.
_PREFERENCES = {
    "network.dns.disabled": True,
    "app.normandy.enabled": False,
    "app.shield.optoutstudies.enabled": False,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "media.peerconnection.ice.obfuscate_host_addresses": False,  # Which would send mDNS.
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    "media.autoplay.default": 0,
}


class Tab:
    def __init__(self, socket):
        self._socket, self._ids, self._context = socket, itertools.count(), None

    async def start(self):
        await self._ask("session.new", capabilities={})
        self._context = (await self._ask("browsingContext.create", type="tab"))["context"]

    async def open(self, url):
        await self._ask("browsingContext.navigate", context=self._context, url=url, wait="complete")

    async def evaluate(self, expression):
        """The value of an expression, which must be a string, a number or a boolean."""
        options = {"target": {"context": self._context}, "awaitPromise": True}
        answer = await self._ask("script.evaluate", expression=expression, **options)
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return answer["result"].get("value")

    async def wait_for(self, expression):
        try:
            return await until(lambda: self.evaluate(expression), DEADLINE_S)
        except TimeoutError as error:
            error.add_note(f"The page showed {await self.evaluate('document.body.innerText')!r}")
            raise

    async def _ask(self, method, **params):
        number = next(self._ids)
        async with asyncio.timeout(DEADLINE_S):
            await self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
            while (answer := json.loads(await self._socket.recv())).get("id") != number:
                pass
        assert answer["type"] == "success", answer
        return answer["result"]


@contextlib.asynccontextmanager
async def _running(command, folder, ready):
    """A program, once its output matches `ready`. Gives the match."""
    env = os.environ | {"HOME": str(folder), "PULSE_SERVER": f"unix:{folder}/sound"}
    with (log := folder / f"{command[0]}.log").open("w") as file:
        process = await asyncio.create_subprocess_exec(*command, stdout=file, stderr=file, env=env)
    try:
        yield await until(lambda: asyncio.sleep(0, re.search(ready, log.read_text())), DEADLINE_S)
    finally:
        process.terminate()
        await process.wait()


@contextlib.asynccontextmanager
async def firefox(folder):
    """A blank tab. `folder` is an empty one, for the profile."""
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in _PREFERENCES.items())
    (folder / "user.js").write_text("".join(lines))
    # Without a sound card, Firefox never starts an AudioContext.
    sound_card = [
        *("pulseaudio", "-n", "-v", "--exit-idle-time=-1", "--use-pid-file=no", "--realtime=no"),
        "--load=module-null-sink norewinds=1",
        f"--load=module-native-protocol-unix auth-anonymous=1 socket={folder}/sound",
    ]
    browser = ["firefox-esr", "--headless", "--remote-debugging-port=0", "--profile", folder]
    async with (
        _running(sound_card, folder, "startup complete"),
        _running(browser, folder, r"(ws://\S+)\n") as listening,
        connect(f"{listening[1]}/session", proxy=None, max_size=None) as socket,
    ):
        tab = Tab(socket)
        await tab.start()
        yield tab
