"""A LiveKit agent with no room, on Realtime or with LIVE=1 on Live. console.py says how to run."""

import asyncio
import time

from console import ADDRESS, KEY, LIVE, RATE_HZ, Speaker, log, microphone, weather_in
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, utils
from livekit.agents.voice import io
from livekit.plugins import openai


@function_tool
async def get_weather(city: str) -> str:
    """The weather in a city."""
    return weather_in(city)


class Input(io.AudioInput):
    def __init__(self) -> None:
        super().__init__(label="stdin")
        self.ended = asyncio.Event()
        self._chunks = microphone()

    async def __anext__(self) -> rtc.AudioFrame:
        if chunk := await anext(self._chunks, None):
            return rtc.AudioFrame(chunk, RATE_HZ, 1, len(chunk) // 2)
        self.ended.set()
        raise StopAsyncIteration


class Output(io.AudioOutput):
    def __init__(self) -> None:
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="stdout", capabilities=capabilities, sample_rate=RATE_HZ)
        self._speaker = Speaker()
        self._started = self._interrupted = False

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        if not self._started:
            self._started, self._interrupted, self._speaker.played_ms = True, False, 0
            self.on_playback_started(created_at=time.time())
        self._speaker.play(bytes(frame.data))

    def flush(self) -> None:
        super().flush()
        if self._started:
            self._started = False
            self._finishing = asyncio.create_task(self._finish())

    def clear_buffer(self) -> None:
        self._interrupted |= self._speaker.stop()

    async def _finish(self) -> None:
        await self._speaker.finish()
        played_s = self._speaker.played_ms / 1000
        self.on_playback_finished(playback_position=played_s, interrupted=self._interrupted)


def show(event) -> None:
    if event.item.type == "message":
        log("you" if event.item.role == "user" else "agent", event.item.text_content)


async def main() -> None:
    async with utils.http_context.open():
        if LIVE:
            model = openai.realtime.GPTLiveModel(base_url=f"http://{ADDRESS}/v1", api_key=KEY)
        else:
            model = openai.realtime.RealtimeModel(base_url=f"http://{ADDRESS}/v1", api_key=KEY)
        session = AgentSession(llm=model, aec_warmup_duration=None)
        session.input.audio = source = Input()
        session.output.audio = Output()
        session.on("conversation_item_added", show)
        session.on("error", lambda event: log("error", event.error))
        await session.start(Agent(instructions="Be brief.", tools=[get_weather]), record=False)
        session.generate_reply(instructions="Greet the user.")
        await source.ended.wait()
        await session.aclose()


asyncio.run(main())
