"""Answer telephone calls from a back end, with OpenAI's SDK. See docs/phone.md.

export ANTIPHON_WEBHOOK_SECRET="whsec_$(openssl rand -base64 32)"
antiphon serve --webhook-url http://127.0.0.1:8300/incoming
python examples/bakery/back_end.py [URL]
"""

import asyncio
import os
import sys

from aiohttp import web
from openai import AsyncOpenAI, InvalidWebhookSignatureError

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = AsyncOpenAI(
    base_url=f"{url}/v1",
    websocket_base_url=f"{url.replace('http', 'ws', 1)}/v1",
    api_key=os.environ.get("ANTIPHON_API_KEY", "none"),
    webhook_secret=os.environ["ANTIPHON_WEBHOOK_SECRET"],
)
calls: set[asyncio.Task] = set()


async def answer(call_id: str) -> None:
    instructions = "You answer the phone for a bakery. Keep to one or two sentences."
    await client.realtime.calls.accept(call_id, type="realtime", instructions=instructions)
    async with client.realtime.connect(call_id=call_id) as sideband:
        await sideband.response.create(response={"instructions": "Greet the caller."})
        async for event in sideband:
            if event.type == "input_audio_buffer.dtmf_event_received" and event.event == "0":
                await client.realtime.calls.refer(call_id, target_uri="sip:desk@pbx")


async def incoming(request: web.Request) -> web.Response:
    try:
        event = client.webhooks.unwrap(await request.read(), request.headers)
    except (InvalidWebhookSignatureError, ValueError):
        raise web.HTTPUnauthorized from None
    calls.add(call := asyncio.create_task(answer(event.data.call_id)))
    call.add_done_callback(calls.discard)
    return web.Response()


app = web.Application()
app.router.add_post("/incoming", incoming)
web.run_app(app, host="127.0.0.1", port=8300)
