"""OpenAI's own browser client, as published, on another site's page and over WebRTC."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from antiphon_engine.audio.pcm import to_wav
from tests.peers.browser.driver import RATE_HZ
from tests.support.paths import peer_env
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, Caller
from tests.support.sim_server import reply_text, simulating
from tests.support.sim_speech import speech, words

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = {"Authorization": "Bearer key"}
BUNDLE = "node_modules/@openai/agents-realtime/dist/bundle/openai-realtime-agents.umd.js"
APP = """async ([url, apiKey]) => {
  const { OpenAIRealtimeWebRTC, RealtimeAgent, RealtimeSession, tool } = OpenAIAgentsRealtime;
  const context = new AudioContext();
  const microphone = context.createMediaStreamDestination();
  const hush = new ConstantSourceNode(context, { offset: 0 });
  hush.connect(microphone);
  hush.start();
  window.say = async (wav) => {
    const buffer = await context.decodeAudioData(new Uint8Array(wav).buffer);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(microphone);
    source.start();
  };

  const audioElement = new Audio();
  const transport = new OpenAIRealtimeWebRTC({ audioElement, mediaStream: microphone.stream });
  const weather = tool({
    name: "get_weather",
    description: "The weather.",
    parameters: { type: "object", properties: {}, required: [], additionalProperties: false },
    execute: async () => "It is 21 degrees.",
  });
  const agent = new RealtimeAgent({ name: "Assistant", tools: [weather] });
  const turnDetection = { type: "server_vad", silenceDurationMs: 1500 };
  const config = { audio: { input: { turnDetection } } };
  window.session = new RealtimeSession(agent, { transport, config, tracingDisabled: true });
  window.faults = [];
  session.on("error", (error) => faults.push(JSON.stringify(error)));
  transport.on("connection_change", () => {
    const channel = transport.connectionState.dataChannel;
    if (channel) channel.onmessage = ({ data }) => received(data);
  });
  await session.connect({ url, apiKey });

  const meter = context.createAnalyser();
  context.createMediaStreamSource(audioElement.srcObject).connect(meter);
  window.isSounding = () => {
    const wave = new Float32Array(meter.fftSize);
    meter.getFloatTimeDomainData(wave);
    return !audioElement.paused && wave.some((sample) => Math.abs(sample) > 0.01);
  };
  return transport.callId;
}"""


@contextlib.asynccontextmanager
async def another_site():
    async def blank(_):
        return web.Response(text="<p>An app</p>", content_type="text/html")

    runner = web.ServerRunner(web.Server(blank), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_a_spoken_reply_a_tool_call_and_a_barge_in(browser):
    async with (
        another_site() as origin,
        simulating("--api-key", "key", "--allow-origin", origin) as server,
        await browser.new_context(permissions=["microphone"]) as context,
    ):
        page, messages = await context.new_page(), asyncio.Queue()
        page.set_default_timeout(DEADLINE_S * 1000)
        messages.recv = messages.get
        caller = Caller(messages)
        await page.expose_function("received", lambda text: messages.put_nowait(text))
        await page.goto(origin)
        await page.add_script_tag(path=peer_env("clients") / BUNDLE)
        await page.click("p")  # A page may play sound only after a gesture.
        secret = await server.request("POST", "/v1/realtime/client_secrets", headers=KEY)
        url = f"{server.url}/v1/realtime/calls"
        call_id = await page.evaluate(APP, [url, secret.json()["value"]])
        assert call_id.startswith("rtc_")
        await caller.until("session.created")

        async def say(text):
            await page.evaluate("say", list(to_wav(speech(text, RATE_HZ), RATE_HZ)))

        async def check_heard(text):
            # A busy machine makes Chromium drop sound before it is sent, so a word may go.
            heard = (await caller.until(COMPLETED))["transcript"]
            assert set(heard.split()) & set(text.split()), heard

        await say(words(3))
        await check_heard(words(3))
        await caller.until("output_audio_buffer.stopped")

        await page.evaluate("session.sendMessage('sim:call')")
        await caller.until("output_audio_buffer.stopped")
        assert "21 degrees" in reply_text(caller.all("response.done")[-1]["response"])

        await page.evaluate("session.sendMessage('sim:words=600')")
        playing = await caller.until("output_audio_buffer.started")
        await page.wait_for_function("isSounding()", polling=20)
        await say(words(4, start=8))
        cleared = await caller.until("output_audio_buffer.cleared")
        assert cleared["response_id"] == playing["response_id"]
        cut = await caller.until("conversation.item.truncated")
        await page.wait_for_function(
            """([id, count]) => session.history.some(({ itemId, content }) =>
                itemId === id && Math.abs(content[0].transcript.split(" ").length - count) <= 1)""",
            arg=[cut["item_id"], cut["audio_end_ms"] // 200],
        )
        await check_heard(words(4, start=8))
        await caller.until("output_audio_buffer.stopped")

        # A long reply, since the client's cancel is an error if it crosses the reply's end.
        await page.evaluate("session.sendMessage('sim:words=600')")
        await caller.until("output_audio_buffer.started")
        await page.wait_for_function("isSounding()", polling=20)
        await page.evaluate("session.interrupt()")
        await caller.until("output_audio_buffer.cleared")
        await page.wait_for_function("!isSounding()", polling=20)
        assert await page.evaluate("faults") == []
        await page.evaluate("session.close()")
        await until(lambda: asyncio.sleep(0, not server.service.open_sessions), DEADLINE_S)
        while not messages.empty():
            await caller.receive()
