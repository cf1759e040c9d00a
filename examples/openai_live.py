"""A call on the Live protocol with the `openai` SDK. See console.py for how to run it."""

import asyncio
import base64

from console import ADDRESS, KEY, Speaker, log, microphone
from openai import AsyncOpenAI
from openai.resources.live.live import AsyncLiveConnection


async def follow(connection: AsyncLiveConnection) -> None:
    speaker = Speaker()
    async for event in connection:
        match event.type:
            case "session.output_audio.delta":
                speaker.play(base64.b64decode(event.delta))
            case "session.input_transcript.delta":
                log("you", event.delta)
            case "session.output_transcript.delta":
                log("agent", event.delta)
            case "error":
                log("error", event.error.message)
            case "session.closed":
                return


async def main() -> None:
    client = AsyncOpenAI(base_url=f"http://{ADDRESS}/v1", api_key=KEY)
    async with client.live.connect() as connection:
        await connection.session.start(session={"model": "gpt-live-1", "instructions": "Be brief."})
        following = asyncio.create_task(follow(connection))
        async for chunk in microphone():
            await connection.session.input_audio.append(audio=base64.b64encode(chunk).decode())
        await connection.session.close()
        await following


asyncio.run(main())
