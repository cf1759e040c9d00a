"""The work of `antiphon talk`: one turn and its reply."""

from dataclasses import dataclass, field

import pybase64

from antiphon_server.client import Event, connect
from antiphon_server.client_socket.errors import error_in
from antiphon_server.setup.config import Config
from antiphon_server.tools import event_names as names
from antiphon_server.tools.cli.common import CommandError
from antiphon_server.tools.cli.target import Target, reach

RATE_HZ = 24_000


@dataclass(slots=True)
class Exchange:
    transcript: str = ""
    reply_text: str = ""
    reply_audio: bytearray = field(default_factory=bytearray)
    hit_limit: bool = False


async def exchange(choice: Target | Config, speech: bytes, settings: Event) -> Exchange:
    result, transcribed, response = Exchange(), False, None
    async with (
        reach(choice) as target,
        connect(target.url, api_key=target.api_key, settings=settings) as session,
    ):
        await session.stream(speech)
        await session.send({"type": "input_audio_buffer.commit", "response_create": True})
        # A duplex model may finish its reply before the transcript is ready.
        while not (transcribed and response):
            event = await anext(session)
            match event["type"]:
                case names.TRANSCRIPT_DONE:
                    result.transcript, transcribed = event["transcript"], True
                case names.REPLY_AUDIO:
                    result.reply_audio += pybase64.b64decode(event["delta"])
                case kind if kind in names.REPLY_TEXT:
                    result.reply_text += event["delta"]
                case "response.done" if event["response"]["status"] == "failed":
                    raise error_in(event["response"]["status_details"])
                case "response.done" | "response.listen":
                    response = response or event["response"]
                case names.TRANSCRIPT_FAILED | "error":
                    raise error_in(event)
        if not result.reply_audio:
            raise CommandError(f"There is no reply to save: {_why_silent(result, response)}")
        await session.acknowledge(response["id"], len(result.reply_audio) * 500 // RATE_HZ)
    result.hit_limit = response["status"] == "incomplete"
    return result


def _why_silent(result: Exchange, response: Event) -> str:
    if not result.transcript.strip():
        return "no speech was found in the file."
    if response["status"] == "listening":
        return "the model chose to listen."
    return f"the model's answer ({result.reply_text!r}) has no words to speak."
