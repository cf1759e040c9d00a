"""Real Chromium, and the page as a user sees it."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import soundfile

from tests.support.paths import peer_env
from tests.support.server import DEADLINE_S
from tests.support.sim_speech import silence, speech

RATE_HZ = 24_000
INSECURE_HOST = "antiphon.test"
STOP = "document.getElementById('start').click()"
OPEN_DEVICES = "instruments.tracks.filter((track) => track.readyState === 'live').length"
INSTRUMENTS = (Path(__file__).parent / "instruments.js").read_text()
_FEATURES_OFF = [
    # Each window would start a renderer for the address bar, which costs as much as the page.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
    # This list replaces Playwright's, so it repeats what keeps Chromium off the network.
    *("MediaRouter", "DialMediaRouteProvider", "OptimizationHints", "NetworkTimeServiceQuerying"),
    *(
        "AimEnabled",
        "LensOverlay",
        "PreconnectToSearch",
        "HttpsUpgrades",
        "HttpsFirstBalancedModeAutoEnable",
    ),
    # And what keeps its input and its windows predictable.
    *("PaintHolding", "DestroyProfileOnBrowserClose", "AvoidUnnecessaryBeforeUnloadCheckSync"),
]


def audio_file(samples, rate_hz=RATE_HZ, form="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate_hz, format=form)
    return file.getvalue()


@contextlib.asynccontextmanager
async def chromium(microphone_wav=None):
    """Its microphone plays the file once each time it is opened."""
    sys.path.append(str(peer_env("browser")))
    from playwright.async_api import async_playwright

    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "chromium is not on PATH: run `make test-peers`, or set CHROMIUM"
    flags = [
        "--disable-gpu",
        f"--disable-features={','.join(_FEATURES_OFF)}",
        "--disable-quic",
        "--no-proxy-server",
        "--use-fake-device-for-media-stream",
        f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    if microphone_wav:
        flags.append(f"--use-file-for-fake-audio-capture={microphone_wav}%noloop")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            await browser.close()


class Visitor:
    """`sent` and `received` hold the events that crossed the page's sockets, or came on a call."""

    def __init__(self, page):
        self.page = page
        self.sent, self.received, self.faults = [], [], []
        self._changed = asyncio.Event()
        page.on("websocket", self._watch)
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note_violation)

    def _note_violation(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def _watch(self, socket):
        socket.on("framesent", lambda frame: self._keep(self.sent, frame))
        socket.on("framereceived", self.receive)

    def receive(self, frame):
        self._keep(self.received, frame)

    def _keep(self, events, frame):
        events.append(json.loads(frame))
        self._changed.set()

    def all(self, kind):
        return [event for event in (*self.sent, *self.received) if event["type"] == kind]

    async def until(self, kind, where=lambda _: True):
        """The first such event, past or future, in either direction."""
        async with asyncio.timeout(DEADLINE_S):
            while not (found := next(filter(where, self.all(kind)), None)):
                self._changed.clear()
                await self._changed.wait()
        return found

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def status(self, text):
        await self.page.get_by_role("status").filter(has_text=text).wait_for()

    async def notice(self, text):
        notice = self.page.get_by_role("alert").filter(has_text=text)
        await notice.wait_for()
        return await notice.inner_text()

    async def use_key(self, key):
        await self.page.get_by_label("API key").fill(key)
        await self.button("Use key").click()
        await self.page.get_by_label("API key").wait_for(state="hidden")

    async def start(self, status="Listening"):
        await self.button("Start").click()
        await self.status(status)
        await self.page.evaluate("instruments.recorderReady")

    async def stop(self):
        await self.button("Stop").click()
        await self.status("Not connected")

    async def say(self, said):
        """Speak the simulator's words, or samples, and return when they have been spoken."""
        samples = speech(said, RATE_HZ) if isinstance(said, str) else said
        audio = base64.b64encode(samples.tobytes()).decode()
        await self.page.evaluate("args => instruments.say(...args)", [audio, RATE_HZ])

    async def push_and_say(self, said):
        await self.button("Hold to talk").hover()
        await self.page.mouse.down()
        await self.say(said)
        # On a busy machine the sound falls behind the release, and its end would be a second turn.
        await self.say(silence(0.5, RATE_HZ))
        await self.page.mouse.up()

    async def drop(self, name, content):
        transfer = await self.page.evaluate_handle(
            """([name, base64]) => {
                const transfer = new DataTransfer();
                const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
                transfer.items.add(new File([bytes], name));
                return transfer;
            }""",
            [name, base64.b64encode(content).decode()],
        )
        for kind in ("dragover", "drop"):
            await self.page.dispatch_event("main", kind, {"dataTransfer": transfer})

    def captions(self, role):
        return self.page.get_by_role("log").locator(f".caption.{role}")

    async def caption(self, role, index=0):
        """The words of a caption, once it is complete."""
        caption = self.captions(role).nth(index).and_(self.page.locator("[aria-busy=false]"))
        return await caption.locator("p").text_content()

    async def unplayed(self):
        """The words that are dimmed, because they have yet to be played."""
        return await self.page.evaluate("[...CSS.highlights.get('unplayed')].join(' ')")

    async def delay_s(self, role, index=0):
        note = self.captions(role).nth(index).locator(".notes", has_text=" in ")
        return float(re.search(r" in (\S+) s", await note.text_content())[1])

    async def download(self, button):
        async with self.page.expect_download() as download:
            await self.button(button).click()
        return Path(await (await download.value).path())

    async def transcript(self):
        return (await self.download("Download transcript")).read_text()

    async def listed_calls(self):
        """The ids in the Calls view's list, once it has loaded."""
        rows = self.page.locator("#record-list[aria-busy=false]")
        await rows.wait_for(state="attached")
        return await rows.evaluate(
            "list => [...list.querySelectorAll('a')].map((a) => a.hash.slice(7))"
        )

    async def position_ms(self):
        return float(await self.page.get_by_role("slider", name="Position").input_value())

    async def loudspeaker(self, wait_s=0.3):
        """What was played, from its first sound to its last, after a wait on the audio clock."""
        audio = await self.page.evaluate("n => instruments.recorded(n)", wait_s * RATE_HZ)
        return np.trim_zeros(np.frombuffer(base64.b64decode(audio), np.int16))

    def reply_audio(self):
        deltas = self.all("response.output_audio.delta")
        return np.frombuffer(b"".join(base64.b64decode(e["delta"]) for e in deltas), np.int16)


@contextlib.asynccontextmanager
async def visiting(browser, url, *, record=False, device=False, webrtc=False, **options):
    """Open the page. A script error or a breach of its security policy fails the test.

    `device` keeps Chromium's own microphone in place of `say`. `record` enables `loudspeaker`,
    whose recorder is a script that the policy would refuse. `webrtc` turns that setting on.
    """
    options = {"permissions": ["microphone", "camera"], "bypass_csp": record} | options
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(DEADLINE_S * 1000)
        script = [
            INSTRUMENTS,
            "" if device or webrtc else "instruments.replaceMicrophone();",
            "instruments.watchCalls();" if webrtc else "",
            "instruments.recordLoudspeaker();" if record else "",
        ]
        await context.add_init_script("\n".join(script))
        visitor = Visitor(await context.new_page())
        await context.expose_function("channelReceived", lambda frame: visitor.receive(frame))
        await visitor.page.goto(url)
        if webrtc:
            await visitor.page.get_by_label("WebRTC").check()
        try:
            yield visitor
        except Exception as error:
            shown = await visitor.page.inner_text("body")
            error.add_note(f"The page showed {shown!r}, with the faults {visitor.faults}")
            kinds = itertools.groupby(event["type"] for event in visitor.received)
            error.add_note(f"It last received {[kind for kind, _ in kinds][-40:]}")
            raise
        assert not visitor.faults
