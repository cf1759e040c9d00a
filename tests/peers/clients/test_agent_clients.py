"""The stock clients, unmodified, with their own instructions and tools, talking to an agent."""

import json

import pytest

from tests.peers.clients.rig import KEY, calling
from tests.support.backends import Backend, Reply
from tests.support.server import server_process
from tests.support.sim_server import sim_flags
from tests.support.sim_speech import words

GREETING, ANSWER, INSTRUCTIONS = "This is the clinic.", "We open at eight.", "Book visits."
# The model that the Agents SDKs name, in their first update and not in the URL.
DEFAULT_MODEL = "gpt-realtime-2.1"


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        backend.default_reply = lambda _: Reply(ANSWER)
        yield backend


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    for name in ("clinic", DEFAULT_MODEL):
        text = f"greeting: {GREETING}\nsession:\n  instructions: {INSTRUCTIONS}"
        (folder / f"{name}.yaml").write_text(text)
    flags = ("--api-key", KEY, "--llm-url", backend.url, "--agents", folder, *sim_flags())
    with server_process("--engine", "sim", *flags) as server:
        yield server
    assert "Traceback" not in "".join(server.log)


@pytest.mark.parametrize(
    ("example", "has_secret"),
    [
        ("openai_agents.py", True),
        ("openai_agents.py", False),
        ("agents_realtime.mjs", False),
        ("livekit_agent.py", True),
        ("pipecat_agent.py", True),
    ],
)
async def test_a_stock_client_talks_to_the_agent(server, backend, tmp_path, example, has_secret):
    key = KEY
    if has_secret:
        body = {"session": {"type": "realtime", "model": "clinic"}}
        issued = await server.request(
            "POST", "/v1/realtime/client_secrets", json=body, headers={"api-key": KEY}
        )
        key = issued.json()["value"]
    async with calling(example, server, tmp_path, ANTIPHON_API_KEY=key) as call:
        await call.until(lambda: GREETING in call.logged("agent"))
        call.say_words(words(4))
        await call.until(lambda: words(4) in call.logged("you"))
        await call.until(lambda: ANSWER in call.logged("agent"))
    assert "Be brief." in json.dumps(call.sent) and INSTRUCTIONS not in json.dumps(call.received)
    request = backend.chat_requests[-1]
    assert request["messages"][0] == {"role": "system", "content": INSTRUCTIONS}
    assert "tools" not in request and "Be brief." not in json.dumps(request)
