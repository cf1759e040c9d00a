"""The page in Firefox, which sends no packet to a loopback address."""

import base64
import secrets

import pytest
import pytest_asyncio

from antiphon_server.transports.webrtc import media_port
from tests.peers.browser.driver import INSTRUMENTS, RATE_HZ
from tests.peers.browser.firefox import firefox
from tests.support.server import serving
from tests.support.sim_speech import speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")

COMPOSE = ("--host", "0.0.0.0", "--webrtc-address", "127.0.0.1")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab(tmp_path_factory):
    async with firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


def shows(selector, text):
    return f"document.querySelector({selector!r})?.innerText.includes({text!r})"


@pytest.mark.parametrize("flags", [(), COMPOSE], ids=["default", "compose"])
async def test_a_call_is_heard_and_answered(tab, flags):
    key = secrets.token_hex(16)
    async with serving(*flags, "--api-key", key) as server:
        await tab.open(f"http://127.0.0.1:{server.port}")
        await tab.evaluate(f"{INSTRUMENTS}; channelReceived = () => {{}}; instruments.watchCalls()")
        await tab.wait_for(shows("#notice", "needs a key"))
        await tab.evaluate(f"key.value = {key!r}; key.form.requestSubmit()")
        await tab.wait_for("key.form.hidden")
        await tab.evaluate("webrtc.checked || webrtc.click(); start.click()")
        await tab.wait_for(shows("#status", "Listening"))
        audio = base64.b64encode(speech(words(6), RATE_HZ).tobytes()).decode()
        await tab.evaluate(f"instruments.say({audio!r}, {RATE_HZ})")
        await tab.wait_for(shows(".caption.assistant", "You said"))
        heard = await tab.evaluate("document.querySelector('.caption.user p').innerText")
        assert set(heard.split()) & set(words(6).split())
        await tab.wait_for("instruments.callHasSounded()")
        await tab.evaluate("start.click()")
        await tab.wait_for(shows("#status", "Not connected"))


async def test_a_server_with_only_a_loopback_address_is_told_which_flag_to_use(tab, monkeypatch):
    monkeypatch.setattr(media_port, "get_host_addresses", lambda **_: [])
    async with serving(connect_s=600) as server:
        await tab.open(f"http://127.0.0.1:{server.port}")
        await tab.evaluate("webrtc.checked || webrtc.click(); start.click()")
        await tab.wait_for(shows("#notice", "nor can Firefox"))
        assert await tab.evaluate(shows("#notice", "--webrtc-address"))
